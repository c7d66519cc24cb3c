#pragma once

// Stands in for the template of this name, and for CUDA's built-ins, so that the host's compiler
// takes generated mods. Approximate instructions are exact here.

#include <math.h>
#include <string.h>

#define __device__
#define __forceinline__ inline
#define __noinline__

template <class T>
T __ldg(const T* address) {
  return *address;
}
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline double __dadd_rn(double x, double y) { return x + y; }
inline double __dmul_rn(double x, double y) { return x * y; }
#define __log2f log2f
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return __uint128_t{x} * y >> 64;
}
// As on a GPU, where NaN gives 0 only in 32 bits.
inline int __float2int_rz(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7FFFFFFF : static_cast<int>(fmaxf(x, -0x1p31f));
}
inline long long __float2ll_rz(float x) {
  return x >= 0x1p63f ? 0x7FFFFFFFFFFFFFFF : static_cast<long long>(fmaxf(x, -0x1p63f));
}

namespace mod_ops {

inline float exp2_flushed(float x) { return exp2f(x); }
inline float reciprocal_flushed(float x) { return 1 / x; }
inline float fast_sqrt(float x) { return sqrtf(x); }
inline float fast_div(float x, float y) { return x / y; }
inline float float_min(float x, float y) { return x != x || y != y ? NAN : fminf(x, y); }
inline float float_max(float x, float y) { return x != x || y != y ? NAN : fmaxf(x, y); }
inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

}  // namespace mod_ops
