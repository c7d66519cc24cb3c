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

LayerWeights checked_weights(const LayerShape& shape, const LayerWeights& given) {
  require(given.qkv.defined(), "the qkv weight is not defined");
  require(given.output.defined(), "the output weight is not defined");
  require(given.qkv.out_features() == shape.qkv_width(), "the qkv weight has ",
          given.qkv.out_features(), " output features, but ", shape, " need ", shape.qkv_width());
  require(given.output.in_features() == shape.attended_width(), "the output weight has ",
          given.output.in_features(), " input features, but ", shape, " give ",
          shape.attended_width());
  return {
      .qkv = given.qkv,
      .output = given.output,
      .qkv_bias = optional_vector({"qkv_bias", given.qkv_bias}, {shape.qkv_width()}),
      .output_bias =
          optional_vector({"output_bias", given.output_bias}, {given.output.out_features()}),
      .q_norm = optional_vector({"q_norm", given.q_norm}, {shape.qk_dim, shape.q_width()}),
      .k_norm = optional_vector({"k_norm", given.k_norm}, {shape.qk_dim, shape.k_width()}),
      .sinks = optional_vector({"sinks", given.sinks}, {shape.heads}),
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
  if (config.rotary.frequencies.defined()) {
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
  return {next(shape.heads, shape.qk_dim), next(shape.kv_heads, shape.qk_dim),
          next(shape.kv_heads, shape.v_dim)};
}

}  // namespace layer

AttentionLayer::AttentionLayer(const LayerConfig& config, const LayerWeights& weights) {
  guarded([&] {
    const layer::LayerShape shape = layer::checked_shape(config);
    layer::Layer layer{shape, config, layer::checked_weights(shape, weights)};
    layer.config.kv_heads = shape.kv_heads;
    layer.config.v_dim = shape.v_dim;
    if (Tensor& frequencies = layer.config.rotary.frequencies; frequencies.defined()) {
      frequencies = layer::read_only_copy(frequencies, DType::f64);
    }
    data_ = std::make_shared<const layer::Layer>(std::move(layer));
  });
}

const LayerConfig& AttentionLayer::config() const { return layer::layer_of(*this).config; }

const LayerWeights& AttentionLayer::weights() const { return layer::layer_of(*this).weights; }

void AttentionLayer::forward(const Tensor& x, const LayerStep& step, const Tensor& out,
                             const LayerOptions& options) const {
  LayerPlan(*this, x, step, options.execution)
      .run(*this, x, step.pages, out, {.residual = options.residual});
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
    const auto& [shape, config, held] = layer::layer_of(*this);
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
