// The f32 engine's prefill.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/f32_prefill.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_prefill-inl.h"
#include "cpu/engines/vector_tables-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

template struct Packers<F32>;

const ScoreProduct* f32_scores(const Operands& /*operands*/) { return &kVectorScores<F32>; }
const ValueProduct* f32_values(const Operands& /*operands*/) { return &kVectorValues<F32>; }

void widen_rows(const RowList& rows, float* to, std::int64_t pitch) {
  with_rows(rows, [&](auto typed) FLEXATTN_INLINE { pack_rows<1>(typed, to, pitch); });
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
