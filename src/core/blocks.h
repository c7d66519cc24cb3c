#pragma once

// The block types, byte for byte as ggml has them.

#include <array>
#include <cstdint>

#include "flexattn/tensor.h"

namespace flexattn {

inline constexpr std::int64_t kBlockValues = 32;

// Value i is scale * codes[i].
struct Q8Block {
  Float16 scale;
  std::array<std::int8_t, kBlockValues> codes;
};

// Value i is scale * (the lower half of codes[i] - 8), and value i + 16 comes from the upper half.
struct Q4Block {
  Float16 scale;
  std::array<std::uint8_t, kBlockValues / 2> codes;
};

static_assert(sizeof(Q8Block) == 34 && sizeof(Q4Block) == 18);

constexpr bool has_blocks(DType dtype) { return dtype == DType::q8_0 || dtype == DType::q4_0; }
// Whether keys and values of this type come with an f32 scale for each row.
constexpr bool has_row_scales(DType dtype) {
  return dtype == DType::i8 || dtype == DType::fp8_e4m3;
}

// The bytes of `count` elements, which may be negative, and for a block type are whole blocks.
inline std::int64_t bytes_of(DType dtype, std::int64_t count) {
  if (!has_blocks(dtype)) {
    return count * static_cast<std::int64_t>(size_of(dtype));
  }
  return count / kBlockValues *
         static_cast<std::int64_t>(dtype == DType::q8_0 ? sizeof(Q8Block) : sizeof(Q4Block));
}

// Throws unless a view of a block type has whole blocks along its last dimension.
void check_blocks(const Tensor& tensor);

// The bytes of a view of a block type, as u8 with a shorter last dimension, and the reverse.
Tensor as_bytes(const Tensor& blocks);
Tensor as_blocks(const Tensor& bytes, DType dtype);

}  // namespace flexattn
