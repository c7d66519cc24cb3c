// The bf16 engine's prefill.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/bf16_prefill.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_prefill-inl.h"
#include "cpu/engines/vector_tables-inl.h"

#if FLEXATTN_HAS_NATIVE_BF16
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

template struct Packers<NativePairs>;

const ScoreProduct* bf16_scores(const Operands& /*operands*/) {
  return &kVectorScores<NativePairs>;
}
const ValueProduct* bf16_values(const Operands& /*operands*/) {
  return &kVectorValues<NativePairs>;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
