// The two AVX512_BF16 instructions. They are inline assembly because Highway 1.0.3 has neither
// them nor a target with them; callers run them only for Isa::avx512_bf16 and Isa::amx.

#if defined(FLEXATTN_NATIVE_BF16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_NATIVE_BF16_INL_H
#undef FLEXATTN_NATIVE_BF16_INL_H
#else
#define FLEXATTN_NATIVE_BF16_INL_H
#endif

#include "templates/simd/vectors-inl.h"

#undef FLEXATTN_HAS_NATIVE_BF16
#define FLEXATTN_HAS_NATIVE_BF16 (HWY_TARGET == HWY_AVX3)

#if FLEXATTN_HAS_NATIVE_BF16
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// sum + a.second * b.second + a.first * b.first, where each lane of a and b is a Bf16Pair.
// Subnormal inputs and results count as zero.
HWY_INLINE Floats dot_pairs(Floats a, Floats b, Floats sum) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}

// 32 bf16, rounded to nearest even: those of `low`, then those of `high`.
HWY_INLINE Floats concat_as_bf16(Floats low, Floats high) {
  Floats result;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(result.raw) : "v"(low.raw), "v"(high.raw));
  return result;
}

// The indices of 16-bit elements that pair each of 16 from `first` on with the one `apart` later.
HWY_INLINE __m512i pairing(int first, int apart) {
  const Ints own = hn::Mul(hn::Iota(kI32, first), splat_int(0x10001));
  return hn::Add(own, splat_int(apart << 16)).raw;
}

// One Bf16Pair per lane.
HWY_INLINE Floats make_pairs(Floats first, Floats second) {
  const Ints both = as_ints(concat_as_bf16(first, second));
  return as_floats(Ints{_mm512_permutexvar_epi16(pairing(0, kLanes), both.raw)});
}

// The same from half 0 or 1 of two vectors of bf16.
HWY_INLINE Floats zip_halves(int half, Floats first, Floats second) {
  return as_floats(Ints{_mm512_permutex2var_epi16(
      as_ints(first).raw, pairing(half * kLanes, 2 * kLanes), as_ints(second).raw)});
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
