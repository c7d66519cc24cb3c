#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "flexattn/dtype.h"
#include "flexattn/execution.h"
#include "flexattn/export.h"
#include "flexattn/ragged.h"
#include "flexattn/tensor.h"

namespace flexattn {

/// Stores tokens in paged keys and values that the caller manages.
///
///     slots  [tokens]                    integers: page * page_size + offset, or -1 to skip
///     k      [tokens, kv_heads, qk_dim]  f32, bf16 or f16
///     v      [tokens, kv_heads, v_dim]   omitted if `pages.v` is unset or a slice of `pages.k`
///
/// Any strides work. Values round to nearest even. For i8 and fp8_e4m3 pages, a row's scale takes
/// its largest magnitude to 127 or 448, and a row that holds a NaN or an infinity becomes all NaN.
/// So does such a block of q8_0 or q4_0, and one whose scale would overflow f16.
/// fp8_e4m3 scales that are broadcast over pages and slots, one for a layer or for a head, are read
/// and not set. A finite value past 448 times its scale is then stored as that.
/// A slot that appears twice is an error, and so is, during a KvCache's step, one of its slots that
/// the step has not reserved. If the call throws, it has written nothing.
///
/// A scale that it sets is at least 2^-126, or 0 for a row of zeros. One of 2^120 or more can
/// overflow float32 in attention.
FLEXATTN_API void write_slots(const KeyValues& pages, const Tensor& slots, const Tensor& k,
                              const Tensor& v = {}, const Execution& execution = {});

/// The reverse, with the scales applied. Slots may repeat, the row of a -1 is left as it is, and
/// either of `k` and `v` may be unset.
FLEXATTN_API void read_slots(const KeyValues& pages, const Tensor& slots, const Tensor& k,
                             const Tensor& v = {}, const Execution& execution = {});

/// Layers that share a window, and so one pool of pages and one page table.
struct LayerGroup {
  std::vector<int> layers = {};  ///< The groups together name each of 0, 1, 2, ... once.
  std::int64_t pages = 0;        ///< Each holds `page_size` tokens of every layer of the group.
  std::optional<std::int64_t> window = {};  ///< The default keeps every token.
  /// How many of a sequence's first tokens stay, and stay visible, when they leave the window.
  std::int64_t first_tokens = 0;
};

/// The shape of a KvCache, which is the same for every layer. Set the fields by name.
struct KvCacheOptions {
  std::vector<LayerGroup> groups = {};     ///< The model's layers, by their windows.
  std::int64_t kv_heads = 0;               ///< The heads of keys and values in a layer.
  std::int64_t qk_dim = 0;                 ///< The elements of a key.
  std::optional<std::int64_t> v_dim = {};  ///< The default is `qk_dim`.
  bool latent = false;          ///< Stores keys alone. A value is its key's first `v_dim` elements.
  DType dtype = DType::bf16;    ///< f32, bf16, f16, i8, fp8_e4m3, q8_0 or q4_0.
  std::int64_t page_size = 32;  ///< The tokens in a page.
  /// At least KvCache::bytes_needed(), of any alignment and content, which must outlive the cache.
  /// By default the cache maps its own, and touches none of it before a token is written there.
  /// From 32 MiB on it asks for huge pages.
  std::span<std::byte> memory = {};

  std::optional<DType> v_dtype = {};  ///< The default is `dtype`.
  /// Where a sequence's quantized keys share a large offset in some channels, they are stored
  /// without it, and the library's reads and attention put it back. Turn this off if your own code
  /// reads the keys' codes.
  ///
  /// An offset is taken from a key whose largest channel is over 12 times the median. A sequence
  /// keeps up to three for each layer and head, for head sizes from 32 to 1024. So how a key is
  /// rounded can depend on its sequence's earlier keys, whatever a mask hides, but never on later
  /// or dropped ones, or on how the tokens were cut into steps. A dense call on pages that have
  /// offsets is an error, and so is a page table that puts a fork's shared pages after its own.
  bool center_keys = true;
};

/// Names a sequence of one cache. No id is given out twice, and `SequenceId{}` never is.
enum class SequenceId : std::uint64_t {};

/// One request of a step.
struct Append {
  SequenceId sequence = {};  ///< Whose request it is.
  std::int64_t tokens = 0;   ///< How many new tokens it has.
};

/// The paged keys and values of a whole model.
///
/// A step is one `reserve`, then for each layer a `write` and attention over `layer` and `batch`.
/// It lasts until the next `reserve`, `cancel`, `release`, `truncate`, `keep`, `fork` or
/// `restore`. A call that throws changes nothing, and does not end the step.
///
/// No sequence sees what another wrote, unless it was forked from it. Reading a token that was
/// reserved and never written is an error, and so is a plan or batch of another step or group.
///
/// Any thread may make any call. Const calls, attention and writes to different layers run at once,
/// and the other calls wait for them.
class FLEXATTN_API KvCache {
 public:
  /// The size that `options.memory` must have.
  static std::size_t bytes_needed(const KvCacheOptions& options);

  explicit KvCache(const KvCacheOptions& options);
  KvCache(KvCache&& other) noexcept;
  KvCache& operator=(KvCache&& other) noexcept;
  ~KvCache();

  /// Those that it was made with.
  const KvCacheOptions& options() const;
  /// The number of layers, over all groups.
  int layers() const;
  /// The place in KvCacheOptions::groups of the group that has `layer`.
  int group_of(int layer) const;

  /// A new, empty sequence, whose first token will be at `position`. Lengths count from 0 all the
  /// same, so its length is `position`.
  SequenceId add(std::int64_t position = 0);
  /// A new sequence of the first `length` tokens of `parent`, by default all. It takes no page:
  /// the two share theirs until one writes to a shared page, which is then copied.
  SequenceId fork(SequenceId parent, std::optional<std::int64_t> length = {});
  /// Ends a sequence, and frees the pages that no fork shares. Using its id again is an error.
  void release(SequenceId sequence);
  ///@{
  /// A sequence can be swapped out as raw bytes: `save` copies the tokens that it holds to memory
  /// of exactly `saved_bytes`, after which it may be released. `restore` makes a new sequence of
  /// them, with the same bits, in any cache whose options differ only in the pages and the memory.
  /// It ends the step, and fails with ErrorCode::cache_full if a group lacks pages.
  std::size_t saved_bytes(SequenceId sequence) const;
  void save(SequenceId sequence, std::span<std::byte> bytes) const;
  SequenceId restore(std::span<const std::byte> bytes);
  ///@}

  /// Keeps the first `length` tokens. This, `fork` and `keep` fail if the token after the last one
  /// would have a freed page in its window. They can always go back to the start of the last step,
  /// or to the first tokens. Length 0 always works too, and starts again from position 0.
  void truncate(SequenceId sequence, std::int64_t length);
  /// Cuts a tree of drafted tokens down to its accepted branch: keeps the first `start` tokens,
  /// then those at start + accepted[i], moved together in every layer. `accepted` ascends. Moving
  /// tokens into a page that a fork shares takes a free page, or fails with ErrorCode::cache_full.
  void keep(SequenceId sequence, std::int64_t start, std::span<const std::int64_t> accepted);

  /// The position of the sequence's next token.
  std::int64_t length(SequenceId sequence) const;
  /// The position from which the group holds every token: the sequence's first, until a page leaves
  /// the window.
  std::int64_t first_held(SequenceId sequence, int group) const;
  /// Copies out the tokens from position `begin` on that fill `k` and `v`, as `read_slots` does.
  void read(SequenceId sequence, int layer, std::int64_t begin, const Tensor& k,
            const Tensor& v = {}, const Execution& execution = {}) const;

  /// How many of the group's pages no sequence holds. Freed pages are used before new ones.
  std::int64_t pages_free(int group) const;
  /// Gives the memory of the free pages back to the system, until they are used again. It does not
  /// end the step, and leaves alone a `memory` that the caller gave.
  void trim();
  /// By how much `reserve(step)` would lower `pages_free`: new pages and copies, less the pages
  /// that leave windows, so it can be negative. The step fits if this is at most `pages_free` in
  /// every group. It changes nothing, but counts in the cache's scratch space, so it is not const.
  std::int64_t pages_needed(std::span<const Append> step, int group);

  /// Starts a step: lengthens each sequence, and frees its pages that lie before the window of its
  /// first new token. If any group lacks pages, it fails with ErrorCode::cache_full. It allocates
  /// only for more requests, more tokens or longer sequences than it has had room for.
  void reserve(std::span<const Append> step);
  /// Takes the current step back, and ends it: each sequence has its length of before `reserve`.
  /// Pages that had left a window stay freed.
  void cancel();
  /// Stores one layer of the step's new tokens, in the step's order, as `write_slots` does.
  void write(int layer, const Tensor& k, const Tensor& v = {}, const Execution& execution = {});

  /// A layer's pages: the same views in every step. Go by their strides. Pages whose size is a
  /// multiple of 64 KiB lie a cache line apart, which keeps a head's keys out of the same few sets
  /// of L2, and a cache that is spread over NUMA nodes is laid out head by head.
  const KeyValues& layer(int layer) const;
  /// The step's batch, as views that hold until the step ends. A row of the table has the pages
  /// that its sequence holds, and then -1. `skipped_pages` and `first_positions` are set if any is
  /// not 0.
  /// You may edit a copy of the table, if each request keeps to pages that one sequence of the step
  /// holds.
  RaggedBatch batch(int group) const;
  /// `[tokens]`, i64: the slots of the step's new tokens. Code that fills `layer` by itself calls
  /// this first: it blanks those slots in the unwritten layers, by which the cache sees the writes.
  Tensor slots(int group) const;

 private:
  struct State;
  State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace flexattn
