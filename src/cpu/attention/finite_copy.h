#pragma once

// A weight of zero does not keep NaN or infinity out of a sum, so a product whose operand holds one
// takes a copy without them.

#include <cstddef>
#include <cstdint>

#include "flexattn/dtype.h"

namespace flexattn::cpu {

// Copies a row of any stored type to contiguous memory, with zeros in place of NaN and
// infinity. A block with such a scale becomes zeros. Returns whether it had any.
bool copy_finite(const std::byte* from, DType dtype, std::int64_t size, std::int64_t stride,
                 std::byte* to);

}  // namespace flexattn::cpu
