#include "support/extremes.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "core/check.h"
#include "support/problem.h"

namespace flexattn::test {

ScoreMod with_huge_rows(const ScoreMod& mod, Random& random) {
  const std::int64_t period = random.pick({1, 2, 5, 37});
  const Captured biases(tabulate(random.pick({DType::f32, DType::f64}), {period},
                                 [&](const Dims& at) {
                                   const auto bias =
                                       random.pick<double>({-FLT_MAX, -FLT_MAX, -1e9, -1e9, -1e7,
                                                            -1e6, -1e4, 1e5, 1e9, FLT_MAX});
                                   return at[0] == 0 || random.one_in(3) ? bias : 0;
                                 }),
                        "huge");
  return [&](const Expr& score, const Expr& b, const Expr& h, const Expr& q, const Expr& kv) {
    // The largest biases swallow the score in float64 too. The others are given scores that they
    // cannot round, but with the slope of the true ones.
    const Expr bias = biases(q % period);
    const Expr exact = where(abs(bias) <= 1e7, kv % 3, 0) + (score - stop_gradient(score));
    return where(bias != 0, bias + where(abs(bias) > 1e30, score, exact),
                 mod.defined() ? mod(score, b, h, q, kv) : score);
  };
}

void spoil(const Tensor& tensor, double value, std::uint64_t seed) {
  Random random(seed);
  for (std::int64_t left = tensor.numel() > 0 ? random.between(1, 3) : 0; left > 0; --left) {
    Tensor part = tensor;
    for (const int rank = random.one_in(2) ? 1 : 0; part.rank() > rank;) {
      part = part.select(0, random.between(0, part.size(0) - 1));
    }
    fill(part, value);
  }
}

testing::AssertionResult differs_only_within(const Tensor& reach, const Tensor& spoilt,
                                             const Tensor& clean, bool must_show) {
  const Tensor wide[] = {reach.to(DType::f32), spoilt.to(DType::f32), clean.to(DType::f32)};
  const auto* marks = wide[0].data_as<const float>();
  const auto* values = wide[1].data_as<const float>();
  const auto* expected = wide[2].data_as<const float>();
  for (std::int64_t i = 0, count = reach.numel(); i < count; ++i) {
    if (std::isnan(marks[i]) && must_show && std::isfinite(values[i])) {
      return testing::AssertionFailure() << concat("element ", i, " of ", reach.sizes(),
                                                   " sees a spoilt input, but is ", values[i]);
    }
    if (!std::isnan(marks[i]) &&
        std::bit_cast<std::uint32_t>(values[i]) != std::bit_cast<std::uint32_t>(expected[i])) {
      return testing::AssertionFailure()
             << concat("element ", i, " of ", reach.sizes(), " sees no spoilt input, but is ",
                       values[i], ", not ", expected[i]);
    }
  }
  return testing::AssertionSuccess();
}

std::int64_t count_nans(const Tensor& tensor) {
  const Tensor wide = tensor.to(DType::f32);
  return std::ranges::count_if(std::span(wide.data_as<const float>(), wide.numel()),
                               [](float value) { return std::isnan(value); });
}

}  // namespace flexattn::test
