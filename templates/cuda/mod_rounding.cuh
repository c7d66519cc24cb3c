#pragma once

// Three float64 functions that CUDA rounds too loosely for a mod that takes their floor: its
// log2(8) is below 3, and its roots of squares can be below whole numbers. These are exact where
// the result is a float64 of ordinary size.

#include "mod_intrinsics.cuh"

namespace mod_ops {

// A sum, with what its roundings have lost.
struct WideSum {
  double high = 0;
  double low = 0;

  __device__ __forceinline__ void add(double x) {
    const double sum = __dadd_rn(high, x);
    const double taken = sum - high;
    low += (high - (sum - taken)) + __dadd_rn(x, -taken);
    high = sum;
  }
  __device__ __forceinline__ void add_product(double x, double y) {
    const double product = __dmul_rn(x, y);
    add(product);
    low += fma(x, y, -product);
  }
};

// fraction * 2^exponent, with a fraction between the roots of 1/2 and of 2.
struct NearOne {
  double fraction;
  int exponent = 0;

  __device__ __forceinline__ explicit NearOne(double x) {
    fraction = frexp(x, &exponent);
    if (fraction < 0.7071) {
      fraction *= 2;
      --exponent;
    }
  }
};

// Within about 2^-60. The logarithm of the fraction f is 2 atanh(s), where s = (f - 1) / (f + 1).
__device__ __forceinline__ WideSum wide_log(double x) {
  constexpr double kLn2 = 0x1.62e42fefa39efp-1;
  constexpr double kRestOfLn2 = 0x1.abc9e3b39803fp-56;
  const NearOne parts(x);
  const double above = parts.fraction - 1;
  const double s = above / (parts.fraction + 1);
  const double rest_of_s = fma(-s, above, above - 2 * s) / (parts.fraction + 1);
  double series = 0;
#pragma unroll
  for (int power = 25; power >= 3; power -= 2) {
    series = fma(series, s * s, 1.0 / power);
  }
  WideSum sum;
  sum.add_product(parts.exponent, kLn2);
  sum.add(2 * s);
  sum.add_product(2 * s, s * s * series);
  sum.low += parts.exponent * kRestOfLn2 + 2 * rest_of_s * (1 + s * s);
  return sum;
}

__device__ __forceinline__ bool is_between(double least, double x, double most) {
  return fabs(x) >= least && fabs(x) <= most;
}

__device__ __noinline__ inline double double_log2(double x) {
  const NearOne parts(x);
  return parts.exponent + log2(parts.fraction);
}

// This and the next correct CUDA's result by a step of Newton's method.
__device__ __noinline__ inline double double_pow(double x, double y) {
  const double rough = pow(x, y);
  if (y == 0 || !is_between(0x1p-1022, rough, 0x1.fffffffffffffp1023)) {
    return rough;
  }
  // A large exponent would magnify the logarithm's error, unless the base is a power of two.
  if (!(fabs(y) <= 64 || (NearOne(fabs(x)).fraction == 1 && fabs(y) <= 1022))) {
    return rough;
  }
  const WideSum of_base = wide_log(fabs(x));
  const WideSum of_rough = wide_log(fabs(rough));
  WideSum error = {-of_rough.high, fma(y, of_base.low, -of_rough.low)};
  error.add_product(y, of_base.high);
  return fma(rough, error.high + error.low, rough);
}

__device__ __noinline__ inline double double_hypot(double x, double y) {
  const double rough = hypot(x, y);
  if (!is_between(0x1p-450, rough, 0x1p450)) {
    return rough;
  }
  WideSum error;
  error.add_product(-rough, rough);
  error.add_product(x, x);
  error.add_product(y, y);
  return rough + (error.high + error.low) / (2 * rough);
}

}  // namespace mod_ops
