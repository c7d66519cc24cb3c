#pragma once

#include "flexattn/execution.h"
#include "plan/backward.h"

namespace flexattn::reference {

// It computes the forward pass again, and reads neither the given output nor its lse.
void run_backward(const plan::Problem& problem, const plan::Backward& call,
                  const Execution& execution);

// Writes, in place of each gradient, the sum of the magnitudes of the products that add up to it.
// Rounding errors are in proportion to that. Returns the largest magnitude of a finite score,
// before or after the mod, a sink or an lse.
double bound_backward(const plan::Problem& problem, const plan::Backward& call,
                      const Execution& execution);

}  // namespace flexattn::reference
