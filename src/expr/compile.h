#pragma once

// From traced expressions to graphs, and back.

#include <array>

#include "expr/graph.h"
#include "flexattn/expr.h"

namespace flexattn::expr {

// Throws limit_exceeded past kMaxNodes.
Graph compile(const Expr& result);

// The graph's result with these values in place of score, b, h, q and kv, which have their types.
Expr instantiate(const Graph& graph, const std::array<Expr, 5>& leaves);

}  // namespace flexattn::expr
