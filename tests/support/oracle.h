#pragma once

// Judges results: against the float64 reference, a known value, or other bits.

#include <gtest/gtest.h>

#include "support/problem.h"

namespace flexattn::test {

// The reference's answer to one problem, with the error that the library promises to stay within:
//
//   out               c * (u + 2^-24 * S) * sum(p * |v|), and half a subnormal step of an f16
//   lse, max scores   32 * 2^-24 * (1 + S), and no more than u + c * 2^-24 * (1 + S)
//
// `u` is the inputs' unit roundoff, and `c` is 4 for bf16 and f16 and 32 for f32. `S` is the
// largest magnitude among the row's sink and visible scores, before and after the mod, and what the
// problem's ScoreSize adds. Scores below -1e30 stand for hidden keys, and would make the bound
// empty, so they count only where they win.
// Where few bf16 queries may meet integer values, `out` has 2^-10 * sum(p * max|v|) more.
// Infinities and NaNs must match.
class Oracle {
 public:
  explicit Oracle(const Problem& problem)
      : Oracle(problem, problem.q.dtype(), problem.k.dtype(), problem.v.dtype()) {}
  // For a problem that is a wider copy of queries in `precision`, and of stored keys and values.
  Oracle(const Problem& problem, DType precision, DType keys, DType values);

  testing::AssertionResult accepts(const Outputs& outputs) const;
  // Runs `problem`, which must have the oracle's answer, on every target.
  testing::AssertionResult accepts_every_target(const Problem& problem) const;

 private:
  double unit_roundoff_;
  double constant_;
  // Queries to fixed point, or tanh and log on a GPU. That leaves the lse the second bound alone.
  bool rounds_more_;
  Outputs expected_;
  Tensor mass_;                     // sum(p * |v|)
  std::vector<double> magnitudes_;  // S
};

double unit_roundoff(DType dtype);

// `tolerance` takes an element's number in row-major order. Infinities and NaNs must match.
testing::AssertionResult compare(const std::string& name, const Tensor& actual,
                                 const Tensor& expected,
                                 const std::function<double(std::int64_t)>& tolerance);

// In the L2 norm.
double relative_error(const Tensor& actual, const Tensor& expected);

testing::AssertionResult matches_reference(const Problem& problem);

// Whether each element is within `tolerance` of `value`. A NaN matches a NaN.
testing::AssertionResult is_all(const Tensor& tensor, double value, double tolerance = 0);

testing::AssertionResult same_bits(const Tensor& a, const Tensor& b);
testing::AssertionResult same_bits(const Outputs& a, const Outputs& b);

}  // namespace flexattn::test
