#pragma once

// Vector loops that convert a run of elements between dtypes. They touch only `count` elements,
// allocate nothing, and give the same results on every instruction set, NaN's payload aside.

#include <cstdint>

#include "flexattn/dtype.h"
#include "flexattn/execution.h"

namespace flexattn {

// A strided run of elements. One of a block type is contiguous, and holds whole blocks.
struct Line {
  void* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t stride = 1;  // In elements.
};

struct Converters {
  // Between any two dtypes, as Tensor::to does. The lines do not overlap.
  void (*convert)(const Line& from, const Line& to, std::int64_t count);
  // As a float32, or NaN if some element is not finite as one.
  float (*largest_magnitude)(const Line& line, std::int64_t count);
  // to = from / scale, as the nearest i8 within +-127 or fp8 within +-448. The scale is positive.
  // In fp8 an infinity becomes NaN.
  void (*quantize)(const Line& from, const Line& to, std::int64_t count, float scale);

  // A row of a cache, less `offset` if that is not null. Returns the scale of an i8 or fp8 row.
  float (*store_row)(const Line& from, const Line& to, std::int64_t count, const float* offset);
  // The reverse: from * scale + offset.
  void (*load_row)(const Line& from, const Line& to, std::int64_t count, float scale,
                   const float* offset);
};

const Converters& converters(Isa isa);
// Those of the best vectors that the CPU has.
const Converters& converters();

}  // namespace flexattn
