#pragma once

#include <optional>
#include <vector>

#include "flexattn/execution.h"

namespace flexattn::cpu {

inline constexpr int kIsaCount = static_cast<int>(Isa::neon_bf16) + 1;

// Whether it has products of bf16 as it is stored.
constexpr bool multiplies_bf16(Isa isa) { return isa == Isa::avx512_bf16 || isa == Isa::amx; }

// Whether `isa` is `base`, or adds instructions to it on the same vectors.
bool extends(Isa isa, Isa base);

// Whether this CPU reads two streams that go on from tile to tile faster than four that jump.
bool prefers_unbroken_streams();

// What this build and this CPU run under FLEXATTN_MAX_ISA, best first.
std::vector<Isa> usable_isas();

// The best of them that is no better than `cap`.
Isa best_isa(std::optional<Isa> cap);

}  // namespace flexattn::cpu
