// The tables of the two engines on plain vectors. Each takes long to compile, so they are spread
// over the files f32_*.cc and bf16_*.cc.

#if defined(FLEXATTN_VECTOR_TABLES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_VECTOR_TABLES_INL_H
#undef FLEXATTN_VECTOR_TABLES_INL_H
#else
#define FLEXATTN_VECTOR_TABLES_INL_H
#endif

#include "cpu/engines/backward_loops.h"
#include "cpu/engines/decoders.h"
#include "cpu/engines/linear_kernels.h"
#include "templates/simd/native_bf16-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

struct Decoders {
  const KeyDecoder* keys;
  const ValueDecoder* values;
};

const ScoreProduct* f32_scores(const Operands& operands);
const ValueProduct* f32_values(const Operands& operands);
// to[row * pitch + column], padded with zeros to whole vectors.
void widen_rows(const RowList& rows, float* to, std::int64_t pitch);
Decoders f32_decoders_of_floats(DType stored);
Decoders f32_decoders_of_codes(DType stored);
const BackwardLoops* f32_backward(const Operands& operands);
const LinearKernels* f32_linear(const Operands& operands);

#if FLEXATTN_HAS_NATIVE_BF16
const ScoreProduct* bf16_scores(const Operands& operands);
const ValueProduct* bf16_values(const Operands& operands);
Decoders bf16_decoders(DType stored);
#endif

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
