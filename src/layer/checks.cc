#include "layer/checks.h"

#include <cmath>
#include <limits>

#include "core/check.h"

namespace flexattn::layer {

void check_norm(const RmsNorm& norm) {
  require(norm.eps >= 0 && std::isfinite(norm.eps),
          "the norm's eps must be finite and not negative, but is ", norm.eps);
}

void check_rotary(const Rotary& rotary, std::int64_t dim) {
  const Tensor& frequencies = rotary.frequencies;
  check_rank({"frequencies", frequencies}, 1, "[pairs]");
  const std::int64_t pairs = frequencies.size(0);
  check_vector({"frequencies", frequencies}, {pairs});
  require(pairs <= dim / 2, "there are ", pairs, " frequencies, but a head of ", dim, " has ",
          dim / 2, " pairs");
  // So that no angle, and no sine times the factor, overflows.
  constexpr double kLargest = std::numeric_limits<float>::max();
  for (std::int64_t i = 0; i < pairs; ++i) {
    const double frequency = frequencies.get({i});
    require(std::abs(frequency) <= kLargest, "frequencies[", i,
            "] must be finite in float32, but is ", frequency);
  }
  require(std::abs(rotary.factor) <= kLargest,
          "the rotary factor must be finite in float32, but is ", rotary.factor);
  require(rotary.layout == RotaryLayout::half_split || rotary.layout == RotaryLayout::interleaved,
          "unknown rotary layout number ", static_cast<int>(rotary.layout));
}

plan::Integers checked_positions(Named named, std::int64_t tokens) {
  const plan::Integers positions(named, tokens);
  for (std::int64_t token = 0; token < tokens; ++token) {
    plan::check_limit("a position", positions[token], kMaxPosition);
  }
  return positions;
}

}  // namespace flexattn::layer
