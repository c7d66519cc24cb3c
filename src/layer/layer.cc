#include "layer/layer.h"

#include <cmath>
#include <limits>

#include "core/access.h"
#include "core/check.h"
#include "layer/checks.h"

namespace flexattn {
namespace layer {
namespace {

// Keeps the workspace's size, which is this times the tokens, far from overflow.
constexpr std::int64_t kMaxWidth = std::int64_t{1} << 24;

void check_count(std::string_view name, std::int64_t count, std::int64_t limit) {
  require(count > 0, name, " must be positive, but is ", count);
  plan::check_limit(name, count, limit);
}

Tensor read_only_copy(const Tensor& tensor, DType dtype) {
  const Tensor copy = tensor.to(dtype);
  return {copy.data(), dtype, copy.sizes(), {.owner = copy.owner()}};
}

Tensor optional_vector(Named named, std::initializer_list<std::int64_t> sizes) {
  if (!named.tensor.defined()) {
    return {};
  }
  check_vector(named, sizes);
  return read_only_copy(named.tensor, DType::f32);
}

LayerWeights checked_weights(const LayerShape& shape, const LayerConfig& config,
                             const LayerWeights& given) {
  require(given.qkv.defined(), "the qkv weight is not defined");
  require(given.output.defined(), "the output weight is not defined");
  const std::int64_t width = projected_width(shape, config);
  require(given.qkv.out_features() == width, "the qkv weight has ", given.qkv.out_features(),
          " output features, but ", shape, " need ", width);
  require(!config.shares_kv || (!given.k_norm.defined() && !given.v_norm.defined()),
          "a layer that shares another's keys and values has no k_norm or v_norm");
  require(given.output.in_features() == shape.attended_width(), "the output weight has ",
          given.output.in_features(), " input features, but ", shape, " give ",
          shape.attended_width());
  return {
      .qkv = given.qkv,
      .output = given.output,
      .qkv_bias = optional_vector({"qkv_bias", given.qkv_bias}, {width}),
      .output_bias =
          optional_vector({"output_bias", given.output_bias}, {given.output.out_features()}),
      .q_norm = optional_vector({"q_norm", given.q_norm}, {shape.qk_dim, shape.q_width()}),
      .k_norm = optional_vector({"k_norm", given.k_norm}, {shape.qk_dim, shape.k_width()}),
      .sinks = optional_vector({"sinks", given.sinks}, {shape.heads}),
      .v_norm = optional_vector({"v_norm", given.v_norm}, {shape.v_dim, shape.v_width()}),
  };
}

}  // namespace

std::string to_string(const LayerShape& shape) {
  return concat(shape.heads, "/", shape.kv_heads, " heads of ", shape.qk_dim,
                shape.v_dim != shape.qk_dim ? concat(" with values of ", shape.v_dim) : "");
}

LayerShape checked_shape(const LayerConfig& config) {
  const LayerShape shape{config.heads, config.kv_heads.value_or(config.heads), config.qk_dim,
                         config.v_dim.value_or(config.qk_dim)};
  check_count("heads", shape.heads, plan::kMaxHeads);
  check_count("kv_heads", shape.kv_heads, plan::kMaxHeads);
  check_count("qk_dim", shape.qk_dim, plan::kMaxHeadSize);
  check_count("v_dim", shape.v_dim, plan::kMaxHeadSize);
  require(shape.heads % shape.kv_heads == 0, "the layer has ", shape.heads,
          " heads, which is no multiple of its ", shape.kv_heads, " KV heads");
  plan::check_limit("a projection's width", std::max(shape.qkv_width(), shape.attended_width()),
                    kMaxWidth);
  check_norm(config.norm);
  if (config.rotary.frequencies.defined() || config.rotary.long_frequencies.defined()) {
    check_rotary(config.rotary, shape.qk_dim);
  }
  require(!config.mask_mod.defined() || !config.block_mask.defined(),
          "give the layer a mask_mod or a block_mask, not both");
  const double scale = config.scale.value_or(1);
  require(std::abs(scale) <= std::numeric_limits<float>::max(),
          "the layer's scale must be finite in float32, but is ", scale);
  for (const MaskMod& mask :
       {config.mask_mod, config.block_mask.defined() ? config.block_mask.mask_mod() : MaskMod()}) {
    for (const Captured& table : mask.captures()) {
      check_on_host({table.name(), table.values()});
    }
  }
  for (const Captured& table : config.score_mod.captures()) {
    check_on_host({table.name(), table.values()});
  }
  return shape;
}

std::int64_t projected_width(const LayerShape& shape, const LayerConfig& config) {
  return config.shares_kv ? shape.q_width() : shape.qkv_width();
}

AttentionLayer make_layer(const LayerConfig& config, const LayerWeights& weights,
                          const std::optional<Reach>& reach) {
  const LayerShape shape = checked_shape(config);
  Layer layer{shape, config, checked_weights(shape, config, weights), reach};
  layer.config.kv_heads = shape.kv_heads;
  layer.config.v_dim = shape.v_dim;
  Rotary& rotary = layer.config.rotary;
  for (Tensor* frequencies : {&rotary.frequencies, &rotary.long_frequencies}) {
    if (frequencies->defined()) {
      *frequencies = read_only_copy(*frequencies, DType::f64);
    }
  }
  AttentionLayer result;
  detail::Access::data(result) = std::make_shared<const Layer>(std::move(layer));
  return result;
}

const Layer& layer_of(const AttentionLayer& layer) {
  require(layer.defined(), "the layer is not defined");
  return *detail::Access::data(layer);
}

Qkv split(const LayerShape& shape, const Tensor& qkv) {
  std::int64_t end = 0;
  const auto next = [&](std::int64_t heads, std::int64_t dim) {
    end += heads * dim;
    return qkv.slice(1, end - heads * dim, end).view({qkv.size(0), heads, dim});
  };
  if (qkv.size(1) == shape.q_width()) {
    return {next(shape.heads, shape.qk_dim)};
  }
  return {next(shape.heads, shape.qk_dim), next(shape.kv_heads, shape.qk_dim),
          next(shape.kv_heads, shape.v_dim)};
}

}  // namespace layer

AttentionLayer::AttentionLayer(const LayerConfig& config, const LayerWeights& weights)
    : AttentionLayer(guarded([&] { return layer::make_layer(config, weights, std::nullopt); })) {}

const LayerConfig& AttentionLayer::config() const { return layer::layer_of(*this).config; }

const LayerWeights& AttentionLayer::weights() const { return layer::layer_of(*this).weights; }

std::optional<std::int64_t> AttentionLayer::window() const {
  return layer::layer_of(*this).reach.value_or(layer::Reach{}).window;
}

std::optional<int> AttentionLayer::kv_source() const {
  return layer::layer_of(*this).reach.value_or(layer::Reach{}).kv_source;
}

Qkv AttentionLayer::project_qkv(const Tensor& x, const Tensor& qkv,
                                const Execution& execution) const {
  return guarded([&] {
    const layer::Layer& layer = layer::layer_of(*this);
    check_rank({"qkv", qkv}, 2, "[tokens, features]");
    linear(x, layer.weights.qkv, qkv, {.bias = layer.weights.qkv_bias, .execution = execution});
    return layer::split(layer.shape, qkv);
  });
}

AttentionOptions AttentionLayer::attention_options() const {
  const layer::Layer& layer = layer::layer_of(*this);
  return {.score_mod = layer.config.score_mod,
          .mask_mod = layer.config.mask_mod,
          .block_mask = layer.config.block_mask,
          .scale = layer.config.scale,
          .sinks = layer.weights.sinks};
}

void AttentionLayer::project_output(const Tensor& attended, const Tensor& out,
                                    const LayerOptions& options) const {
  guarded([&] {
    const auto& [shape, config, held, reach] = layer::layer_of(*this);
    check_rank({"attended", attended}, 3, "[tokens, heads, v_dim]");
    const Dims sizes = {attended.size(0), shape.heads, shape.v_dim};
    require(attended.sizes() == sizes, "attended must have sizes ", sizes, ", but has ",
            attended.sizes());
    linear(
        attended.view({sizes[0], shape.attended_width()}), held.output, out,
        {.bias = held.output_bias, .residual = options.residual, .execution = options.execution});
  });
}

}  // namespace flexattn
