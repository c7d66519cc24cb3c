#pragma once

// Checks that multiplying, the layer and its steps share.

#include <cstdint>
#include <initializer_list>

#include "core/operands.h"
#include "flexattn/layer.h"
#include "plan/checks.h"

namespace flexattn::weights {

// f32, bf16 or f16, on the host.
void check_activations(Named named);
void check_vector(Named named, std::initializer_list<std::int64_t> sizes);
// `input` is the very view that `out` is, or apart from it.
void check_in_place(const Tensor& out, Named input);
void check_norm(const RmsNorm& norm);
void check_rotary(const Rotary& rotary, std::int64_t dim);
plan::Integers checked_positions(Named named, std::int64_t tokens);

}  // namespace flexattn::weights
