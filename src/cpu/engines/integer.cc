// The engine on the 16-bit multiplications that every AVX2 and AVX-512 core has.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/integer.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/integer_decode-inl.h"
#include "templates/gemm/word_dot-inl.h"

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

constexpr Engine kInteger = integer_engine_of<WordDot<false>>("integer");

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace flexattn::cpu {
const Engine* integer_engine(Isa isa) {
  return for_isa<const Engine*>(isa, nullptr, nullptr, HWY_CHOOSE_AVX2(kInteger),
                                HWY_CHOOSE_AVX3(kInteger));
}
}  // namespace flexattn::cpu
#endif
