#include "cpu/attention/finite_copy.h"

#include <cstring>

#include "core/scalar.h"

namespace flexattn::cpu {
namespace {

// An element is finite unless it has all the bits of `special`. With a stride of 1, the loop
// vectorizes.
template <class Bits>
bool copy_without(Bits special, const std::byte* from, std::int64_t size, std::int64_t stride,
                  std::byte* to) {
  Bits found = 0;
  const auto copy = [&](std::int64_t i, std::int64_t at) {
    const auto bits = load_as<Bits>(from, at);
    const Bits kept = (bits & special) == special ? Bits{0} : bits;
    found |= bits ^ kept;
    std::memcpy(to + i * sizeof(Bits), &kept, sizeof(Bits));
  };
  for (std::int64_t i = 0; stride == 1 && i < size; ++i) {
    copy(i, i);
  }
  for (std::int64_t i = 0; stride != 1 && i < size; ++i) {
    copy(i, i * stride);
  }
  return found != 0;
}

bool copy_blocks(const std::byte* from, std::int64_t block_bytes, std::int64_t blocks,
                 std::byte* to) {
  std::memcpy(to, from, blocks * block_bytes);
  bool found = false;
  for (std::int64_t at = 0; at < blocks * block_bytes; at += block_bytes) {
    found = copy_without<std::uint16_t>(0x7C00, from + at, 1, 1, to + at) || found;
  }
  return found;
}

}  // namespace

bool copy_finite(const std::byte* from, DType dtype, std::int64_t size, std::int64_t stride,
                 std::byte* to) {
  switch (dtype) {
    case DType::f32:
      return copy_without<std::uint32_t>(0x7F800000, from, size, stride, to);
    case DType::bf16:
      return copy_without<std::uint16_t>(0x7F80, from, size, stride, to);
    case DType::f16:
      return copy_without<std::uint16_t>(0x7C00, from, size, stride, to);
    case DType::fp8_e4m3:
      return copy_without<std::uint8_t>(0x7F, from, size, stride, to);
    case DType::q8_0:
    case DType::q4_0:
      return copy_blocks(from, bytes_of(dtype, kBlockValues), size / kBlockValues, to);
    default:
      for (std::int64_t i = 0; i < size; ++i) {
        to[i] = from[i * stride];
      }
      return false;
  }
}

}  // namespace flexattn::cpu
