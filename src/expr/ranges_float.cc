#include "expr/ranges_float.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/scalar.h"
#include "expr/operations.h"
#include "expr/scalar_ops.h"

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
    return floats(rounded_to(node.type, x.low), rounded_to(node.type, x.high), x.maybe_nan);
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

// For a function that is monotonic in each operand, and not NaN at the corners.
template <class Function>
Range corners(const Range& x, const Range& y, Function function) {
  const auto [low, high] = std::minmax({function(x.low, y.low), function(x.low, y.high),
                                        function(x.high, y.low), function(x.high, y.high)});
  return floats(low, high, x.maybe_nan || y.maybe_nan);
}

bool ordered(const Range& x, const Range& y) { return !x.maybe_nan && !y.maybe_nan; }

// For a function that is monotonic from `from` to `to`, and NaN elsewhere.
Range monotonic(const Node& node, const Range& x, double from, double to) {
  if (x.high < from || x.low > to) {
    return kAnyFloat;
  }
  const auto function = operation(node.op).meaning.real;
  const auto [low, high] =
      std::minmax({function(std::max(x.low, from), 0), function(std::min(x.high, to), 0)});
  return floats(low, high, x.maybe_nan || x.low < from || x.high > to);
}

}  // namespace

Range reals::negated(const Node& /*node*/, const Range& x, const Range& /*y*/) {
  return floats(-x.high, -x.low, x.maybe_nan);
}

Range reals::magnitude(const Node& /*node*/, const Range& x, const Range& /*y*/) {
  return floats(std::max({0.0, x.low, -x.high}), std::max(-x.low, x.high), x.maybe_nan);
}

Range reals::sum(const Node& /*node*/, const Range& x, const Range& y) {
  const double low = x.low + y.low;
  const double high = x.high + y.high;
  if (std::isnan(low) || std::isnan(high)) {
    return kAnyFloat;
  }
  return floats(low, high,
                !ordered(x, y) || std::isnan(x.low + y.high) || std::isnan(x.high + y.low));
}

Range reals::difference(const Node& node, const Range& x, const Range& y) {
  return sum(node, x, negated(node, y, y));
}

Range reals::product(const Node& /*node*/, const Range& x, const Range& y) {
  Range result = corners(x, y, [](double a, double b) { return a == 0 || b == 0 ? 0 : a * b; });
  result.maybe_nan =
      result.maybe_nan || (has_zero(x) && has_infinity(y)) || (has_zero(y) && has_infinity(x));
  return result;
}

Range reals::quotient(const Node& /*node*/, const Range& x, const Range& y) {
  if (has_zero(y) || (has_infinity(x) && has_infinity(y))) {
    return kAnyFloat;
  }
  return corners(x, y, [](double a, double b) { return a / b; });
}

Range reals::floored_quotient(const Node& node, const Range& x, const Range& y) {
  if (has_zero(y) || has_infinity(x) || has_infinity(y)) {
    return kAnyFloat;
  }
  Range ratio = quotient(node, x, y);
  // While it is this small, the result is the floor of the true quotient.
  if (node.exact && magnitude(node, ratio, ratio).high < 0x1p48) {
    return rounded(node, corners(x, y, float_floor_div));
  }
  ratio = widened(floats(ratio.low - 1, ratio.high, ratio.maybe_nan), kArithmeticSlack);
  return rounded(node, floats(std::floor(ratio.low), std::floor(ratio.high), ratio.maybe_nan));
}

Range reals::modulo(const Node& node, const Range& x, const Range& y) {
  if (has_zero(y) || has_infinity(x) || has_infinity(y)) {
    return kAnyFloat;
  }
  if (node.exact && x.low >= 0 && y.low > 0 && y.low == y.high && x.high - x.low < y.low / 2) {
    const double low = std::fmod(x.low, y.low);
    const double high = std::fmod(x.high, y.low);
    if (low <= high) {
      return rounded(node, floats(low, high, !ordered(x, y)));
    }
  }
  return rounded(node, floats(std::min(y.low, 0.0), std::max(y.high, 0.0), !ordered(x, y)));
}

Range reals::power(const Node& node, const Range& x, const Range& y) {
  const bool even = y.low == y.high && std::fmod(y.low, 2) == 0;
  const Range base = even ? magnitude(node, x, x) : x;
  if (base.low < 0 || (base.low == 0 && y.low <= 0)) {
    return kAnyFloat;
  }
  return corners(base, y, [](double a, double b) { return std::pow(a, b); });
}

Range reals::less(const Node& /*node*/, const Range& x, const Range& y) {
  return {ordered(x, y) && x.high < y.low, x.low < y.high};
}

Range reals::less_equal(const Node& /*node*/, const Range& x, const Range& y) {
  return {ordered(x, y) && x.high <= y.low, x.low <= y.high};
}

Range reals::equal(const Node& /*node*/, const Range& x, const Range& y) {
  return {ordered(x, y) && x.high <= y.low && y.high <= x.low, x.low <= y.high && y.low <= x.high};
}

Range reals::not_equal(const Node& node, const Range& x, const Range& y) {
  const Range same = equal(node, x, y);
  return {1 - same.max, 1 - same.min};
}

Range reals::increasing(const Node& node, const Range& x, const Range& /*y*/) {
  return increasing_in_both(node, x, x);
}

Range reals::decreasing(const Node& node, const Range& x, const Range& /*y*/) {
  return monotonic(node, x, -kInfinity, kInfinity);
}

Range reals::increasing_from_minus_one(const Node& node, const Range& x, const Range& /*y*/) {
  return monotonic(node, x, -1, kInfinity);
}

Range reals::increasing_from_zero(const Node& node, const Range& x, const Range& /*y*/) {
  return monotonic(node, x, 0, kInfinity);
}

Range reals::increasing_from_one(const Node& node, const Range& x, const Range& /*y*/) {
  return monotonic(node, x, 1, kInfinity);
}

Range reals::monotonic_within_one(const Node& node, const Range& x, const Range& /*y*/) {
  return monotonic(node, x, -1, 1);
}

Range reals::increasing_with_size(const Node& node, const Range& x, const Range& y) {
  return increasing_in_both(node, magnitude(node, x, x), magnitude(node, y, y));
}

Range reals::angle(const Node& /*node*/, const Range& x, const Range& y) {
  return floats(-std::numbers::pi, std::numbers::pi, !ordered(x, y));
}

Range reals::increasing_in_both(const Node& node, const Range& x, const Range& y) {
  const auto function = operation(node.op).meaning.real;
  return floats(function(x.low, y.low), function(x.high, y.high), !ordered(x, y));
}

Range reals::wave(const Node& node, const Range& x, const Range& /*y*/) {
  const double width = x.high - x.low;
  if (!node.exact || has_infinity(x) || width > 2) {
    return floats(-1, 1, x.maybe_nan || has_infinity(x));
  }
  const auto function = operation(node.op).meaning.real;
  const double middle = (function(x.low, 0) + function(x.high, 0)) / 2;
  const double reach = width / 2 + kLibrarySlack;
  return floats(std::max(middle - reach, -1.0), std::min(middle + reach, 1.0), x.maybe_nan);
}

Range bound_float(const Node& node, Type operand_type, std::span<const Range> ranges) {
  Range x = ranges[node.args[0]];
  Range y = node.arg_count > 1 ? ranges[node.args[1]] : x;
  if (node.op == Op::cast) {
    return rounded(node, is_floating(operand_type) ? x
                                                   : floats(static_cast<double>(x.min),
                                                            static_cast<double>(x.max), false));
  }
  if (node.op == Op::where) {
    const Range& z = ranges[node.args[2]];
    if (x.min == x.max) {
      return x.always() ? y : z;
    }
    return floats(std::min(y.low, z.low), std::max(y.high, z.high), !ordered(y, z));
  }
  if (node.op == Op::mul && node.args[0] == node.args[1]) {
    x = y = reals::magnitude(node, x, x);
  }
  const Operation& row = operation(node.op);
  const Range range = row.bounds.real != nullptr ? row.bounds.real(node, x, y) : kAnyFloat;
  if (row.approximated()) {
    return approximated(node, range, row.shape != Shape::exponential && node.op != Op::pow);
  }
  const bool rounds =
      row.shape == Shape::sum || row.shape == Shape::product || row.shape == Shape::root;
  return rounds ? rounded(node, range) : range;
}

Range bound_from_float(const Node& node, std::span<const Range> ranges) {
  const Range& x = ranges[node.args[0]];
  if (node.op != Op::cast) {
    return operation(node.op).bounds.real(node, x, ranges[node.args[1]]);
  }
  const auto min = saturate_cast<std::int64_t>(x.low);
  const auto max = saturate_cast<std::int64_t>(x.high);
  return x.maybe_nan ? Range{std::min<std::int64_t>(min, 0), std::max<std::int64_t>(max, 0)}
                     : Range{min, max};
}

}  // namespace flexattn::expr
