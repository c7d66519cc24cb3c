#pragma once

// Vector loops over one strided run of elements. They touch only `count` elements, allocate
// nothing, and give the same results for every instruction set.

#include <cstddef>
#include <cstdint>

#include "flexattn/dtype.h"
#include "flexattn/execution.h"

namespace flexattn::weights {

struct Line {
  void* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t stride = 1;  // In elements.
};

// Copies floats of any dtype, or i8, to a contiguous run of f32, bf16 or f16, rounding to nearest
// even. It also copies i8 to i8.
void convert(Isa isa, const Line& from, std::int64_t count, DType dtype, void* to);

// The largest magnitude as a float32, or NaN if some element is not finite as one.
float largest_magnitude(Isa isa, const Line& line, std::int64_t count);

// to[i] = from[i] / scale, to the nearest integer within +-127. The scale is positive.
void quantize(Isa isa, const Line& from, std::int64_t count, float scale, std::int8_t* to);

}  // namespace flexattn::weights
