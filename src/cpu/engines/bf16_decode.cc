// The bf16 engine's decode.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/bf16_decode.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_decode-inl.h"
#include "cpu/engines/vector_tables-inl.h"

#if FLEXATTN_HAS_NATIVE_BF16
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

template <class T>
constexpr Decoders kDecoders{&kStreamKeys<T, StreamProducts::bf16_pairs>,
                             &kStreamValues<T, StreamProducts::bf16_pairs>};

Decoders bf16_decoders(DType stored) {
  switch (stored) {
    case DType::bf16:
      return kDecoders<BFloat16>;
    case DType::fp8_e4m3:
      return kDecoders<Fp8>;
    default:
      return {};
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
