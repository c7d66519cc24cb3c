#include "expr/ranges_float.h"

#include <algorithm>
#include <cmath>

#include "core/scalar.h"

namespace flexattn::expr {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLargest = std::numeric_limits<float>::max();
constexpr double kSmallestNormal = std::numeric_limits<float>::min();

// Relative errors that the bounds allow for.
constexpr double kLibrarySlack = 0x1p-48;        // Float64 functions need not be monotonic.
constexpr double kArithmeticSlack = 0x1p-21;     // A few float32 roundings.
constexpr double kApproximationSlack = 0x1p-10;  // A backend's own exp, log or tanh.

Range floats(double low, double high, bool maybe_nan) {
  return {.low = low, .high = high, .maybe_nan = maybe_nan};
}

bool has_zero(const Range& x) { return x.low <= 0 && x.high >= 0; }
bool has_infinity(const Range& x) { return x.low == -kInfinity || x.high == kInfinity; }

double lowered(double x, double slack) { return x * (x > 0 ? 1 - slack : 1 + slack); }

Range widened(const Range& x, double slack) {
  return floats(lowered(x.low, slack), -lowered(-x.high, slack), x.maybe_nan);
}

// Allows for float32 overflowing or flushing to zero where float64 does neither.
double below_in_float32(double x) {
  if (std::abs(x) < kSmallestNormal) {
    return x < 0 ? -kSmallestNormal : 0;
  }
  return x < -kLargest ? -kInfinity : std::min(x, kLargest);
}

// From bounds on the float64 result to bounds on the node.
Range rounded(const Node& node, const Range& x, double slack = kArithmeticSlack) {
  if (node.exact) {
    return floats(round_to_float32(x.low), round_to_float32(x.high), x.maybe_nan);
  }
  const Range wide = widened(x, slack);
  return floats(below_in_float32(wide.low), -below_in_float32(-wide.high), x.maybe_nan);
}

// The same for a function that backends approximate. Around a zero crossing their error is
// absolute.
Range approximated(const Node& node, const Range& x, bool crosses_zero) {
  const double margin = crosses_zero && !node.exact ? kApproximationSlack : 0;
  return rounded(node, widened(floats(x.low - margin, x.high + margin, x.maybe_nan), kLibrarySlack),
                 kApproximationSlack);
}

Range negated(const Range& x) { return floats(-x.high, -x.low, x.maybe_nan); }

Range magnitude(const Range& x) {
  return floats(std::max({0.0, x.low, -x.high}), std::max(-x.low, x.high), x.maybe_nan);
}

Range sum(const Range& x, const Range& y) {
  const double low = x.low + y.low;
  const double high = x.high + y.high;
  if (std::isnan(low) || std::isnan(high)) {
    return kAnyFloat;
  }
  return floats(
      low, high,
      x.maybe_nan || y.maybe_nan || std::isnan(x.low + y.high) || std::isnan(x.high + y.low));
}

// For a function that is monotonic in each operand, and not NaN at the corners.
template <class Function>
Range corners(const Range& x, const Range& y, Function function) {
  const auto [low, high] = std::minmax({function(x.low, y.low), function(x.low, y.high),
                                        function(x.high, y.low), function(x.high, y.high)});
  return floats(low, high, x.maybe_nan || y.maybe_nan);
}

Range product(const Range& x, const Range& y) {
  Range result = corners(x, y, [](double a, double b) { return a == 0 || b == 0 ? 0 : a * b; });
  result.maybe_nan =
      result.maybe_nan || (has_zero(x) && has_infinity(y)) || (has_zero(y) && has_infinity(x));
  return result;
}

Range quotient(const Range& x, const Range& y) {
  if (has_zero(y) || (has_infinity(x) && has_infinity(y))) {
    return kAnyFloat;
  }
  return corners(x, y, [](double a, double b) { return a / b; });
}

Range floored_quotient(const Node& node, const Range& x, const Range& y) {
  if (has_zero(y) || has_infinity(x) || has_infinity(y)) {
    return kAnyFloat;
  }
  Range ratio = quotient(x, y);
  // A small ratio of two float32 values cannot round to a whole number in float64.
  if (!node.exact || magnitude(ratio).high > 0x1p24) {
    ratio = widened(floats(ratio.low - 1, ratio.high, ratio.maybe_nan), kArithmeticSlack);
  }
  return floats(std::floor(ratio.low), std::floor(ratio.high), ratio.maybe_nan);
}

Range modulo(const Node& node, const Range& x, const Range& y) {
  if (has_zero(y) || has_infinity(x) || has_infinity(y)) {
    return kAnyFloat;
  }
  const bool maybe_nan = x.maybe_nan || y.maybe_nan;
  if (node.exact && x.low >= 0 && y.low > 0 && y.low == y.high && x.high - x.low < y.low / 2) {
    const double low = std::fmod(x.low, y.low);
    const double high = std::fmod(x.high, y.low);
    if (low <= high) {
      return floats(low, high, maybe_nan);
    }
  }
  return floats(std::min(y.low, 0.0), std::max(y.high, 0.0), maybe_nan);
}

Range power(const Range& x, const Range& y) {
  const bool even = y.low == y.high && std::fmod(y.low, 2) == 0;
  const Range base = even ? magnitude(x) : x;
  if (base.low < 0 || (base.low == 0 && y.low <= 0)) {
    return kAnyFloat;
  }
  return corners(base, y, [](double a, double b) { return std::pow(a, b); });
}

template <class Function>
Range increasing(const Range& x, Function function) {
  return floats(function(x.low), function(x.high), x.maybe_nan);
}

// For a function that is NaN below zero.
template <class Function>
Range increasing_from_zero(const Range& x, Function function) {
  if (x.high < 0) {
    return kAnyFloat;
  }
  return increasing(floats(std::max(x.low, 0.0), x.high, x.maybe_nan || x.low < 0), function);
}

Range wave(const Node& node, const Range& x) {
  const double width = x.high - x.low;
  if (!node.exact || has_infinity(x) || width > 2) {
    return floats(-1, 1, x.maybe_nan || has_infinity(x));
  }
  // The slope is at most 1.
  const auto at = [&](double a) { return node.op == Op::sin ? std::sin(a) : std::cos(a); };
  const double middle = (at(x.low) + at(x.high)) / 2;
  const double reach = width / 2 + kLibrarySlack;
  return floats(std::max(middle - reach, -1.0), std::min(middle + reach, 1.0), x.maybe_nan);
}

Range bound_unary(const Node& node, const Range& x) {
  switch (node.op) {
    case Op::neg:
      return negated(x);
    case Op::abs:
      return magnitude(x);
    case Op::floor:
      return increasing(x, [](double a) { return std::floor(a); });
    case Op::cast:
      return rounded(node, floats(static_cast<double>(x.min), static_cast<double>(x.max), false));
    case Op::sqrt:
      return rounded(node, increasing_from_zero(x, [](double a) { return std::sqrt(a); }));
    case Op::exp:
      return approximated(node, increasing(x, [](double a) { return std::exp(a); }), false);
    case Op::exp2:
      return approximated(node, increasing(x, [](double a) { return std::exp2(a); }), false);
    case Op::sigmoid:
      return approximated(node, increasing(x, [](double a) { return 1 / (1 + std::exp(-a)); }),
                          false);
    case Op::tanh:
      return approximated(node, increasing(x, [](double a) { return std::tanh(a); }), true);
    case Op::log:
      return approximated(node, increasing_from_zero(x, [](double a) { return std::log(a); }),
                          true);
    case Op::log2:
      return approximated(node, increasing_from_zero(x, [](double a) { return std::log2(a); }),
                          true);
    case Op::sin:
    case Op::cos:
      return approximated(node, wave(node, x), true);
    default:
      return kAnyFloat;
  }
}

Range bound_binary(const Node& node, const Range& x, const Range& y) {
  const bool maybe_nan = x.maybe_nan || y.maybe_nan;
  switch (node.op) {
    case Op::add:
      return rounded(node, sum(x, y));
    case Op::sub:
      return rounded(node, sum(x, negated(y)));
    case Op::mul:
      return rounded(
          node, node.args[0] == node.args[1] ? product(magnitude(x), magnitude(x)) : product(x, y));
    case Op::div:
      return rounded(node, quotient(x, y));
    case Op::floor_div:
      return rounded(node, floored_quotient(node, x, y));
    case Op::mod:
      return rounded(node, modulo(node, x, y));
    case Op::min:
      return floats(std::min(x.low, y.low), std::min(x.high, y.high), maybe_nan);
    case Op::max:
      return floats(std::max(x.low, y.low), std::max(x.high, y.high), maybe_nan);
    case Op::pow:
      return approximated(node, power(x, y), false);
    default:
      return kAnyFloat;
  }
}

}  // namespace

Range bound_float(const Node& node, std::span<const Range> ranges) {
  const Range& x = ranges[node.args[0]];
  if (node.arg_count == 1) {
    return bound_unary(node, x);
  }
  const Range& y = ranges[node.args[1]];
  if (node.op != Op::where) {
    return bound_binary(node, x, y);
  }
  const Range& z = ranges[node.args[2]];
  if (x.min == x.max) {
    return x.always() ? y : z;
  }
  return floats(std::min(y.low, z.low), std::max(y.high, z.high), y.maybe_nan || z.maybe_nan);
}

Range bound_from_float(const Node& node, std::span<const Range> ranges) {
  const Range& x = ranges[node.args[0]];
  if (node.op == Op::cast) {
    const auto min = saturate_cast<std::int64_t>(x.low);
    const auto max = saturate_cast<std::int64_t>(x.high);
    return x.maybe_nan ? Range{std::min<std::int64_t>(min, 0), std::max<std::int64_t>(max, 0)}
                       : Range{min, max};
  }
  const Range& y = ranges[node.args[1]];
  const bool ordered = !x.maybe_nan && !y.maybe_nan;
  if (node.op == Op::less) {
    return {ordered && x.high < y.low, x.low < y.high};
  }
  if (node.op == Op::less_equal) {
    return {ordered && x.high <= y.low, x.low <= y.high};
  }
  const bool always_equal = ordered && x.high <= y.low && y.high <= x.low;
  const bool maybe_equal = x.low <= y.high && y.low <= x.high;
  return node.op == Op::equal ? Range{always_equal, maybe_equal}
                              : Range{!maybe_equal, !always_equal};
}

}  // namespace flexattn::expr
