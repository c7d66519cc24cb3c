#pragma once

// NaN and infinity in keys, and huge biases on whole rows, for any problem.

#include <gtest/gtest.h>

#include "flexattn/flexattn.h"
#include "support/random.h"

namespace flexattn::test {

// From this size on, the scores of `with_huge_rows` are exact in float32.
inline constexpr double kLeastHugeBias = 9000;

// `mod`, but for the queries at some positions, all of whose keys get a huge bias from a table.
ScoreMod with_huge_rows(const ScoreMod& mod, Random& random);

// Sets a few seeded elements or rows of `tensor` to `value`. The same seed picks the same ones.
void spoil(const Tensor& tensor, double value, std::uint64_t seed);

// The inputs of `spoilt` differ from those of `clean` in places. `reach` is the reference's result
// with NaN in those places, and so is NaN wherever they matter. Elsewhere the bits must be the
// same. With `must_show`, nothing that they reach may be finite.
testing::AssertionResult differs_only_within(const Tensor& reach, const Tensor& spoilt,
                                             const Tensor& clean, bool must_show);

std::int64_t count_nans(const Tensor& tensor);

}  // namespace flexattn::test
