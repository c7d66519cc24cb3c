#pragma once

// The integer and boolean part of range analysis.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "expr/scalar_ops.h"

namespace flexattn::expr::intervals {

inline constexpr std::int64_t kLeast = std::numeric_limits<std::int64_t>::min();
inline constexpr std::int64_t kGreatest = std::numeric_limits<std::int64_t>::max();

// Inclusive, and never empty. The default is every integer.
struct Interval {
  std::int64_t min = kLeast;
  std::int64_t max = kGreatest;

  bool single() const { return min == max; }
  bool has(std::int64_t value) const { return min <= value && value <= max; }
};

inline Interval hull(Interval x, Interval y) {
  return {std::min(x.min, y.min), std::max(x.max, y.max)};
}

inline Interval least(Interval x, Interval y) {
  return {std::min(x.min, y.min), std::min(x.max, y.max)};
}

inline Interval greatest(Interval x, Interval y) {
  return {std::max(x.min, y.min), std::max(x.max, y.max)};
}

// For an operation that is monotonic in each operand. `overflows(a, b, result)` computes it.
template <class Function>
Interval corners(Interval x, Interval y, Function overflows) {
  std::array<std::int64_t, 4> at{};
  if (overflows(x.min, y.min, at[0]) || overflows(x.min, y.max, at[1]) ||
      overflows(x.max, y.min, at[2]) || overflows(x.max, y.max, at[3])) {
    return {};
  }
  return {std::min({at[0], at[1], at[2], at[3]}), std::max({at[0], at[1], at[2], at[3]})};
}

inline Interval sum(Interval x, Interval y) {
  Interval result;
  const bool wraps = __builtin_add_overflow(x.min, y.min, &result.min) ||
                     __builtin_add_overflow(x.max, y.max, &result.max);
  return wraps ? Interval{} : result;
}

inline Interval difference(Interval x, Interval y) {
  Interval result;
  const bool wraps = __builtin_sub_overflow(x.min, y.max, &result.min) ||
                     __builtin_sub_overflow(x.max, y.min, &result.max);
  return wraps ? Interval{} : result;
}

inline Interval magnitude(Interval x) {
  if (x.min == kLeast) {
    return {};
  }
  return {std::max({std::int64_t{0}, x.min, -x.max}), std::max(-x.min, x.max)};
}

inline Interval product(Interval x, Interval y) {
  return corners(x, y, [](std::int64_t a, std::int64_t b, std::int64_t& result) {
    return __builtin_mul_overflow(a, b, &result);
  });
}

inline Interval quotient(Interval x, Interval y) {
  if (y.single() && y.min > 0) {
    return {floor_div(x.min, y.min), floor_div(x.max, y.min)};
  }
  if (y.has(0)) {
    const Interval below = y.min < 0 ? quotient(x, {y.min, -1}) : Interval{0, 0};
    const Interval above = y.max > 0 ? quotient(x, {1, y.max}) : Interval{0, 0};
    return hull(hull(below, above), {0, 0});
  }
  return corners(x, y, [](std::int64_t a, std::int64_t b, std::int64_t& result) {
    result = floor_div(a, b);
    return a == kLeast && b == -1;
  });
}

inline Interval modulo(Interval x, Interval y) {
  if (y.single() && (y.min > 0 || y.min < -1) &&
      floor_div(x.min, y.min) == floor_div(x.max, y.min)) {
    return {floor_mod(x.min, y.min), floor_mod(x.max, y.min)};
  }
  if (x.min >= 0 && x.max < y.min) {
    return x;
  }
  const std::int64_t above = y.max > 0 ? y.max - 1 : 0;
  return {y.min < 0 ? y.min + 1 : 0, x.min >= 0 ? std::min(above, x.max) : above};
}

inline Interval power(Interval x, Interval y) {
  const auto overflows = [](std::int64_t base, std::int64_t exponent, std::int64_t& result) {
    result = 1;
    for (; exponent > 0; exponent >>= 1) {
      if (((exponent & 1) != 0 && __builtin_mul_overflow(result, base, &result)) ||
          (exponent > 1 && __builtin_mul_overflow(base, base, &base))) {
        return true;
      }
    }
    return false;
  };
  if (y.min < 0 || (x.min < 0 && !y.single())) {
    return {};
  }
  const Interval base = y.single() && y.min % 2 == 0 ? magnitude(x) : x;
  return corners(base, y, overflows);
}

inline Interval shifted_left(Interval x, Interval count) {
  if (count.max < 0 || count.min > 63) {
    return {0, 0};
  }
  const Interval valid{std::max<std::int64_t>(count.min, 0), std::min<std::int64_t>(count.max, 63)};
  const Interval result =
      corners(x, valid, [](std::int64_t a, std::int64_t b, std::int64_t& shifted) {
        shifted = a << b;
        return shifted >> b != a;
      });
  return count.min < 0 || count.max > 63 ? hull(result, {0, 0}) : result;
}

inline Interval shifted_right(Interval x, Interval count) {
  // Shifting every bit out leaves the sign, as a count of 63 does.
  const Interval valid{count.max < 0 ? 63 : std::clamp<std::int64_t>(count.min, 0, 63),
                       count.min < 0 ? 63 : std::min<std::int64_t>(count.max, 63)};
  return corners(x, valid, [](std::int64_t a, std::int64_t b, std::int64_t& shifted) {
    shifted = a >> b;
    return false;
  });
}

inline Interval inverted(Interval x) { return {~x.max, ~x.min}; }

// Ones in the highest set bit of `bits` and in all below it.
inline std::int64_t smear(std::int64_t bits) {
  const auto pattern = static_cast<std::uint64_t>(bits);
  return bits == 0 ? 0 : static_cast<std::int64_t>(~std::uint64_t{0} >> std::countl_zero(pattern));
}

// The low bits in which the members of an interval can differ: all, if their signs do.
inline std::int64_t varying_bits(Interval x) { return smear(x.min ^ x.max); }

// Holds any bitwise combination of members of `x` and `y`.
inline Interval same_width(Interval x, Interval y) {
  const std::int64_t bits = smear(std::max({x.max, y.max, ~x.min, ~y.min}));
  return {~bits, bits};
}

inline Interval bitwise_and(Interval x, Interval y) {
  const std::int64_t may_be_set = (x.min | varying_bits(x)) & (y.min | varying_bits(y));
  const std::int64_t must_be_set = (x.min & ~varying_bits(x)) & (y.min & ~varying_bits(y));
  if (may_be_set >= 0) {
    return {must_be_set,
            std::min({may_be_set, x.min >= 0 ? x.max : kGreatest, y.min >= 0 ? y.max : kGreatest})};
  }
  if (must_be_set < 0) {
    return {must_be_set, std::min({may_be_set, x.max, y.max})};
  }
  return {same_width(x, y).min, std::max(x.max, y.max)};
}

inline Interval bitwise_or(Interval x, Interval y) {
  return inverted(bitwise_and(inverted(x), inverted(y)));
}

inline Interval bitwise_xor(Interval x, Interval y) {
  const std::int64_t varying = varying_bits(x) | varying_bits(y);
  const std::int64_t fixed = (x.min ^ y.min) & ~varying;
  return varying < 0 ? same_width(x, y) : Interval{fixed, fixed | varying};
}

inline Interval equality(Interval x, Interval y) {
  return {x.max <= y.min && y.max <= x.min, x.min <= y.max && y.min <= x.max};
}

inline Interval negation(Interval truth) { return {1 - truth.max, 1 - truth.min}; }

}  // namespace flexattn::expr::intervals
