#pragma once

#include <optional>
#include <vector>

#include "flexattn/execution.h"

namespace flexattn::cpu {

// What this build and this CPU run under FLEXATTN_MAX_ISA, best first.
std::vector<Isa> usable_isas();

// The best of them that is no better than `cap`.
Isa best_isa(std::optional<Isa> cap);

}  // namespace flexattn::cpu
