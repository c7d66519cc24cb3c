#pragma once

#include <cstdint>

namespace flexattn::cpu {

// The coarse exponential is good enough for weights of bf16, but would bias the lse. `both` makes
// coarse weights, and sums fine ones beside them.
enum class Exponential : std::uint8_t { fine, coarse, both };

}  // namespace flexattn::cpu
