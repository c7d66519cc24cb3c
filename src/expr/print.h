#pragma once

#include <string>

#include "expr/graph.h"

namespace flexattn::expr {

// A Python expression that parses back to `graph`. Its length is linear in the number of nodes.
std::string print(const Graph& graph);

}  // namespace flexattn::expr
