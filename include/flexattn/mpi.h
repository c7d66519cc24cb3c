#pragma once

#include <mpi.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "flexattn/attention.h"
#include "flexattn/export.h"

/// Attention over a context that is sharded across MPI ranks. Link flexattn::mpi, which
/// -DFLEXATTN_WITH_MPI=ON builds. flexattn.h does not include this header.
namespace flexattn::mpi {

/// The positions [begin, end) of the whole context.
struct Range {
  std::int64_t begin = 0;  ///< The first position.
  std::int64_t end = 0;    ///< One past the last.

  /// Whether both ends agree.
  bool operator==(const Range&) const = default;
};

/// The positions of a shard's rows: the first range's, then the second's, and so on. Ranges come in
/// any order and may be empty. No position is in two of them, on one rank or on two.
using Ranges = std::vector<Range>;

/// Cuts [0, length) into 2 * ranks even chunks, at multiples of `alignment`, and returns chunk
/// `rank` from the front and from the back. That gives each rank equal work under a causal mask.
FLEXATTN_API Ranges zigzag(std::int64_t length, int rank, int ranks, std::int64_t alignment = 1);

/// What one rank holds in a prefill.
struct Shard {
  Ranges queries = {};  ///< The positions of its queries.
  Ranges keys = {};     ///< The positions of its keys and values.
};

/// How a Group communicates. Set the fields by name. The sizes must be the same on every rank.
struct GroupOptions {
  /// Prefill cuts each range into pieces of at most this many tokens. A piece is what it computes,
  /// skips or sends as one.
  /// Shorter pieces skip more and poll more often, but give the threads less work at a time.
  std::int64_t piece_length = 4096;
  /// A longer transfer goes as several messages. At most 2^31 - 1.
  std::int64_t max_message_bytes = std::int64_t{1} << 30;
  /// Lets a thread keep prefill's transfers moving, if MPI was started with MPI_THREAD_MULTIPLE. It
  /// polls every 200 microseconds, on the caller's CPUs. Without one they are polled between
  /// pieces, which may be too seldom for a transport that needs the CPU, such as TCP.
  bool progress_thread = true;
  /// A rank that has waited this long for one message fails with ErrorCode::device_failure. It must
  /// outlast any other rank's work in one call, and may be infinite.
  double timeout_seconds = 600;
};

/// What one call did on this rank. Later releases add more.
struct Counters {
  ///@{
  /// Keys and values in prefill, results in decode. The ranks' small checks are left out.
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
  ///@}
  ///@{
  /// Prefill: this rank's queries times all ranks' keys, split by whether their two pieces went to
  /// the kernel, which skips hidden blocks within them too.
  std::int64_t pairs_computed = 0;
  std::int64_t pairs_skipped = 0;
  ///@}
};

/// The ranks that share a context. It talks on a duplicate of the communicator, so its messages
/// never meet the caller's.
///
/// Making it, destroying it and each attention call are collective: every rank makes them, in the
/// same order, one at a time. A failure on any rank is the same Error on all. The call has then
/// written nothing, and the group stays usable. Only a failure of MPI itself or a timeout, which
/// are ErrorCode::device_failure, may reach some ranks alone, and end the group's use. After a
/// timeout, MPI_Finalize aborts the job, as it would wait for the same rank.
///
/// Tensors are on the host, and are as `attention` takes them. Mods and block masks see positions
/// in the whole context, and `kv_lens` counts in it too; `kv_offset` must be unset. The options are
/// the same on every rank, except for `execution` and where the outputs go.
///
/// The ranks compare their shapes, options, mods, ranges and decode's queries, which reads every
/// table of a mod once in each call. Ranks with different versions of flexattn cannot make a group.
class FLEXATTN_API Group {
 public:
  explicit Group(MPI_Comm communicator, const GroupOptions& options = {});
  Group(Group&& other) noexcept;
  Group& operator=(Group&& other) noexcept;
  /// May run after MPI_Finalize.
  ~Group();

  /// This process's number in the communicator.
  int rank() const;
  /// The number of ranks.
  int size() const;

  /// Every rank gives the same few queries, placed by `q_offset` and `q_offsets`, and its own keys,
  /// which lie at `keys`. Every rank gets the whole result, with the same bits.
  /// Those depend on the layout, and differ from one process's by rounding. It makes a kernel call
  /// for each range, and takes the memory of about five outputs in float32.
  Counters decode(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                  const Ranges& keys, const AttentionOptions& options = {});

  /// The same for a ragged batch. `kv` and `batch` describe this rank's own pages, or packed keys,
  /// and `keys[r]` gives the positions of those of request r. Together the ranks hold each position
  /// of a request from 0 on, and its queries are the last of them. `q_starts` and `window` are the
  /// same on every rank; `parents` and `positions` are not supported.
  ///
  /// `kv_lens` and the page table count this rank's keys alone. With a KvCache, replace its
  /// `q_starts` with the step's. Leading pages that lie wholly before the window are not read. This
  /// form is one kernel call, however many ranges there are.
  Counters decode(const Tensor& q, const KeyValues& kv, const Tensor& out, const RaggedBatch& batch,
                  const std::vector<Ranges>& keys, const AttentionOptions& options = {});

  /// Every rank gives its own queries and keys, and gets its queries' results over all ranks' keys.
  /// `q_offset` and `q_offsets` must be unset.
  ///
  /// It takes the memory of two shards of keys and values, and of the output in float32. To keep
  /// the error bound, pieces are merged in a tree, which takes one more output for each factor of
  /// 16 in their number. A block mask of the whole context saves analysing a mask mod in each call.
  Counters prefill(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                   const Shard& shard, const AttentionOptions& options = {});

 private:
  struct State;
  State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace flexattn::mpi
