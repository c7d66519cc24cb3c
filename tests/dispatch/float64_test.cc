// Queries, keys and values in float64.

#include <gtest/gtest.h>

#include <cmath>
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

TEST(Float64, AScoreModKeepsEveryBitOfItsConstants) {
  double third = 0.3;
  const Captured gain(Tensor(&third, {1}), "gain");
  const ScoreMod shifted = [](auto score, auto, auto, auto q, auto kv) {
    return score + 0.1 * (kv - q + 3);
  };
  using Expected = double (*)(double);
  const std::vector<std::pair<ScoreMod, Expected>> mods = {
      {ScoreMod::parse("score * 0.7"), [](double s) { return s * 0.7; }},
      {ScoreMod::parse("score * 1.0000000001 * 1e60"),
       [](double s) { return s * 1.0000000001e60; }},
      {ScoreMod::parse("score * (gain[h] * 0.1)", {gain}), [](double s) { return s * 0.03; }},
      {ScoreMod::parse("gain[h] / 7", {gain}), [](double) { return 0.3 / 7; }},
      {ScoreMod::parse("where(score < 0.6000000001, 0.1, 0.2)"), [](double) { return 0.1; }},
      {scores::softcap(0.7), [](double s) { return 0.7 * std::tanh(s / 0.7); }},
      {compose(compose(shifted, scores::softcap(0.7)), shifted),
       [](double s) { return 0.7 * std::tanh((s + 0.3) / 0.7) + 0.3; }}};
  double score = 0.6;
  double one = 1;
  const Tensor q(&score, {1, 1, 1, 1});
  const Tensor k(&one, {1, 1, 1, 1});
  const Tensor lse = Tensor::empty(DType::f64, {1, 1, 1});
  for (const auto& [mod, expected] : mods) {
    attention(q, k, k, Tensor::empty(DType::f64, q.sizes()), {.score_mod = mod, .lse = lse});
    EXPECT_NEAR(*lse.data_as<double>() / expected(score), 1, 1e-15) << to_string(mod);
  }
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
