#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "flexattn/tensor.h"
#include "support/problem.h"
#include "support/random.h"

namespace flexattn::test {

inline constexpr std::array kStorages = {DType::f32, DType::bf16, DType::f16, DType::i8,
                                         DType::fp8_e4m3};

inline Tensor random_floats(const Dims& sizes, Random& random) {
  return random_tensor(DType::f32, sizes, random.next());
}

// Of a tensor that starts at one of the system's pages.
inline std::int64_t resident_bytes(const Tensor& tensor) {
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> flags(tensor.numel() * size_of(tensor.dtype()) / page);
  EXPECT_EQ(mincore(tensor.mutable_data(), flags.size() * page, flags.data()), 0);
  return page * std::ranges::count_if(flags, [](unsigned char flag) { return (flag & 1) != 0; });
}

}  // namespace flexattn::test
