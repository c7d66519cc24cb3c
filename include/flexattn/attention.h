#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "flexattn/block_mask.h"
#include "flexattn/execution.h"
#include "flexattn/export.h"
#include "flexattn/mods.h"
#include "flexattn/ragged.h"
#include "flexattn/tensor.h"

namespace flexattn {

namespace detail {
struct OneCall;
}

/// How exact the two matrix products must be. The numbers are stable.
///
/// With `int8`, prefill on the CPU rounds its operands as follows, and the error bound does not
/// hold. The rules for masked keys and for the same bits still do.
///
/// - Keys lose the mean of their tile of 128. Queries and keys are then turned by a Hadamard
///   matrix, which spreads out large channels, and each row is scaled to 127 (90 on AVX2). A
///   score's error therefore grows with its query's length, and with its key's distance from that
///   mean.
/// - Each row of values is scaled to 127.
/// - A query's weights in a tile, times their values' scales, are scaled to 255 (181 on AVX2, 127
///   on Arm). Their rounding is dithered, so that many small weights keep their share.
///
/// A call runs as with `bf16` wherever that is as fast: in decode, for short requests and small
/// heads, on AMX and Arm's BFMMLA, and on AVX-512 without VNNI. So does a tile in which a key is
/// hidden, a query's tiles after a score of -inf, a call with a selection or dropout, and the
/// backward pass. Plan::explain() says which products a plan uses.
enum class Products {
  exact,  ///< As the queries' dtype.
  bf16,   ///< Queries, keys, values and weights may be rounded to bf16, where that is faster.
  int8,   ///< As `bf16`, and prefill may also round them to 8-bit integers.
};

/// The name of an enum's value, as it is spelled here.
FLEXATTN_API std::string_view to_string(Products products);

/// The options of `attention`. Set the fields by name: later releases add more.
struct AttentionOptions {
  ScoreMod score_mod = {};  ///< Changes each score, after the scale and before the mask.
  ///@{
  /// Give a mask mod or a block mask, not both. A block mask saves analysing the mod in each call,
  /// and also skips the blocks that only a scan can rule out.
  MaskMod mask_mod = {};
  BlockMask block_mask = {};
  ///@}

  std::optional<double> scale = {};  ///< The default is 1 / sqrt(head size).
  /// `[heads]`, floats: one more score for each query head, whose value is zero. It counts once in
  /// `lse`, however the keys are split, and not in `max_scores`.
  Tensor sinks = {};

  /// Output, f32 `[batch, heads, q_len]`: the natural logarithm of each softmax denominator.
  /// Asking for it changes no bit of the output. It costs bf16 calls on the CPU a second, more
  /// exact exponential.
  Tensor lse = {};
  /// Output, f32 `[batch, heads, q_len]`: each row's largest visible score, after the score mod.
  Tensor max_scores = {};

  /// The position that mods see for the first query. The default is 0.
  ///
  /// A block mask is looked up by position. If any offset or `kv_lens` is set, it must cover the
  /// call's positions; otherwise it must have exactly the tensors' lengths.
  std::optional<std::int64_t> q_offset = {};
  Tensor q_offsets = {};  ///< `[batch]`, integers on the host, added to `q_offset`.
  std::optional<std::int64_t> kv_offset = {};  ///< What mods see for the first key.
  /// What mods see for the first query head.
  std::optional<std::int64_t> head_offset = {};

  /// `[batch]`, integers on the host: how many keys each batch entry has. The rest are never read.
  Tensor kv_lens = {};

  /// Output, one i32 on the GPU: 0, or a mod's fault, which Plan::check_status explains. GPU work
  /// is only queued, so without it a later call throws the fault. The CPU ignores it.
  Tensor status = {};

  Execution execution = {};  ///< The threads and the backend.

  Products products = Products::exact;  ///< Allows faster, coarser multiplication.

  ///@{
  /// For the dense call's keys and values in i8 or fp8_e4m3: as in KeyValues. A plan's runs each
  /// give their own.
  Tensor k_scales = {};
  Tensor v_scales = {};
  ///@}

  /// `[batch, keys]`, integers on the host, for a dense call whose batch entries share one store of
  /// keys and values: key j of entry b is its row kv_rows[b, j]. Mods, block masks and `kv_lens`
  /// count j. Entries past a length are never read. For the CPU's forward pass.
  Tensor kv_rows = {};

  /// Hides every key but those of the blocks that it names for each query. Integers on the host:
  /// `[batch, heads or kv_heads or 1, q_len, n]`, or `[tokens, heads or kv_heads or 1, n]` in a
  /// ragged batch. They come in any order, -1 is none, and a repeated one counts once. For the CPU.
  ///
  /// Any other entry that names no key is an error, though a dense call's may name keys past
  /// `kv_lens`, which stay hidden. A call with a selection shares no prefixes. The backward pass
  /// multiplies keys in groups of 8, so it gains from blocks and little from scattered keys.
  Tensor selected = {};
  /// Block i is a request's keys from i * selected_block on.
  std::int64_t selected_block = 1;

  /// The chance that a weight is zeroed after the softmax. The others are divided by the chance of
  /// being kept, and the lse is as without it.
  double dropout = 0;
  /// Which weights are zeroed depends only on this and on what mods see as b, h, q and kv. Give the
  /// backward pass the same seed, and each call a new one.
  std::uint64_t dropout_seed = 0;
};

/// out = softmax(mask(score_mod(q k^T * scale))) v
///
///     q    [batch, heads, q_len, qk_dim]           f32, bf16 or f16
///     k    [batch or 1, kv_heads, kv_len, qk_dim]  any stored dtype; kv_heads divides heads
///     v    [batch or 1, kv_heads, kv_len, v_dim]   any stored dtype
///     out  [batch, heads, q_len, v_dim]            q's dtype or f32
///
/// The stored dtypes are f32, bf16, f16, i8, fp8_e4m3, q8_0 and q4_0. On the host q, k and v may
/// also all be f64, which takes the reference backend, and may have an lse in f64. Any strides
/// work. Outputs must not overlap the inputs or each other. On the CPU, a call like one of its
/// thread's last four is not planned again.
FLEXATTN_API void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                            const AttentionOptions& options = {});

/// The same for a ragged batch, which may mix prefill, decode and speculative verification.
///
///     q    [tokens, heads, qk_dim]
///     out  [tokens, heads, v_dim]     lse and max_scores are [tokens, heads]
///
/// Mods see the request's index as `b`. `batch` gives the lengths and positions, so of the options
/// q_offset, q_offsets, kv_offset, kv_lens and kv_rows must be unset, and the scales go in `kv`. A
/// block mask must cover the positions, and does not go with `parents` or `positions`.
FLEXATTN_API void attention(const Tensor& q, const KeyValues& kv, const Tensor& out,
                            const RaggedBatch& batch, const AttentionOptions& options = {});

/// Gives a score mod's captured tensor other values, of the same dtype and sizes, for one run.
struct Binding {
  Captured captured;  ///< The table that the mod was made with.
  Tensor values;      ///< What the run reads in its place.
};

/// What may differ between the runs of one plan. Set the fields by name.
struct RunOptions {
  std::optional<double> scale = {};        ///< The default is the plan's.
  Tensor sinks = {};                       ///< The default is the plan's.
  Tensor lse = {};                         ///< The default is the plan's.
  Tensor max_scores = {};                  ///< The default is the plan's.
  std::span<const Binding> captures = {};  ///< Other values for the score mod's tables.
  /// At least Plan::workspace_bytes(), of any alignment and content. With it a run allocates
  /// nothing. Without it the run uses a buffer of the calling thread, which grows on demand.
  /// For tensors on a GPU, it is memory of that GPU.
  /// Two runs at once in one workspace are an error.
  std::span<std::byte> workspace = {};
  Tensor status = {};                ///< The default is the plan's.
  std::optional<void*> stream = {};  ///< The default is the plan's.
  Tensor k_scales = {};              ///< Those of this run's keys. There is no default.
  Tensor v_scales = {};              ///< Those of this run's values.
  Tensor selected = {};              ///< Of the sizes of the plan's, which is the default.
  std::optional<std::uint64_t> dropout_seed = {};  ///< The default is the plan's.
};

/// A checked and scheduled attention call, to be run many times: once per layer, say.
///
/// It holds the tensors' sizes and dtypes, but not their memory or strides. It copies the lengths,
/// offsets, page table and a mask mod's tables. Many threads may run one plan at once.
class FLEXATTN_API Plan {
 public:
  /// An empty plan, for `replan`.
  Plan();
  Plan(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});
  Plan(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
       const AttentionOptions& options = {});
  Plan(Plan&& other) noexcept;
  Plan& operator=(Plan&& other) noexcept;
  ~Plan();

  /// Plans another call in this plan's memory. If it throws, the plan is empty.
  void replan(const Tensor& q, const Tensor& k, const Tensor& v,
              const AttentionOptions& options = {});
  void replan(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
              const AttentionOptions& options = {});

  /// Each runs a plan made by its own form of `replan`.
  void run(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
           const RunOptions& options = {}) const;
  void run(const Tensor& q, const KeyValues& kv, const Tensor& out,
           const RunOptions& options = {}) const;

  /// Throws the Error(mod_fault) that a value read from `status` stands for, unless it is 0.
  void check_status(std::int32_t status) const;

  /// The backend that took the problem.
  Backend backend() const;
  /// The least size of RunOptions::workspace. It never grows with `q_len * kv_len`.
  std::size_t workspace_bytes() const;
  /// The problem, the backend that took it and why others did not, its kernels and its schedule.
  /// FLEXATTN_VERBOSE=1 prints this for every plan.
  std::string explain() const;

 private:
  friend struct detail::OneCall;
  struct State;
  const State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace flexattn
