#pragma once

// What an AttentionLayer holds, for the code that plans and loads one.

#include <cstdint>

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

struct Layer {
  LayerShape shape;
  LayerConfig config;
  LayerWeights weights;
};

// Throws if it is not defined.
const Layer& layer_of(const AttentionLayer& layer);

// `qkv` is [tokens, qkv_width].
Qkv split(const LayerShape& shape, const Tensor& qkv);

}  // namespace flexattn::layer
