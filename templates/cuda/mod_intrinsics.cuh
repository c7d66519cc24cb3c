#pragma once

// The single instructions that mod_ops.cuh needs and CUDA C++ has no name for. They are apart so
// that tests can run the rest on the host.

namespace mod_ops {

// Within 2 units in the last place. These two flush subnormals to zero.
__device__ __forceinline__ float exp2_flushed(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float reciprocal_flushed(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2 units in the last place, over the whole range.
__device__ __forceinline__ float fast_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float fast_div(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// NaN if either is. Of two zeros they may pick another than exact_min and exact_max.
__device__ __forceinline__ float float_min(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
__device__ __forceinline__ float float_max(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ __forceinline__ float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

}  // namespace mod_ops
