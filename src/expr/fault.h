#pragma once

#include "expr/builder.h"
#include "expr/graph.h"

namespace flexattn::expr {

// Adds the nodes of Graph::fault for `result`, and returns their root. They are booleans, and
// comparisons of integers that `result` has already, so they make no float exact.
NodeId add_fault(Builder& builder, NodeId result);

}  // namespace flexattn::expr
