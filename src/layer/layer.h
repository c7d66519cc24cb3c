#pragma once

// What an AttentionLayer holds, for the code that plans and loads one.

#include <cstdint>
#include <optional>

#include "flexattn/layer.h"

namespace flexattn::layer {

struct LayerShape {
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t qk_dim = 0;
  std::int64_t v_dim = 0;

  std::int64_t q_width() const { return heads * qk_dim; }
  std::int64_t k_width() const { return kv_heads * qk_dim; }
  std::int64_t v_width() const { return kv_heads * v_dim; }
  std::int64_t qkv_width() const { return q_width() + k_width() + v_width(); }
  std::int64_t attended_width() const { return heads * v_dim; }

  bool operator==(const LayerShape&) const = default;
};

// For example "32/8 heads of 128".
std::string to_string(const LayerShape& shape);

// Checks all of `config`.
LayerShape checked_shape(const LayerConfig& config);

// The output features of the fused projection.
std::int64_t projected_width(const LayerShape& shape, const LayerConfig& config);

// Which keys a layer sees, by its checkpoint's config.json.
struct Reach {
  std::optional<std::int64_t> window = {};
  std::optional<int> kv_source = {};
  bool mask_lacks_window = false;  // The caller's mask leaves the window to the cache group.
};

struct Layer {
  LayerShape shape;
  LayerConfig config;
  LayerWeights weights;
  std::optional<Reach> reach = {};
};

AttentionLayer make_layer(const LayerConfig& config, const LayerWeights& weights,
                          const std::optional<Reach>& reach);

// Throws if it is not defined.
const Layer& layer_of(const AttentionLayer& layer);

// `qkv` is [tokens, qkv_width], or Q alone, which leaves K and V unset.
Qkv split(const LayerShape& shape, const Tensor& qkv);

}  // namespace flexattn::layer
