#pragma once

// Converting one token's row of one head between dtypes.

#include <cstdint>

#include "flexattn/dtype.h"

namespace flexattn::cache {

constexpr bool is_quantized(DType dtype) { return dtype == DType::i8 || dtype == DType::fp8_e4m3; }

// Strides are in elements. The two rows do not overlap.
struct RowCopy {
  const void* from = nullptr;
  std::int64_t from_stride = 1;
  void* to = nullptr;
  std::int64_t to_stride = 1;
  std::int64_t count = 0;
  float scale = 1;  // Of a quantized `from`.
};

// Returns the scale of a quantized `to`.
using RowCopier = float (*)(const RowCopy& row);

// One dtype is f32, bf16 or f16. The other may also be i8 or fp8_e4m3.
RowCopier row_copier(DType from, DType to);

}  // namespace flexattn::cache
