#pragma once

#include <cstdint>

namespace flexattn::cpu {

// The coarse exponential is good enough for weights of bf16, but would bias the lse. `both` makes
// coarse weights, and sums fine ones beside them.
enum class Exponential : std::uint8_t { fine, coarse, both };

// How AVX-512 makes a coarse exponential's power of two. Scaling leaves more of the work to units
// that do not multiply. Only AMD's cores are as fast with the subnormal results of the last form.
enum class ExpForm : std::uint8_t { by_shifting, by_scaling, by_scaling_to_subnormals };

}  // namespace flexattn::cpu
