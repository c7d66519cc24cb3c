// The engine that widens every operand to f32. It runs anywhere, and takes what the others leave.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/f32.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_tables-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

Decoders decoders(DType stored) {
  return has_row_scales(stored) ? f32_decoders_of_codes(stored) : f32_decoders_of_floats(stored);
}

const KeyDecoder* key_decoder(const Operands& operands, std::int64_t /*rows*/) {
  return decoders(operands.keys).keys;
}

const ValueDecoder* value_decoder(const Operands& operands, std::int64_t /*rows*/) {
  return decoders(operands.values).values;
}

constexpr Engine kEngine{.name = "f32",
                         .score_product = f32_scores,
                         .value_product = f32_values,
                         .key_decoder = key_decoder,
                         .value_decoder = value_decoder,
                         .backward = f32_backward,
                         .linear = f32_linear};

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
const Engine* f32_engine(Isa isa) { return FLEXATTN_FOR_ISA(isa, kEngine); }
}  // namespace flexattn::cpu
#endif
