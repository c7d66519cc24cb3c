#pragma once

#include "flexattn/execution.h"
#include "plan/backward.h"

namespace flexattn::reference {

// It computes the forward pass again, and reads neither the given output nor its lse.
void run_backward(const plan::Problem& problem, const plan::Backward& call,
                  const Execution& execution);

// What the bound on gradients counts.
struct BoundTerms {
  // Whether products may cancel, and a score may lie within rounding of a kink in the mod.
  bool for_any_input;
  double exact_from;  // Scores of this magnitude or more have no error.
  double relative;    // The least that the caller multiplies the magnitudes by.
};

// Writes, in place of each gradient, the sum of the magnitudes of the products that add up to it.
// Rounding errors are in proportion to that. Returns the largest magnitude of a finite score,
// before or after the mod, a sink or an lse.
double bound_backward(const plan::Problem& problem, const plan::Backward& call,
                      const BoundTerms& terms);

}  // namespace flexattn::reference
