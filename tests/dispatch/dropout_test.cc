// Dropout. The differential test draws it too.

#include <cmath>
#include <tuple>

#include "dispatch/ragged_batch.h"
#include "support/errors.h"
#include "support/gradients.h"
#include "support/same_bits.h"

namespace flexattn::test {
namespace {

// With Q = 0 and V the identity, the output is each pair's factor over the number of keys.
Tensor factors(const Shape& shape, AttentionOptions options, const Execution& execution = {}) {
  Problem problem(DType::f32,
                  {shape.batch, shape.heads, 1, shape.q_len, shape.kv_len, 1, shape.kv_len},
                  std::move(options));
  fill(problem.q, 0);
  problem.v = tabulate(DType::f32, problem.v.sizes(),
                       [&](const Dims& i) { return i[2] == i[3] ? shape.kv_len : 0; });
  return run(problem, execution).out;
}

TEST(Dropout, KeepsEachPairAloneAtItsRate) {
  constexpr Int kSide = 128;
  const Shape shape{2, 2, 1, kSide, kSide};
  for (const double chance : {0.1, 0.5}) {
    const Tensor first = factors(shape, {.dropout = chance, .dropout_seed = 7});
    const Tensor second = factors(shape, {.dropout = chance, .dropout_seed = 8});
    const std::span a(first.data_as<const float>(), first.numel());
    const std::span b(second.data_as<const float>(), second.numel());
    // The mean and the correlations, each in its standard deviations.
    const auto standard = [&](float factor) {
      return ((factor == 0 ? 1 : 0) - chance) / std::sqrt(chance * (1 - chance));
    };
    const auto deviations = [&](const auto& term) {
      double sum = 0;
      for (std::size_t i = 0; i < a.size(); ++i) {
        sum += standard(a[i]) * term(i);
      }
      return std::abs(sum) / std::sqrt(static_cast<double>(a.size()));
    };
    EXPECT_LT(deviations([](std::size_t) { return 1; }), 4);
    EXPECT_LT(deviations([&](std::size_t i) { return standard(b[i]); }), 4);
    for (const Int lag :
         {Int{1}, Int{2}, Int{16}, kSide - 1, kSide, kSide + 1, kSide * kSide, 2 * kSide * kSide}) {
      EXPECT_LT(deviations([&](std::size_t i) { return standard(a[(i + lag) % a.size()]); }), 5.5)
          << lag;
    }
    for (const float factor : a) {
      ASSERT_TRUE(factor == 0 || std::abs(factor * (1 - chance) - 1) < 1e-6) << factor;
    }
  }
}

TEST(Dropout, DependsOnPositionsAndNotOnTheCall) {
  const Tensor whole = factors({1, 3, 1, 80, 64}, {.dropout = 0.5, .dropout_seed = 1});
  const Tensor part = factors(
      {1, 1, 1, 2, 32},
      {.q_offset = 70, .kv_offset = 9, .head_offset = 2, .dropout = 0.5, .dropout_seed = 1});
  EXPECT_TRUE(compare("factors", part, whole.slice(1, 2, 3).slice(2, 70, 72).slice(3, 9, 41),
                      [](Int) { return 1e-6; }));
}

TEST(Dropout, MatchesTheReferenceForwardAndBackward) {
  for (const DType dtype : kDTypes) {
    for (const Shape& shape : {Shape{2, 4, 2, 1, 700, 8}, Shape{1, 2, 1, 75, 140, 8}}) {
      const Problem problem(
          dtype, shape,
          {.score_mod = ScoreMod::parse("score + t[h, kv % 9]",
                                        {Captured(random_tensor(DType::f32, {4, 9}, 1), "t")}),
           .mask_mod = MaskMod::parse("(kv <= q + 60) | (kv % 50 < 9)"),
           .sinks = random_tensor(DType::f32, {shape.heads}, 2),
           .dropout = 0.3,
           .dropout_seed = ~std::uint64_t{0}});
      const Oracle oracle(problem);
      EXPECT_TRUE(oracle.accepts_every_target(problem));
      for (const Target& target : cpu_targets()) {
        expect_right_on_one_thread_and_on(16, problem, oracle, target.execution);
      }
      EXPECT_TRUE(gradients_match_reference(problem));
    }
  }
}

TEST(Dropout, GoesWithPagesAndTrees) {
  for (const auto& [dtype, storage, tolerance] : {std::tuple(DType::f32, DType::f32, 1e-5),
                                                  {DType::f16, DType::f16, 4e-3},
                                                  {DType::f16, DType::i8, 2e-2}}) {
    Batch batch({dtype, storage}, {{5, 300}, {70, 90}}, {.dropout = 0.25, .dropout_seed = 3});
    for (Sequence& sequence : batch.sequences) {
      for (Int token = 0; token < sequence.q_len; ++token) {
        sequence.parents.push_back(token / 2 - 1);
      }
    }
    const Call call(batch);
    const Outputs expected = call.run(reference().execution);
    for (const Target& target : targets()) {
      EXPECT_TRUE(compare(target.name, call.run(target.execution).out, expected.out,
                          [limit = tolerance](Int) { return limit; }));
    }
  }
}

TEST(Dropout, EachRunOfAPlanMayHaveItsOwnSeed) {
  for (const Target& target : targets()) {
    Problem problem(DType::f32, {.q_len = 9, .kv_len = 30}, {.dropout = 0.5, .dropout_seed = 1});
    const Plan plan = make_plan(problem, target.execution);
    EXPECT_TRUE(Oracle(problem).accepts(run(plan, problem)));
    problem.options.dropout_seed = 0;
    EXPECT_FALSE(Oracle(problem).accepts(run(plan, problem)));
    EXPECT_TRUE(Oracle(problem).accepts(run(plan, problem, {.dropout_seed = 0})));
  }
}

TEST(Dropout, IsFromZeroToOne) {
  for (const Target& target : targets()) {
    EXPECT_TRUE(is_all(factors({1, 1, 1, 40, 40}, {.dropout = 1}, target.execution), 0));
  }
  for (const double chance : {-0.1, 1.5, kNan}) {
    EXPECT_TRUE(is_refused({"dropout"}, [&] { factors({1, 1, 1, 1, 1}, {.dropout = chance}); }));
  }
}

}  // namespace
}  // namespace flexattn::test
