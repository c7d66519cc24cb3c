// The f32 engine's decode, over f32, bf16 and f16, and over blocks, which it stages as f32.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/f32_decode_floats.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_decode-inl.h"
#include "cpu/engines/vector_tables-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

Decoders f32_decoders_of_floats(DType stored) {
  Decoders decoders{};
  with_stored(stored, [&]<class T>(T*) FLEXATTN_INLINE {
    if constexpr (!Quantized<T>) {
      decoders = {&kStreamKeys<T>, &kStreamValues<T>};
    }
  });
  return decoders;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
