// The engine on AVX-512's dot product of bf16 pairs.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/bf16.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_backward-inl.h"
#include "cpu/engines/vector_linear-inl.h"
#include "cpu/engines/vector_tables-inl.h"

#if FLEXATTN_HAS_NATIVE_BF16
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

const char* declines(const Operands& operands) {
  if (operands.isa == Isa::amx) {
    return "cores with AMX multiply f32 vectors faster";
  }
  return reason_to_decline_bf16(operands);
}

const KeyDecoder* key_decoder(const Operands& operands, std::int64_t /*rows*/) {
  return bf16_decoders(operands.keys).keys;
}

// Up to two rows wait for memory either way, so they keep their weights in f32.
const ValueDecoder* value_decoder(const Operands& operands, std::int64_t rows) {
  return rows <= 2 && operands.values == DType::bf16 ? nullptr
                                                     : bf16_decoders(operands.values).values;
}

const BackwardLoops* backward_loops(const Operands& /*operands*/) {
  static constexpr BackwardLoops kLoops = backward::loops_of<NativePairs>(backward::pair_tile);
  return &kLoops;
}

const LinearKernels* linear_kernels(const Operands& operands) {
  return operands.keys == DType::i8 ? &linear::kKernels<linear::PairedCodes, NativePairs>
                                    : &linear::kKernels<NativePairs, NativePairs>;
}

constexpr Engine kEngine{.name = "bf16",
                         .declines = declines,
                         .score_product = bf16_scores,
                         .value_product = bf16_values,
                         .key_decoder = key_decoder,
                         .value_decoder = value_decoder,
                         .backward = backward_loops,
                         .linear = linear_kernels};

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace flexattn::cpu {
const Engine* bf16_engine(Isa /*isa*/) { return FLEXATTN_FOR_AVX512(kEngine); }
}  // namespace flexattn::cpu
#endif
