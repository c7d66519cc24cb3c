#pragma once

// Checks that multiplying and the layer share.

#include <cstdint>
#include <initializer_list>

#include "core/operands.h"

namespace flexattn::weights {

// f32, bf16 or f16, on the host.
void check_activations(Named named);
void check_vector(Named named, std::initializer_list<std::int64_t> sizes);
// `input` is the very view that `out` is, or apart from it.
void check_in_place(const Tensor& out, Named input);

}  // namespace flexattn::weights
