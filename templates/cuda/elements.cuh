#pragma once

// Element types, their conversions, and small helpers.

#include "launch.cuh"

namespace flexattn::cuda::kernel {

struct Bf16 {
  unsigned short bits;
};
struct F16 {
  unsigned short bits;
};
struct I8 {
  unsigned char bits;
};
struct Fp8 {
  unsigned char bits;
};

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

inline constexpr u32 kAllLanes = 0xffffffff;

__forceinline__ float infinity() { return __int_as_float(0x7f800000); }

// Within 2 ulp. Results below 2^-126 are 0.
__forceinline__ float power_of_2(float x) {
  float y;
  asm volatile("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__forceinline__ float widen(float x) { return x; }
__forceinline__ float widen(Bf16 x) { return __uint_as_float(u32{x.bits} << 16); }
__forceinline__ float widen(F16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
// Through the mantissa of 2^23, since the conversion instruction has an eighth of the rate.
__forceinline__ float widen(I8 x) { return __uint_as_float(x.bits ^ 0x4b000080U) - 8388736.0F; }
__forceinline__ float widen(Fp8 x) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(x.bits)));
  return widen(F16{static_cast<unsigned short>(pair)});
#else
  const u32 magnitude = x.bits & 0x7fU;
  const u32 bits = magnitude == 0x7f ? 0x7fc00000 : magnitude << 20;
  return __uint_as_float(bits | (x.bits & 0x80U) << 24) * 0x1p120F;
#endif
}

// Two 16-bit elements, rounded to nearest even.
template <class T>
__forceinline__ u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, F16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__forceinline__ T load(const char* address) {
  return *reinterpret_cast<const T*>(address);
}

__forceinline__ float load_float(const char* address, Format format) {
  switch (format) {
    case Format::bf16:
      return widen(load<Bf16>(address));
    case Format::f16:
      return widen(load<F16>(address));
    case Format::f64:
      return static_cast<float>(load<double>(address));
    case Format::fp8_e4m3:
      return widen(load<Fp8>(address));
    default:
      return load<float>(address);
  }
}

__forceinline__ char* row_of(const View& view, i64 request, i64 head, i64 token) {
  return view.data + request * view.request_step + head * view.head_step + token * view.token_step;
}

__forceinline__ u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

}  // namespace flexattn::cuda::kernel
