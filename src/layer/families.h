#pragma once

// What each model type's attention computes. The transformers library defines it.

#include <cstdint>
#include <string>
#include <string_view>

#include "layer/config_fields.h"
#include "layer/layer.h"

namespace flexattn::layer {

enum class QkNorm {
  none,
  per_head,
  whole,       // Over all of a token's heads.
  unweighted,  // Per head, with no tensor in the checkpoint.
};

// One layer of a model, and the tensors that the checkpoint has for it.
struct Recipe {
  LayerConfig config = {};
  Reach reach = {};
  LayerNames names = {.qkv = ""};
  bool qkv_bias = false;
  bool output_bias = false;
  bool sinks = false;
  QkNorm qk_norm = QkNorm::none;
  bool v_norm = false;        // Per head, with no tensor in the checkpoint.
  bool rows_by_head = false;  // The fused weight has a head's Q, K and V, then the next head's.
};

class RecipeBuilder;

// The numbers are the values of fields that config.json leaves out. 0 derives one from the others.
struct Family {
  std::string_view model_type;
  void (*describe)(RecipeBuilder&);
  std::int64_t layers;
  std::int64_t hidden_size;
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t head_dim;
  std::int64_t max_positions;
  double rope_theta;
  std::string_view module = "self_attn";
};

// Null if it is not implemented.
const Family* find_family(std::string_view model_type);
// Every model type, for an error.
std::string family_names();

// `fields` are the text model's. It reads each that the family implements.
Recipe recipe_of(const Family& family, ConfigFields& fields, int layer, int layers);

}  // namespace flexattn::layer
