// Rows whose keys all carry one huge bias, beside which a float32 lse loses the sum of the weights.

#include <gtest/gtest.h>

#include <cfloat>

#include "core/check.h"
#include "support/gradients.h"
#include "support/oracle.h"
#include "support/pools.h"

namespace flexattn::test {
namespace {

constexpr std::array kBiases = {-double{FLT_MAX}, -1e9, -1e7, -1e4, 1e6, double{FLT_MAX}};

// Left padding. Where Q = 0 the scores are the bias exactly, so plain softmax is that of no bias.
TEST(HugeBias, GradientsAreThoseOfPlainSoftmax) {
  for (const DType dtype : kDTypes) {
    const Problem plain(dtype, {.q_len = 64, .kv_len = 150}, {.mask_mod = masks::window(9, 140)});
    fill(plain.q.slice(2, 0, 9), 0);
    const GradientOracle oracle(plain, Loss(plain));
    for (const double bias : kBiases) {
      Problem padded = plain;
      padded.options.score_mod = scores::dense_bias(
          tabulate(DType::f32, {64, 150}, [&](const Dims& at) { return at[0] < 9 ? bias : 0; }));
      EXPECT_TRUE(oracle.accepts_every_target(padded)) << bias;
      EXPECT_TRUE(oracle.accepts(differentiate(padded, Loss(padded), reference().execution)));
    }
  }
}

// Keys of two kinds, whose scores differ by 1, and a sink that carries the bias too.
TEST(HugeBias, WithSinksAndTables) {
  for (const DType dtype : kDTypes) {
    const Captured bias(Tensor::zeros(DType::f32, {2}), "bias");
    const Problem problem(dtype, {2, 2, 1, 30, 270},
                          {.score_mod = ScoreMod::parse("score + bias[kv % 2]", {bias}),
                           .mask_mod = MaskMod::parse("(kv % 100 < 3) & (q != 4)"),
                           .sinks = Tensor::zeros(DType::f32, {2})});
    fill(problem.q, 0);
    for (const double offset : kBiases) {
      const double step = std::abs(offset) <= 1e7 ? 1 : 0;
      const auto move_to = [&](double base) {
        for (const Tensor& logits : {bias.values(), problem.options.sinks}) {
          logits.set({0}, base);
          logits.set({1}, base + step);
        }
      };
      move_to(0);
      const GradientOracle oracle(problem, Loss(problem));
      move_to(offset);
      EXPECT_TRUE(oracle.accepts_every_target(problem)) << offset;
    }
  }
}

// No mod is needed: one channel of Q and K does the same. Its products are exact.
TEST(HugeBias, FromTheProductsThemselves) {
  for (const double scale : {0x1p20, -0x1p20, 0x3p60}) {
    Problem problem = mean_position(DType::f32, {.q_len = 30, .kv_len = 200}, {.scale = scale});
    fill(problem.q.select(3, 0), 3);
    fill(problem.k.select(3, 0), 7);
    Loss loss(problem, false);
    fill(loss.d_out, 1);
    for (const Target& target : targets()) {
      EXPECT_TRUE(is_all(differentiate(problem, loss, target.execution).at("v"), 30.0 / 200, 1e-6))
          << scale << " on " << target.name;
    }
  }
}

TEST(HugeBias, BitsDoNotDependOnTheThreads) {
  const Problem problem(DType::bf16, {1, 2, 1, 600, 400, 4},
                        {.score_mod = ScoreMod::parse("score - 1e5 * (q % 97 == 3)")});
  const Loss loss(problem);
  for (const Target& target : cpu_targets()) {
    Execution execution = target.execution;
    execution.threads = 1;
    const NamedGradients alone = differentiate(problem, loss, execution);
    SerialPool many(13);
    execution.threads = 0;
    execution.pool = &many;
    EXPECT_TRUE(same_bits(differentiate(problem, loss, execution), alone)) << target.name;
  }
}

// The parts have unequal numbers of keys, which their float32 lse would not tell.
TEST(HugeBias, SplitKeysKeepTheirWeights) {
  on_every_target([](DType dtype, const Execution& execution) {
    for (const double bias : kBiases) {
      const Tensor biases = tabulate(DType::f32, {1}, [&](const Dims& /*at*/) { return bias; });
      Problem problem = mean_position(dtype, {.q_len = 2, .kv_len = 4200, .qk_dim = 1},
                                      {.score_mod = scores::dense_bias(biases.expand({2, 4200}))});
      fill(problem.v, 0);
      fill(problem.v.slice(2, 0, 420), 1);
      EXPECT_TRUE(is_all(run(problem, execution).out, 0.1, 1e-6)) << bias;
    }
  });
}

}  // namespace
}  // namespace flexattn::test
