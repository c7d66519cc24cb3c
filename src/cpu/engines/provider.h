#pragma once

// Whose code multiplies matrices: the one place that resolves GemmProvider::automatic.

#include <vector>

#include "flexattn/execution.h"

namespace flexattn::cpu {

// What the choice depends on, beside the call.
struct ProviderFacts {
  bool has_onednn = false;
  const char* variable = nullptr;  // FLEXATTN_GEMM

  static ProviderFacts of_this_process();
};

// Never `automatic`. Throws if the provider asked for is unknown or not in this build.
GemmProvider choose_provider(GemmProvider wanted,
                             const ProviderFacts& facts = ProviderFacts::of_this_process());

// Those in this build. The first is what `automatic` gives.
std::vector<GemmProvider> usable_providers();

}  // namespace flexattn::cpu
