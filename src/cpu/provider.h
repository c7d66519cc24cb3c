#pragma once

// Whose code multiplies matrices: the one place that resolves GemmProvider::automatic.

#include <vector>

#include "flexattn/dtype.h"
#include "flexattn/execution.h"

namespace flexattn::cpu {

// What the choice depends on, beside the call.
struct ProviderFacts {
  bool has_onednn = false;
  bool (*has_amx)() = nullptr;     // Asked last, since it requests AMX for the whole process.
  const char* variable = nullptr;  // FLEXATTN_GEMM

  static ProviderFacts of_this_process();
};

// Never `automatic`. `isa` is the capped instruction set, and `dtype` that in which the operands
// could be multiplied. Throws if the provider asked for is unknown or not in this build.
GemmProvider choose_provider(GemmProvider wanted, Isa isa, DType dtype,
                             const ProviderFacts& facts = ProviderFacts::of_this_process());

// Those in this build. The first is what `automatic` gives for bf16.
std::vector<GemmProvider> usable_providers();

}  // namespace flexattn::cpu
