#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "flexattn/tensor.h"

namespace flexattn::expr {

// ALiBi's slopes fall geometrically to 2^-max_bias over the largest power of two of the heads. The
// other heads lie halfway between those.
inline Tensor alibi_slopes(std::int64_t heads, double max_bias) {
  const auto whole = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(heads)));
  Tensor slopes = Tensor::empty(DType::f32, {heads});
  for (std::int64_t h = 0; h < heads; ++h) {
    const double step =
        h < whole ? static_cast<double>(h + 1) : static_cast<double>(h - whole) + 0.5;
    slopes.set({h}, std::exp2(-max_bias * step / static_cast<double>(whole)));
  }
  return slopes;
}

}  // namespace flexattn::expr
