#include "layer/checks.h"

#include <cmath>
#include <limits>

#include "core/check.h"

namespace flexattn::layer {
namespace {

// So that no angle, and no sine times the factor, overflows.
constexpr double kLargest = std::numeric_limits<float>::max();

void check_frequencies(Named named, std::int64_t pairs) {
  check_vector(named, {pairs});
  for (std::int64_t i = 0; i < pairs; ++i) {
    const double frequency = named.tensor.get({i});
    require(std::abs(frequency) <= kLargest, named.name, "[", i,
            "] must be finite in float32, but is ", frequency);
  }
}

}  // namespace

void check_norm(const RmsNorm& norm) {
  require(norm.eps >= 0 && std::isfinite(norm.eps),
          "the norm's eps must be finite and not negative, but is ", norm.eps);
}

void check_rotary(const Rotary& rotary, std::int64_t dim) {
  check_rank({"frequencies", rotary.frequencies}, 1, "[pairs]");
  const std::int64_t pairs = rotary.frequencies.size(0);
  require(pairs <= dim / 2, "there are ", pairs, " frequencies, but a head of ", dim, " has ",
          dim / 2, " pairs");
  check_frequencies({"frequencies", rotary.frequencies}, pairs);
  const bool switches = rotary.long_frequencies.defined();
  if (switches) {
    check_frequencies({"long_frequencies", rotary.long_frequencies}, pairs);
  }
  require(rotary.dynamic_factor >= 0 && rotary.dynamic_factor <= kLargest,
          "dynamic_factor must be finite in float32 and not negative, but is ",
          rotary.dynamic_factor);
  const bool grows = rotary.dynamic_factor > 0;
  require(rotary.original_length ? switches != grows : !switches && !grows,
          "original_length goes with exactly one of long_frequencies and dynamic_factor");
  require(rotary.original_length.value_or(1) > 0, "original_length must be positive, but is ",
          rotary.original_length.value_or(1));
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
