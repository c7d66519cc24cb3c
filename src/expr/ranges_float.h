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

// For an operation with a float32 result that reads no table.
Range bound_float(const Node& node, std::span<const Range> ranges);

// For a comparison of floats, or a cast from a float to an integer.
Range bound_from_float(const Node& node, std::span<const Range> ranges);

}  // namespace flexattn::expr
