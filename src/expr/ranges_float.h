#pragma once

// The float part of range analysis.
//
// An exact node is bounded as evaluate() computes it. The bounds of any other float also cover
// float32 arithmetic and approximated functions, so that they hold for every backend.

#include <limits>
#include <span>

#include "expr/graph.h"
#include "expr/ranges.h"

namespace flexattn::expr {

inline constexpr Range kAnyFloat{.low = -std::numeric_limits<double>::infinity(),
                                 .high = std::numeric_limits<double>::infinity(),
                                 .maybe_nan = true};

// For an operation with a float result that reads no table.
Range bound_float(const Node& node, Type operand_type, std::span<const Range> ranges);

// For a comparison of floats, or a cast from a float to an integer.
Range bound_from_float(const Node& node, std::span<const Range> ranges);

// The bounds that rows of the table choose from. Those of one operand ignore `y`.
namespace reals {

using Bound = Range(const Node& node, const Range& x, const Range& y);

Bound negated, magnitude, sum, difference, product, quotient, floored_quotient, modulo, power;
Bound less, less_equal, equal, not_equal;

// These serve any operation of their kind, by its meaning.
Bound increasing, decreasing, increasing_in_both, increasing_with_size;
// NaN elsewhere.
Bound increasing_from_minus_one, increasing_from_zero, increasing_from_one, monotonic_within_one;
Bound angle;
Bound wave;  // Within [-1, 1], with a slope of at most 1.

}  // namespace reals
}  // namespace flexattn::expr
