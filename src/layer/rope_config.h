#pragma once

// The rotary embedding that a config.json describes, in its old form (`rope_theta` and
// `rope_scaling`) or its new one (`rope_parameters`).

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "flexattn/layer.h"
#include "layer/config_fields.h"

namespace flexattn::layer {

// The values of what a rotary embedding's own parameters leave out, and what they apply to.
struct RopeContext {
  std::string_view model_type;
  std::int64_t head_dim = 0;
  std::int64_t max_positions = 0;
  std::optional<double> theta = {};
  double partial = 1;           // The share of a head that turns.
  bool allows_partial = false;  // Whether the model's attention can turn less than all of it.
  std::optional<std::int64_t> original_length = {};  // This one overrides the parameters' own.
  bool yarn_is_longrope = false;                     // As Phi-3's first configurations spell it.
};

// `rope_scaling` or `rope_parameters`, for a model with one embedding. `missing` serves if the
// model has neither.
ConfigFields shared_rope_parameters(ConfigFields& model, const io::Json* missing = nullptr);

// Those of one type of layer, for a model with an embedding for each. The old `rope_scaling` is
// that of its full layers. The result reads `merged`.
ConfigFields typed_rope_parameters(ConfigFields& model, const std::string& layer_type,
                                   io::Json& merged);

// Refuses any parameter that neither it nor the caller has read.
Rotary read_rotary(ConfigFields& parameters, const RopeContext& context);

}  // namespace flexattn::layer
