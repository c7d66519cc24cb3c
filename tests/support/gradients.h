#pragma once

// Runs the backward pass of a Problem, and judges its gradients.

#include <gtest/gtest.h>

#include <map>
#include <string>

#include "support/problem.h"

namespace flexattn::test {

// Under the names "q", "k", "v", "sinks", and "table NAME" for each float table of the score mod.
using NamedGradients = std::map<std::string, Tensor>;

// The loss sum(out * d_out) + sum(lse * d_lse).
struct Loss {
  // Seeded weights of variance 1.
  explicit Loss(const Problem& problem, bool uses_lse = true, std::uint64_t seed = 77);

  Tensor d_out;
  Tensor d_lse;
};

// Poisoned and guarded places for every gradient, of the output's dtype and layout.
Gradients make_gradients(const Problem& problem, const Loss& loss);
NamedGradients take_gradients(const Gradients& gradients);

// The forward and then the backward pass.
NamedGradients differentiate(const Problem& problem, const Loss& loss, const Execution& execution);

// The reference's gradients, with the error that the library promises to stay within:
// c * (u + 2^-24 * S) * M, as docs/accuracy.md defines it.
class GradientOracle {
 public:
  GradientOracle(const Problem& problem, const Loss& loss);

  testing::AssertionResult accepts(const NamedGradients& gradients) const;
  testing::AssertionResult accepts_every_target(const Problem& problem) const;
  const NamedGradients& expected() const { return expected_; }

 private:
  Loss loss_;
  NamedGradients expected_;
  NamedGradients magnitudes_;  // M
  double relative_ = 0;
};

testing::AssertionResult gradients_match_reference(const Problem& problem);
testing::AssertionResult same_bits(const NamedGradients& a, const NamedGradients& b);

}  // namespace flexattn::test
