#pragma once

// Dropout on a tile. It works on scores and f32 weights, so no engine knows of it.

#include "cpu/engines/prefill_products.h"
#include "cpu/mods/runner.h"
#include "plan/problem.h"

namespace flexattn::cpu {

struct DropoutLoops {
  // Adds the weights of each query's scores to its entry of `weighing.sums`. Then it hides the
  // dropped keys, with a score of -inf.
  void (*sum_and_hide)(const plan::Problem& problem, const plan::Dropout& dropout,
                       const ModTile& tile, const Weighing& weighing);
  // Zeroes the dropped pairs, and multiplies the others by the factor. Queries are the lanes.
  void (*scale)(const plan::Problem& problem, const plan::Dropout& dropout, const ModTile& tile);
};

const DropoutLoops& dropout_loops(Isa isa);

}  // namespace flexattn::cpu
