// The f32 engine's decode, over i8 and fp8.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/f32_decode_codes.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_decode-inl.h"
#include "cpu/engines/vector_tables-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

Decoders f32_decoders_of_codes(DType stored) {
  if (stored == DType::i8) {
    return {&kStreamKeys<std::int8_t>, &kStreamValues<std::int8_t>};
  }
  return {&kStreamKeys<Fp8>, &kStreamValues<Fp8>};
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
