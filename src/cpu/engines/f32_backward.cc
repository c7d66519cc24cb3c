// The f32 engine's backward pass.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/f32_backward.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_backward-inl.h"
#include "cpu/engines/vector_tables-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

const BackwardLoops* f32_backward(const Operands& /*operands*/) {
  static constexpr BackwardLoops kLoops = backward::loops_of<F32>(nullptr);
  return &kLoops;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
