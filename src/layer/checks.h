#pragma once

// Checks that the layer and its steps share.

#include <cstdint>

#include "flexattn/layer.h"
#include "plan/checks.h"
#include "weights/checks.h"

namespace flexattn::layer {

using weights::check_activations;
using weights::check_in_place;
using weights::check_vector;

void check_norm(const RmsNorm& norm);
void check_rotary(const Rotary& rotary, std::int64_t dim);
plan::Integers checked_positions(Named named, std::int64_t tokens);

}  // namespace flexattn::layer
