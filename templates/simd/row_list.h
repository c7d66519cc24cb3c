#pragma once

#include <cstddef>
#include <cstdint>

#include "core/math.h"
#include "flexattn/dtype.h"

namespace flexattn::cpu {

// Rows of a caller's tensor. They lie anywhere, and have one length, stride and dtype.
struct RowList {
  const std::byte* const* starts = nullptr;
  std::int64_t count = 0;
  std::int64_t size = 0;
  std::int64_t stride = 1;
  DType dtype = DType::f32;
  const float* scales = nullptr;  // One for each row, if the dtype needs them.

  RowList part(Span rows) const {
    return {starts + rows.begin,
            rows.size(),
            size,
            stride,
            dtype,
            scales != nullptr ? scales + rows.begin : nullptr};
  }

  // How many of a row's first elements can be read in place, in pieces of `piece`.
  std::int64_t in_place(std::int64_t piece) const {
    return stride == 1 ? round_down(size, piece) : 0;
  }
};

}  // namespace flexattn::cpu
