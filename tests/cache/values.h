#pragma once

#include <array>

#include "flexattn/tensor.h"
#include "support/problem.h"
#include "support/random.h"

namespace flexattn::test {

inline constexpr std::array kStorages = {DType::f32, DType::bf16, DType::f16, DType::i8,
                                         DType::fp8_e4m3};

inline Tensor random_floats(const Dims& sizes, Random& random) {
  return random_tensor(DType::f32, sizes, random.next());
}

}  // namespace flexattn::test
