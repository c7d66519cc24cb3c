#pragma once

// A score mod for float64 inputs: its score is float64, and so is every float that meets it.
//
// A graph has rounded its constants to float32, so this starts from the mod as it was written.

#include <array>
#include <memory>

#include "expr/graph.h"
#include "flexattn/expr.h"
#include "flexattn/mods.h"

namespace flexattn::expr {

// Shares a score mod's graph, and keeps the expression that it was compiled from beside it.
std::shared_ptr<const Graph> with_source(Graph graph, const Expr& source);

// The result of a defined mod as a float64, with these values in place of score, b, h, q and kv.
Expr widened(const ScoreMod& mod, const std::array<Expr, 5>& leaves);

// A mod whose graph has a float64 score and result. Only the reference backend takes it.
ScoreMod widened(const ScoreMod& mod);

}  // namespace flexattn::expr
