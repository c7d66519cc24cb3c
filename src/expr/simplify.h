#pragma once

#include <optional>

#include "expr/builder.h"
#include "expr/graph.h"

namespace flexattn::expr {

// A simpler node with the value and the faults of `node`, whose operands are in `builder`, if a
// rule knows one. Rules hold for every input: NaN, infinities, signed zeros and wrapping integers.
// They look at the operands alone, so that a printed graph is rebuilt as it was.
std::optional<NodeId> simplify(Builder& builder, const Node& node);

}  // namespace flexattn::expr
