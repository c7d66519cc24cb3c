// The f32 engine's frozen weights.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/f32_linear.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_linear-inl.h"
#include "cpu/engines/vector_tables-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

const LinearKernels* f32_linear(const Operands& operands) {
  switch (operands.keys) {
    case DType::bf16:
      return &linear::kKernels<linear::WidenedPairs>;
    case DType::f16:
      return &linear::kKernels<Widened<Float16>>;
    case DType::i8:
      return &linear::kKernels<Widened<std::int8_t>>;
    default:
      return &linear::kKernels<F32>;
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
