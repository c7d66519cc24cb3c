#pragma once

/// @file
/// A whole attention layer on frozen weights, and its steps. Every tensor is on the host.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "flexattn/attention.h"
#include "flexattn/constants.h"
#include "flexattn/export.h"
#include "flexattn/kv_cache.h"
#include "flexattn/linear.h"
#include "flexattn/safetensors.h"

namespace flexattn {

namespace layer {
struct Layer;
}

/// The settings of `rms_norm`. Set the fields by name: later releases add more.
struct RmsNorm {
  double eps = 1e-6;             ///< Added to the mean square.
  bool one_plus_weight = false;  ///< Multiplies by 1 + weight, as Gemma does.
};

/// out = x / sqrt(mean(x^2) + eps) * weight, in float32 and rounded once.
///
///     x, out  [tokens, heads, dim] or [tokens, dim]  f32, bf16 or f16, each its own
///     weight  [dim]          the mean is over each head
///             [heads * dim]  the mean is over all of a token's heads
///             unset          ones, for each head
///
/// Any strides work. `out` may be the very view that `x` is; any other overlap is an error.
FLEXATTN_API void rms_norm(const Tensor& x, const Tensor& weight, const Tensor& out,
                           const RmsNorm& norm = {}, const Execution& execution = {});

/// Which two elements of a head the i-th of n frequencies turns. The numbers are stable.
enum class RotaryLayout {
  half_split,   ///< i and i + n, as in the transformers library's Llama.
  interleaved,  ///< 2i and 2i + 1, as in GPT-J.
};

/// A rotary position embedding. Set the fields by name: later releases add more.
///
/// Where the frequencies depend on the length, cached keys keep the rotation that they were stored
/// with, and a cache does not record which that was. For a sequence that was forked or truncated
/// from one past `original_length`, give that one's length in LayerStep::rotary_lengths.
struct Rotary {
  /// `[n]`, floats: radians per position. The elements of a head after the first 2n do not change.
  Tensor frequencies = {};
  RotaryLayout layout = RotaryLayout::half_split;  ///< Which elements form a pair.
  double factor = 1;  ///< Multiplies the sines and cosines, as YaRN's attention factor does.

  /// A sequence longer than this has other frequencies, given by one of the next two fields.
  std::optional<std::int64_t> original_length = {};
  Tensor long_frequencies = {};  ///< `[n]`, as in LongRoPE.
  /// Dynamic NTK scaling: frequency i is divided by g^(i / (n - 1)), where g is
  /// 1 + dynamic_factor * (length / original_length - 1).
  double dynamic_factor = 0;
};

/// f64 `[dim / 2]`: base^(-2i / dim), which turn the first `dim` elements of a head.
FLEXATTN_API Tensor rotary_frequencies(std::int64_t dim, double base = 10000);

/// Turns each pair (a, b) of `x` into (a cos - b sin, b cos + a sin), at the angle position *
/// frequency. Angles are float64, so they stay accurate at positions in the millions.
///
/// `x` and `out` are as for `rms_norm`. `positions` is `[tokens]`, integers. The sequence's length
/// is the largest of them plus 1.
/// The transformers library's angles are float32, and differ by up to 0.03 radians at position
/// 10^6.
FLEXATTN_API void rotary(const Tensor& x, const Tensor& positions, const Tensor& out,
                         const Rotary& embedding, const Execution& execution = {});

/// What a model's configuration says of a layer. Set the fields by name: later releases add more.
struct LayerConfig {
  std::int64_t heads = 0;                     ///< The query heads.
  std::optional<std::int64_t> kv_heads = {};  ///< The default is `heads`.
  std::int64_t qk_dim = 0;                    ///< The elements of a query or a key.
  std::optional<std::int64_t> v_dim = {};     ///< The default is `qk_dim`.

  RmsNorm norm = {};   ///< For those of Q, K and V that have a norm weight.
  Rotary rotary = {};  ///< After the norm. Without frequencies there is none.

  ///@{
  /// As in AttentionOptions. Without a mask a token also sees later ones: give a decoder's layer a
  /// causal one.
  ScoreMod score_mod = {};
  MaskMod mask_mod = {};
  BlockMask block_mask = {};
  std::optional<double> scale = {};
  ///@}

  /// The layer projects Q alone, and attends to pages that another layer wrote in the same step.
  bool shares_kv = false;
};

/// Only the first two are required. The tensors hold floats. Set the fields by name.
struct LayerWeights {
  /// `[heads * qk_dim + kv_heads * (qk_dim + v_dim), width]`: all of Q, then K, then V. With
  /// `shares_kv`, Q alone.
  FrozenWeight qkv = {};
  FrozenWeight output = {};  ///< `[any width, heads * v_dim]`
  Tensor qkv_bias = {};      ///< One for each output feature of `qkv`.
  Tensor output_bias = {};   ///< One for each output feature of `output`.
  Tensor q_norm = {};        ///< `[qk_dim]` or `[heads * qk_dim]`, as for `rms_norm`.
  Tensor k_norm = {};        ///< `[qk_dim]` or `[kv_heads * qk_dim]`
  Tensor sinks = {};         ///< `[heads]`
  Tensor v_norm = {};        ///< `[v_dim]` or `[kv_heads * v_dim]`
};

/// What follows the prefix in a checkpoint's names. An empty name is not looked for.
struct LayerNames {
  ///@{
  /// Projections, to which ".weight" and ".bias" are added. `qkv` serves if there is no `q`.
  std::string q = "q_proj";
  std::string k = "k_proj";
  std::string v = "v_proj";
  std::string qkv = "qkv_proj";
  std::string output = "o_proj";
  ///@}

  ///@{
  /// The norms' weights. A checkpoint has both or neither.
  std::string q_norm = "q_norm.weight";
  std::string k_norm = "k_norm.weight";
  ///@}
  std::string sinks = "sinks";  ///< The name of LayerWeights::sinks.
};

/// For loading a layer with a config of your own. Set the fields by name: later releases add more.
struct LayerLoadOptions {
  LayerNames names = {};      ///< The names of the layer's tensors.
  FreezeOptions freeze = {};  ///< For both projections. Its `scales` must be unset.
  /// Without this, a tensor under the prefix that the layer would not use is an error, since it
  /// usually means that the model computes something else.
  bool ignore_unused = false;
  /// Without this, it is an error if the checkpoint's config.json describes another layer.
  /// A block mask, or a mod that reads tables, counts as your own and is not compared.
  bool ignore_config = false;
};

/// For loading a layer as config.json describes it. Set the fields by name: later releases add
/// more.
struct CheckpointOptions {
  FreezeOptions freeze = {};  ///< For both projections. Its `scales` must be unset.
  /// Fields of config.json that would be refused, but that you know to leave attention as it is.
  std::vector<std::string> ignore_fields = {};
};

/// A step's requests, and where one layer's keys and values go. Set the fields by name.
struct FLEXATTN_API LayerStep {
  /// The current step of `cache`, for one of its layers: views that hold until the step ends.
  static LayerStep of(KvCache& cache, int layer);

  /// With pages, `kv_lens` counts the new tokens. Without, a request's keys are its new tokens,
  /// and `q_starts` is all that it needs.
  RaggedBatch batch = {};
  KeyValues pages = {};  ///< Unset, nothing is cached.
  /// `[tokens]`, as for `write_slots`. The default is where the page table puts the new tokens.
  Tensor slots = {};
  /// `[tokens]`, integers: what the rotary embedding alone sees. The default is what mods see: a
  /// token's place in its sequence or tree, or `batch.positions`.
  Tensor rotary_positions = {};
  /// `[requests]`, integers: the lengths that choose the frequencies of a Rotary with an
  /// `original_length`. The default is a request's largest position plus 1. With that default, a
  /// step that would switch a request with cached keys to `long_frequencies` is an error.
  Tensor rotary_lengths = {};
};

/// The options of a layer's call. Set the fields by name: later releases add more.
struct LayerOptions {
  Tensor residual = {};  ///< Floats, with the output's sizes: added to it before it is rounded.
  /// The weights' instruction set and provider were fixed when they were frozen.
  Execution execution = {};
};

/// Views of a fused projection, each `[tokens, its heads, its dim]`.
struct Qkv {
  Tensor q = {};  ///< The queries.
  Tensor k = {};  ///< The keys.
  Tensor v = {};  ///< The values.
};

/// QKV projection, Q and K norm, rotary embedding, cache write, attention, output projection.
/// Immutable, cheap to copy.
///
/// The projection stays in float32 through the norm and the rotary embedding. Q is then rounded to
/// the input's dtype, and K and V once to the cache's.
class FLEXATTN_API AttentionLayer {
 public:
  /// No layer.
  AttentionLayer() = default;
  /// Shares the frozen weights and the mods, and copies the other tensors.
  AttentionLayer(const LayerConfig& config, const LayerWeights& weights);

  /// Layer number `layer` of a Hugging Face checkpoint's folder, as its config.json describes it. A
  /// field that is left out has its family's default. The rotary types are default, linear,
  /// dynamic, yarn, longrope, llama3 and proportional.
  ///
  /// These are refused as ErrorCode::unsupported: another model type, a tensor that the config does
  /// not call for, an unknown rotary parameter, a `quantization_config` other than gpt-oss's, and a
  /// field that is not implemented and has a word such as attn, rope, window or head in its name.
  static AttentionLayer load(const std::string& folder, int layer,
                             const CheckpointOptions& options = {});
  /// The same from a checkpoint that is open already.
  static AttentionLayer load(const SafetensorsFile& checkpoint, int layer,
                             const CheckpointOptions& options = {});
  /// How many layers the config.json of a folder announces.
  static int count(const std::string& folder);

  /// With a config of your own, which the checkpoint's config.json must not contradict.
  /// Reads the tensors whose names start with `prefix`, such as "model.layers.5.self_attn.", from
  /// a checkpoint's files. It checks every name and size first, and holds the originals of one
  /// frozen weight at a time.
  static AttentionLayer load(std::span<const SafetensorsFile> files, std::string_view prefix,
                             const LayerConfig& config, const LayerLoadOptions& options = {});
  static AttentionLayer load(const SafetensorsFile& file, std::string_view prefix,
                             const LayerConfig& config, const LayerLoadOptions& options = {});
  /// The same from a store, in which it freezes the projections unless they are frozen: Q, K and V
  /// become one weight under the name `qkv`. To load a checkpoint that is i8 already, freeze them
  /// under those names first, and keep the scales outside the prefix.
  static AttentionLayer load(Constants& constants, std::string_view prefix,
                             const LayerConfig& config, const LayerLoadOptions& options = {});

  /// False for the default, which is no layer.
  bool defined() const { return data_ != nullptr; }
  /// Its config, with `kv_heads` and `v_dim` set.
  const LayerConfig& config() const;
  /// Its weights. The tensors are f32, and read-only.
  const LayerWeights& weights() const;
  /// By the checkpoint's config.json, the most keys that a query sees: the window for the layer's
  /// cache group. Unset if it sees all. A step with a shorter window is an error.
  std::optional<std::int64_t> window() const;
  /// By config.json, the layer whose pages this one runs on, if its config has `shares_kv`.
  std::optional<int> kv_source() const;

  /// Runs every step, and stores the new tokens' keys and values in `step.pages`.
  ///
  ///     x    [tokens, qkv.in_features()]      f32, bf16 or f16, which attention's queries then are
  ///     out  [tokens, output.out_features()]  f32, bf16 or f16
  ///
  /// Any strides work. `out` may be the very view that `x` or the residual is. Every check comes
  /// before the first write, but for a mod's fault, after which the call can be repeated.
  void forward(const Tensor& x, const LayerStep& step, const Tensor& out,
               const LayerOptions& options = {}) const;

  /// The first step alone, into `qkv`, which is `[tokens, qkv.out_features()]`. Those that follow
  /// are `rms_norm`, `rotary`, `write_slots` and `attention`.
  Qkv project_qkv(const Tensor& x, const Tensor& qkv, const Execution& execution = {}) const;
  /// The layer's mods, scale and sinks, for a call of `attention`.
  AttentionOptions attention_options() const;
  /// The last step alone. `attended` is `[tokens, heads, v_dim]`, with a token's heads adjacent.
  void project_output(const Tensor& attended, const Tensor& out,
                      const LayerOptions& options = {}) const;

 private:
  friend struct detail::Access;
  std::shared_ptr<const layer::Layer> data_;
};

/// What may differ between the runs of one LayerPlan. Set the fields by name.
struct LayerRunOptions {
  Tensor residual = {};  ///< As in LayerOptions.
  /// At least LayerPlan::workspace_bytes(), of any alignment and content. With it a run on the
  /// built-in kernels allocates nothing. Without it the run uses a buffer of the calling thread.
  std::span<std::byte> workspace = {};
};

/// A checked and scheduled step, to be run for each layer that shares its page table.
///
/// It serves every layer with the same heads, head sizes and mods. Their weights, norm, rotary
/// embedding, scale, sinks and the values in a score mod's tables may differ. It snapshots the
/// step's batch, slots and positions. Many threads may run one plan at once, on different pages.
///
/// Layers share a block mask by holding copies of one BlockMask.
class FLEXATTN_API LayerPlan {
 public:
  /// An empty plan, for `replan`.
  LayerPlan();
  /// Of `x` and `step.pages` it holds the sizes and dtypes, not the memory or strides.
  LayerPlan(const AttentionLayer& layer, const Tensor& x, const LayerStep& step,
            const Execution& execution = {});
  LayerPlan(LayerPlan&& other) noexcept;
  LayerPlan& operator=(LayerPlan&& other) noexcept;
  ~LayerPlan();

  /// Plans another step in this plan's memory. If it throws, the plan is empty.
  void replan(const AttentionLayer& layer, const Tensor& x, const LayerStep& step,
              const Execution& execution = {});

  /// As AttentionLayer::forward. `pages` is `{}` if the step has none.
  void run(const AttentionLayer& layer, const Tensor& x, const KeyValues& pages, const Tensor& out,
           const LayerRunOptions& options = {}) const;
  /// The same for layer `index` of a cache, whose current step must be the planned one.
  void run(const AttentionLayer& layer, const Tensor& x, KvCache& cache, int index,
           const Tensor& out, const LayerRunOptions& options = {}) const;

  /// For the layer that it was planned with. Weights of another dtype or provider may need more.
  std::size_t workspace_bytes() const;
  std::size_t workspace_bytes(const AttentionLayer& layer) const;
  /// Plan::explain for its attention.
  std::string explain() const;

 private:
  friend class AttentionLayer;
  struct State;
  const State& planned() const;

  std::unique_ptr<State> state_;
};

}  // namespace flexattn
