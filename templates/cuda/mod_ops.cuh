#pragma once

// The operations that generated mods are written in. src/expr/operations.cc names and defines them,
// and src/cuda/codegen.h says how they are put together.

#include "mod_rounding.cuh"

namespace mod_ops {

using i64 = long long;
using u64 = unsigned long long;

template <class T>
struct Result {
  T value;
  int fault;
};

// As expr::TableTerm. `entry` counts the elements of all gradients, and is a row's first.
struct Term {
  float factor;
  i64 entry;
  const char* partner;
  i64 partner_step;
  i64 length;
};

template <int kTerms>
struct Derived {
  float value;
  int fault;
  float slope;
  Term terms[kTerms > 0 ? kTerms : 1];
};

// Integers. T is int or i64. With int, results are right wherever the 64-bit ones fit, and defined
// everywhere else.

__device__ __forceinline__ unsigned bits(int x) { return x; }
__device__ __forceinline__ u64 bits(i64 x) { return x; }

template <class T>
inline constexpr int kSignBit = 8 * sizeof(T) - 1;

template <class T>
__device__ __forceinline__ T add(T x, T y) {
  return bits(x) + bits(y);
}
template <class T>
__device__ __forceinline__ T sub(T x, T y) {
  return bits(x) - bits(y);
}
template <class T>
__device__ __forceinline__ T mul(T x, T y) {
  return bits(x) * bits(y);
}
template <class T>
__device__ __forceinline__ T neg(T x) {
  return sub<T>(0, x);
}
template <class T>
__device__ __forceinline__ T magnitude(T x) {
  return x < 0 ? neg(x) : x;
}
template <class T>
__device__ __forceinline__ T least(T x, T y) {
  return y < x ? y : x;
}
template <class T>
__device__ __forceinline__ T greatest(T x, T y) {
  return x < y ? y : x;
}
template <class T>
__device__ __forceinline__ T shift_left(T x, T count) {
  return bits(count) <= kSignBit<T> ? bits(x) << count : 0;
}
template <class T>
__device__ __forceinline__ T shift_right(T x, T count) {
  return x >> (bits(count) <= kSignBit<T> ? count : kSignBit<T>);
}

template <class T>
__device__ __forceinline__ T floor_div(T x, T y) {
  if (y == 0 || y == -1) {
    return mul(x, y);
  }
  const T quotient = x / y;
  return quotient - (quotient * y != x && (x ^ y) < 0);
}
template <class T>
__device__ __forceinline__ T floor_mod(T x, T y) {
  return y == 0 ? 0 : sub(x, mul(floor_div(x, y), y));
}

template <class T>
__device__ __forceinline__ T power(T base, T exponent) {
  if (exponent < 0) {
    return 0;
  }
  T result = 1;
  for (auto rest = bits(exponent); rest != 0; rest >>= 1) {
    result = (rest & 1) != 0 ? mul(result, base) : result;
    base = mul(base, base);
  }
  return result;
}

// floor(x / d) for a constant d > 0, given shift = ceil(log2(d)) and multiplier =
// ceil(2^(kSignBit + shift) / d). A negative x is complemented, which turns truncation into floor.
__device__ __forceinline__ int divide_by(int x, unsigned multiplier, int shift) {
  const int sign = x >> 31;
  return static_cast<int>((u64{bits(x ^ sign)} * multiplier) >> (31 + shift)) ^ sign;
}
__device__ __forceinline__ i64 divide_by(i64 x, u64 multiplier, int shift) {
  const i64 sign = x >> 63;
  return static_cast<i64>(__umul64hi(bits(x ^ sign) << 1, multiplier) >> shift) ^ sign;
}

// Truncates and saturates; NaN gives 0.
template <class T>
__device__ __forceinline__ T to_integer(float x) {
  if constexpr (sizeof(T) == 4) {
    return __float2int_rz(x);
  } else {
    return x != x ? 0 : __float2ll_rz(x);
  }
}

template <class T>
__device__ __forceinline__ T to_integer(double x) {
  constexpr double kLimit = u64{1} << kSignBit<T>;
  constexpr T kGreatest = (u64{1} << kSignBit<T>)-1;
  return x != x ? 0 : (x >= kLimit ? kGreatest : static_cast<T>(fmax(x, -kLimit)));
}

// Floats. Where a float32 is wanted, a function that gives a float64 is rounded.

template <class T>
__device__ __forceinline__ T exact_min(T x, T y) {
  return y != y || y < x ? y : x;
}
template <class T>
__device__ __forceinline__ T exact_max(T x, T y) {
  return y != y || x < y ? y : x;
}

__device__ __forceinline__ double double_sub(double x, double y) { return __dadd_rn(x, -y); }

// A finite value stays finite.
__device__ __forceinline__ float within_float32(double x) {
  constexpr double kLargest = 0x1.fffffep127;
  return fabs(x) > kLargest && x - x == 0 ? copysign(kLargest, x) : x;
}

__device__ __forceinline__ bool signs_differ(double remainder, double divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0);
}

__device__ __noinline__ inline double float_mod(double x, double y) {
  const double remainder = fmod(x, y);
  if (remainder == 0) {
    return copysign(0.0, y);
  }
  return signs_differ(remainder, y) ? remainder + y : remainder;
}

__device__ __noinline__ inline double float_floor_div(double x, double y) {
  if (y == 0) {
    return x / y;
  }
  const double remainder = fmod(x, y);
  const double quotient = round((x - remainder) / y) - (signs_differ(remainder, y) ? 1 : 0);
  return quotient == 0 ? copysign(0.0, x / y) : quotient;
}

// Inlined for each score of a tile, these would take long to compile and spill its registers.
#define FLEXATTN_DOUBLE(name, expression) \
  __device__ __noinline__ inline double double_##name(double x) { return expression; }
FLEXATTN_DOUBLE(exp, exp(x))
FLEXATTN_DOUBLE(exp2, exp2(x))
FLEXATTN_DOUBLE(log, log(x))
FLEXATTN_DOUBLE(tanh, tanh(x))
FLEXATTN_DOUBLE(sigmoid, 1 / (1 + exp(-x)))

// The same holds for these in float32, which are good to a few units in the last place.
#define FLEXATTN_UNARY(name)     \
  FLEXATTN_DOUBLE(name, name(x)) \
  __device__ __noinline__ inline float float_##name(float x) { return name##f(x); }
#define FLEXATTN_BINARY(name) \
  __device__ __noinline__ inline float float_##name(float x, float y) { return name##f(x, y); }
FLEXATTN_UNARY(sin)
FLEXATTN_UNARY(cos)
FLEXATTN_UNARY(tan)
FLEXATTN_UNARY(asin)
FLEXATTN_UNARY(acos)
FLEXATTN_UNARY(atan)
FLEXATTN_UNARY(sinh)
FLEXATTN_UNARY(cosh)
FLEXATTN_UNARY(asinh)
FLEXATTN_UNARY(acosh)
FLEXATTN_UNARY(atanh)
FLEXATTN_UNARY(erf)
FLEXATTN_UNARY(erfc)
FLEXATTN_UNARY(log1p)
FLEXATTN_UNARY(expm1)
FLEXATTN_BINARY(pow)
FLEXATTN_BINARY(atan2)
FLEXATTN_BINARY(hypot)
#undef FLEXATTN_BINARY
#undef FLEXATTN_UNARY
#undef FLEXATTN_DOUBLE
__device__ __noinline__ inline double double_atan2(double x, double y) { return atan2(x, y); }

__device__ __forceinline__ float sigmoid(float x) { return fast_div(1, 1 + expf(-x)); }

// Each is within 2^-21, or within a few roundings of its operand or result if that is more.
// tanh.approx would be one instruction, but its 2^-11 times a softcap is far past the error bound.
inline constexpr float kLog2E = 1.44269504088896340736f;
__device__ __forceinline__ float fast_exp(float x) { return exp2_flushed(x * kLog2E); }
__device__ __forceinline__ float fast_log(float x) { return __log2f(x) * 0.693147180559945309417f; }
__device__ __forceinline__ float fast_sigmoid(float x) {
  return reciprocal_flushed(1 + exp2_flushed(x * -kLog2E));
}
__device__ __forceinline__ float fast_tanh(float x) {
  return fmaf(-2, reciprocal_flushed(1 + exp2_flushed(x * (2 * kLog2E))), 1);
}

// Tables.

// The index counted from the start, or `size` or more if it is out of range.
template <class T>
__device__ __forceinline__ auto from_start(T index, T size) {
  return least(bits(index), bits(index) + bits(size));
}
template <class T>
__device__ __forceinline__ bool out_of_range(T index, T size) {
  return from_start(index, size) >= bits(size);
}
// Every index out of range gives the last element: such a value is unused, or else a fault.
template <class T>
__device__ __forceinline__ T clamp_index(T index, T size) {
  return least(from_start(index, size), bits(size) - 1);
}

struct Boolean {};
struct BFloat16 {};
struct Float16 {};
struct Float8 {};

template <class Element>
__device__ __forceinline__ auto load(const char* address) {
  return __ldg(reinterpret_cast<const Element*>(address));
}
template <>
__device__ __forceinline__ auto load<Boolean>(const char* address) {
  return load<unsigned char>(address) != 0;
}
template <>
__device__ __forceinline__ auto load<BFloat16>(const char* address) {
  return __uint_as_float(unsigned{load<unsigned short>(address)} << 16);
}
template <>
__device__ __forceinline__ auto load<Float16>(const char* address) {
  return half_to_float(load<unsigned short>(address));
}
// e4m3 is a half with one exponent bit fewer, and a single NaN in place of its largest number.
__device__ __forceinline__ float fp8_to_float(unsigned byte) {
  const unsigned magnitude = byte & 0x7F;
  return half_to_float(magnitude == 0x7F ? 0x7FFF : (byte & 0x80) << 8 | magnitude << 7) * 256;
}
template <>
__device__ __forceinline__ auto load<Float8>(const char* address) {
  return fp8_to_float(load<unsigned char>(address));
}

// Strides are in bytes.
template <class X, class Y>
__device__ __noinline__ float dot(const char* x, i64 x_stride, const char* y, i64 y_stride,
                                  i64 length) {
  float sum = 0;
  for (i64 i = 0; i < length; ++i) {
    sum = fmaf(load<X>(x + i * x_stride), load<Y>(y + i * y_stride), sum);
  }
  return sum;
}
template <class X, class Y>
__device__ __noinline__ double exact_dot(const char* x, i64 x_stride, const char* y, i64 y_stride,
                                         i64 length) {
  double sum = 0;
  for (i64 i = 0; i < length; ++i) {
    sum = __dadd_rn(sum, __dmul_rn(load<X>(x + i * x_stride), load<Y>(y + i * y_stride)));
  }
  return sum;
}

}  // namespace mod_ops
