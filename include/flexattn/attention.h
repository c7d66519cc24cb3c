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
enum class Products {
  exact,  ///< As the queries' dtype.
  bf16,   ///< Queries, keys, values and weights may be rounded to bf16, where that is faster.
  int8,   ///< As `bf16`, and prefill may also round them to 8-bit integers.
};

FLEXATTN_API std::string_view to_string(Products products);

/// Set the fields by name: later releases add more.
struct AttentionOptions {
  ScoreMod score_mod = {};
  /// Give a mask mod or a block mask, not both. A block mask saves analysing the mod in each call.
  MaskMod mask_mod = {};
  BlockMask block_mask = {};

  std::optional<double> scale = {};  ///< The default is 1 / sqrt(head size).
  /// `[heads]`, floats: one more logit per query head, whose value is zero.
  Tensor sinks = {};

  /// Output, f32 `[batch, heads, q_len]`: the natural logarithm of each softmax denominator.
  Tensor lse = {};
  /// Output, f32 `[batch, heads, q_len]`: each row's largest visible score, after the score mod.
  Tensor max_scores = {};

  /// What mods see as the first query's position, the first key's and the first query head.
  /// A block mask is looked up by position. If one of these options or `kv_lens` is set, it must
  /// cover the call's positions; otherwise it must have exactly the tensors' lengths.
  std::optional<std::int64_t> q_offset = {};
  Tensor q_offsets = {};  ///< `[batch]`, integers on the host, added to `q_offset`.
  std::optional<std::int64_t> kv_offset = {};
  std::optional<std::int64_t> head_offset = {};

  /// `[batch]`, integers on the host: how many keys each batch entry has. The rest are never read.
  Tensor kv_lens = {};

  /// Output, one i32 on the GPU: 0, or a mod's fault, which Plan::check_status explains. GPU work
  /// is only queued, so without it a later call throws the fault. The CPU ignores it.
  Tensor status = {};

  Execution execution = {};

  Products products = Products::exact;

  /// For the dense call's keys and values in i8 or fp8_e4m3: as in KeyValues. A plan's runs each
  /// give their own.
  Tensor k_scales = {};
  Tensor v_scales = {};

  /// `[batch, keys]`, integers on the host, for a dense call whose batch entries share one store of
  /// keys and values: key j of entry b is its row kv_rows[b, j]. Mods, block masks and `kv_lens`
  /// count j. Entries past a length are never read. For the CPU's forward pass.
  Tensor kv_rows = {};

  /// Hides every key but those of the blocks that it names for each query. Integers on the host:
  /// `[batch, heads or kv_heads or 1, q_len, n]`, or `[tokens, heads or kv_heads or 1, n]` in a
  /// ragged batch. They come in any order, -1 is none, and a repeated one counts once. For the CPU.
  Tensor selected = {};
  /// Block i is a request's keys from i * selected_block on.
  std::int64_t selected_block = 1;

  /// The chance that a weight is zeroed after the softmax. The others are divided by the chance of
  /// being kept, and the lse is as without it. Which they are depends only on the seed and on what
  /// mods see as b, h, q and kv, so give the backward pass the same seed, and each call a new one.
  double dropout = 0;
  std::uint64_t dropout_seed = 0;
};

/// out = softmax(mask(score_mod(q k^T * scale))) v
///
///   q    [batch, heads, q_len, qk_dim]           f32, bf16 or f16
///   k    [batch or 1, kv_heads, kv_len, qk_dim]  any stored dtype; kv_heads divides heads
///   v    [batch or 1, kv_heads, kv_len, v_dim]   any stored dtype
///   out  [batch, heads, q_len, v_dim]            q's dtype or f32
///
/// The stored dtypes are f32, bf16, f16, i8, fp8_e4m3, q8_0 and q4_0. On the host q, k and v may
/// also all be f64, which takes the reference backend, and may have an lse in f64. Any strides
/// work. Outputs must not overlap the inputs or each other. On the CPU, a call like one of its
/// thread's last four is not planned again.
FLEXATTN_API void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                            const AttentionOptions& options = {});

/// The same for a ragged batch, which may mix prefill, decode and speculative verification.
///
///   q    [tokens, heads, qk_dim]
///   out  [tokens, heads, v_dim]     lse and max_scores are [tokens, heads]
///
/// Mods see the request's index as `b`. `batch` gives the lengths and positions, so of the options
/// q_offset, q_offsets, kv_offset and kv_lens must be unset. A block mask must cover the positions,
/// and does not go with `parents` or `positions`.
FLEXATTN_API void attention(const Tensor& q, const KeyValues& kv, const Tensor& out,
                            const RaggedBatch& batch, const AttentionOptions& options = {});

/// Gives a score mod's captured tensor other values, of the same dtype and sizes, for one run.
struct Binding {
  Captured captured;
  Tensor values;
};

/// What may differ between the runs of one plan. Set the fields by name.
struct RunOptions {
  std::optional<double> scale = {};  ///< The default is the plan's.
  Tensor sinks = {};                 ///< The default is the plan's.
  Tensor lse = {};                   ///< The default is the plan's.
  Tensor max_scores = {};            ///< The default is the plan's.
  std::span<const Binding> captures = {};
  /// At least Plan::workspace_bytes(), of any alignment and content. With it a run allocates
  /// nothing. Without it the run uses a buffer of the calling thread, which grows on demand.
  /// For tensors on a GPU, it is memory of that GPU.
  std::span<std::byte> workspace = {};
  Tensor status = {};                ///< The default is the plan's.
  std::optional<void*> stream = {};  ///< The default is the plan's.
  Tensor k_scales = {};              ///< They belong to this run's keys, and have no default.
  Tensor v_scales = {};
  Tensor selected = {};  ///< Of the sizes of the plan's, which is the default.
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

  Backend backend() const;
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
