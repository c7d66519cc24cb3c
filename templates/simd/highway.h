#pragma once

// Highway's settings, and the differences between its versions. Include this before any of its
// headers.

// Each Isa runs on one of these. SVE is left out because its vectors cannot be array elements.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#endif
// Keeps the portable target where the compiler's baseline is better, so that it can be tested.
#if !defined(HWY_COMPILE_ONLY_STATIC) && !defined(HWY_COMPILE_ALL_ATTAINABLE)
#define HWY_COMPILE_ALL_ATTAINABLE
#endif
// Under GCC before 12.3, Highway would fall back to one-lane vectors, which lack shuffles.
#ifndef HWY_BROKEN_EMU128
#define HWY_BROKEN_EMU128 0
#endif

// Goes before the body of a lambda in per-target code, which does not inherit the target.
#define FLEXATTN_INLINE HWY_ATTR __attribute__((always_inline))

// The address of the per-target `name` for an Isa; null if this build lacks that target.
#define FLEXATTN_FOR_ISA(isa, name)                                                 \
  ::flexattn::cpu::for_isa<decltype(&HWY_STATIC_DISPATCH(name))>(                   \
      isa, HWY_CHOOSE_FALLBACK(name), HWY_CHOOSE_NEON(name), HWY_CHOOSE_AVX2(name), \
      HWY_CHOOSE_AVX3(name))

// The same for a name that only one target has.
#define FLEXATTN_FOR_AVX512(name) HWY_CHOOSE_AVX3(name)
#define FLEXATTN_FOR_NEON(name) HWY_CHOOSE_NEON(name)

#include "flexattn/execution.h"

namespace flexattn::cpu {

template <class Pointer>
Pointer for_isa(Isa isa, Pointer portable, Pointer neon, Pointer avx2, Pointer avx512) {
  switch (isa) {
    case Isa::neon:
    case Isa::neon_dot:
    case Isa::neon_bf16:
      return neon;
    case Isa::avx2:
      return avx2;
    case Isa::avx512:
    case Isa::avx512_vnni:
    case Isa::avx512_bf16:
    case Isa::amx:
      return avx512;
    default:
      return portable;
  }
}

}  // namespace flexattn::cpu

// Clang warns of a header that holds no function for the target, as those for bf16 do on AVX2.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpragma-clang-attribute"
#endif
