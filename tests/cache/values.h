#pragma once

#include <array>
#include <cstring>

#include "flexattn/tensor.h"
#include "support/random.h"

namespace flexattn::test {

inline constexpr std::array kStorages = {DType::f32, DType::bf16, DType::f16, DType::i8,
                                         DType::fp8_e4m3};

inline Tensor random_floats(const Dims& sizes, Random& random) {
  Tensor tensor = Tensor::empty(DType::f32, sizes);
  auto* data = tensor.data_as<float>();
  for (std::int64_t i = 0, count = tensor.numel(); i < count; ++i) {
    data[i] = static_cast<float>(random.bell());
  }
  return tensor;
}

inline bool same_bits(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         std::memcmp(a.to(a.dtype()).data(), b.to(b.dtype()).data(),
                     a.numel() * size_of(a.dtype())) == 0;
}

}  // namespace flexattn::test
