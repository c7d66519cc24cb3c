#pragma once

// Stored element types that have no public name, and the scalar code that vector code falls back
// on.

#include <cmath>
#include <cstdint>

#include "flexattn/dtype.h"

namespace flexattn::cpu {

// Any non-zero byte is true, which C++'s bool does not allow.
struct Boolean {
  std::uint8_t byte;
};

// fp8 e4m3.
struct Fp8 {
  std::uint8_t bits;
};

// Two bf16 that are neighbours along the dimension that a product sums over, the first in the
// lower half.
struct Bf16Pair {
  std::uint32_t bits;
};

// Copies `count` strided elements, and zeroes the rest of `to[0, padded)`.
template <class T>
[[gnu::noinline]] void gather_padded(const T* from, std::int64_t stride, std::int64_t count, T* to,
                                     std::int64_t padded) {
  for (std::int64_t i = 0; i < padded; ++i) {
    to[i] = i < count ? from[i * stride] : T{};
  }
}

inline double scalar_sin(double x, double /*unused*/) { return std::sin(x); }
inline double scalar_cos(double x, double /*unused*/) { return std::cos(x); }
inline double scalar_pow(double x, double y) { return std::pow(x, y); }

}  // namespace flexattn::cpu
