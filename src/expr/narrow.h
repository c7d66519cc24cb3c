#pragma once

// Computes in float32 the float64 values whose extra bits cannot matter.

#include <vector>

#include "expr/builder.h"

namespace flexattn::expr {

// Moves each cast from float64 to float32 towards the leaves, past every operation that gives
// nearly the same from rounded operands. `score + slopes[h] * (kv - q)` then rounds the slope and
// does the rest in float32, whereas `score - (t[q] - t[kv]) / 60` keeps its difference in float64.
//
// `feeds_step` marks the nodes whose value reaches a step, such as a comparison. Those stay as they
// are. Returns whether anything changed, in which case `root` is renumbered, and more may follow.
bool narrow(Builder& builder, NodeId& root, const std::vector<bool>& feeds_step);

}  // namespace flexattn::expr
