// The engine on AVX-512's integer dot product.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/vnni.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/integer_decode-inl.h"
#include "templates/gemm/word_dot-inl.h"

#if HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

constexpr Engine kVnni = integer_engine_of<WordDot<true>>("vnni");

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace flexattn::cpu {
const Engine* vnni_engine(Isa /*isa*/) { return FLEXATTN_FOR_AVX512(kVnni); }
}  // namespace flexattn::cpu
#endif
