// Queries, keys and values in float64.

#include <gtest/gtest.h>

#include <numeric>

#include "support/errors.h"
#include "support/problem.h"

namespace flexattn::test {
namespace {

TEST(Float64, KeepsEveryBitAndHasGradientsThatMatchDifferences) {
  Problem problem(DType::f64, {1, 2, 1, 5, 7, 3},
                  {.score_mod = ScoreMod::parse("2 * tanh(score) + (kv - q) / 4"),
                   .dropout = 0.25,
                   .dropout_seed = 5});
  AttentionOptions& options = problem.options;
  const Tensor out = Tensor::empty(DType::f64, problem.q.sizes());
  options.lse = Tensor::empty(DType::f64, {1, 2, 5});
  const Gradients gradients{.out = random_tensor(DType::f64, out.sizes(), 9),
                            .lse = random_tensor(DType::f64, options.lse.sizes(), 10),
                            .q = Tensor::empty(DType::f64, problem.q.sizes()),
                            .k = Tensor::empty(DType::f64, problem.k.sizes()),
                            .v = Tensor::empty(DType::f64, problem.v.sizes())};
  const auto dot = [](const Tensor& a, const Tensor& b) {
    const double* first = a.data_as<const double>();
    return std::inner_product(first, first + a.numel(), b.data_as<const double>(), 0.0);
  };
  const auto loss = [&] {
    attention(problem.q, problem.k, problem.v, out, options);
    return dot(out, gradients.out) + dot(options.lse, gradients.lse);
  };
  loss();
  attention_backward(problem.q, problem.k, problem.v, out, gradients, options);
  constexpr double kStep = 1e-6;
  for (const auto& [input, gradient] :
       {std::pair(problem.q, gradients.q), std::pair(problem.k, gradients.k),
        std::pair(problem.v, gradients.v)}) {
    for (std::int64_t i = 0; i < input.numel(); ++i) {
      double& value = input.data_as<double>()[i];
      value += kStep;
      const double above = loss();
      value -= 2 * kStep;
      const double below = loss();
      value += kStep;
      EXPECT_NEAR(gradient.data_as<double>()[i], (above - below) / (2 * kStep), 1e-8);
    }
  }
  EXPECT_EQ(make_plan(problem, {}).backend(), Backend::reference);
}

TEST(Float64, GoesWithNoOtherDTypeOrBackend) {
  Problem problem(DType::f64, {.q_len = 2, .kv_len = 2});
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"do not take f64"},
                         [&] { make_plan(problem, {.backend = Backend::cpu}); }));
  problem.v = problem.v.to(DType::f32);
  EXPECT_TRUE(is_refused({"v must be f64"}, [&] { make_plan(problem, {}); }));
}

}  // namespace
}  // namespace flexattn::test
