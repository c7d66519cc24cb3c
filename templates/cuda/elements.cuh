#pragma once

// Element types, their conversions, and small helpers.

#include "launch.cuh"
#include "mod_ops.cuh"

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

using mod_ops::exp2_flushed;

inline constexpr u32 kAllLanes = 0xffffffff;

__forceinline__ float infinity() { return __int_as_float(0x7f800000); }
__forceinline__ float not_a_number() { return __int_as_float(0x7fffffff); }

__forceinline__ float widen(float x) { return x; }
__forceinline__ float widen(Bf16 x) { return __uint_as_float(u32{x.bits} << 16); }
__forceinline__ float widen(F16 x) { return mod_ops::half_to_float(x.bits); }

// Byte `index` of a word of I8 or Fp8.
template <class T>
__forceinline__ float widen_byte(u32 word, int index) {
  if constexpr (kSame<T, I8>) {
    // Through the mantissa of 2^23, since the conversion instruction has an eighth of the rate.
    return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + index)) - 8388736.0F;
  }
  // NVRTC 12.0 has the instruction only from 9.0 on.
#if __CUDA_ARCH__ >= (__CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0 ? 900 : 890)
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
      : "=r"(pair)
      : "h"(static_cast<unsigned short>(word >> index / 2 * 16)));
  return widen(F16{static_cast<unsigned short>(pair >> index % 2 * 16)});
#else
  return mod_ops::fp8_to_float(word >> 8 * index & 0xff);
#endif
}
__forceinline__ float widen(I8 x) { return widen_byte<I8>(x.bits, 0); }
__forceinline__ float widen(Fp8 x) { return widen_byte<Fp8>(x.bits, 0); }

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

// A copy of registers in local memory, where a rare path can loop over them without unrolling. As a
// bare array it would share its place with other arrays of its size, and drag them into memory.
template <int kCount>
struct Indexed {
  float values[kCount];

  __forceinline__ explicit Indexed(const float (&registers)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = registers[i];
    }
  }
  __forceinline__ float operator[](int i) const { return values[i]; }
};

// Lets the compiler move the branch out of the way.
__forceinline__ bool rarely(bool condition) { return __builtin_expect(condition, false); }

// Whether it holds in any thread of the block. The vote tells the compiler that a warp's lanes
// agree.
__forceinline__ bool in_any_thread(bool condition) {
  return __any_sync(kAllLanes, __syncthreads_or(condition));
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
