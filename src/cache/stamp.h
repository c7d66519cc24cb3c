#pragma once

// A step's page table and slots carry the step's number, so that a view kept past its step is
// refused even when the next step's numbers are the same. It rides in the view's owner, whose
// pointer is never followed, and so survives copying and slicing.

#include <cstdint>
#include <memory>

#include "flexattn/tensor.h"

namespace flexattn::cache {

// A stamp has this top byte, which no address has, and then the step. The lowest byte is zero.
inline constexpr std::uint64_t kStampTag = 0x5A;

constexpr std::uint64_t stamp_for(std::uint64_t step) {
  return step != 0 ? kStampTag << 56 | step << 8 : 0;
}

// 0 if the word is no stamp.
constexpr std::uint64_t step_in(std::uint64_t word) {
  return word >> 56 == kStampTag ? word << 8 >> 16 : 0;
}

inline std::uint64_t step_of(const Tensor& tensor) {
  return step_in(reinterpret_cast<std::uintptr_t>(tensor.owner().get()));
}

// A read-only view, unless `step` is 0.
inline Tensor stamped(const Tensor& tensor, std::uint64_t step) {
  if (step == 0) {
    return tensor;
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* stamp = reinterpret_cast<const void*>(stamp_for(step));
  return {
      tensor.data(),
      tensor.dtype(),
      tensor.sizes(),
      {.strides = tensor.strides(), .device = tensor.device(), .owner = {tensor.owner(), stamp}}};
}

}  // namespace flexattn::cache
