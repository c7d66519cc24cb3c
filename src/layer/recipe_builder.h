#pragma once

// The parts that the families' recipes are made of.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "layer/families.h"
#include "layer/rope_config.h"

namespace flexattn::layer {

// Whether the layer of that number is a local one, where `layer_types` does not say.
using LayerPattern = std::function<bool(int)>;

// It starts with the heads and a causal mask.
class RecipeBuilder {
 public:
  RecipeBuilder(const Family& of, ConfigFields& model, int index, int count);

  // By `attention_bias`, for all four projections.
  void biases(bool missing = false);
  // By `rms_norm_eps`.
  void norms(QkNorm kind, double missing_eps);

  // Whether `layer_types`, or else the pattern, gives layer `index` the type `local`.
  bool is_local(int index, const LayerPattern& pattern, const char* local = "sliding_attention");
  // Gives the layer the window `size` if `slides`. Returns `slides`.
  bool slide(bool slides, std::optional<std::int64_t> size);
  // By `sliding_window`, for a model whose layers are all alike.
  void slide_everywhere(std::optional<std::int64_t> missing);

  // What the fields beside the rotary embedding's own parameters say of it.
  RopeContext rope_context(const char* theta_field = "rope_theta");
  void rotate(const RopeContext& context, const io::Json* missing = nullptr);
  void rotate() { rotate(rope_context()); }
  // For a model whose attention can turn a part of each head.
  RopeContext partial_rope_context(double missing);
  // For a model with an embedding for each type of layer.
  void rotate_by_type(bool slides, const RopeContext& context);
  // By `no_rope_layers`, in which 1 stands for a layer that has the embedding.
  bool has_rope(int index);

  // Multiplies a query's scores by 1 + factor * log(1 + (position + offset) // period).
  void sharpen(double factor, std::int64_t period, std::int64_t offset);

  // Refuses `layer_types` that the family did not read, unless they say the same.
  Recipe finish();

  const Family& family;
  ConfigFields& fields;
  const int layer;
  const int layers;
  Recipe recipe;

 private:
  bool read_types_ = false;
};

}  // namespace flexattn::layer
