// Inputs whose right result is known without the reference, which is tested here too.

#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "support/oracle.h"

namespace flexattn::test {
namespace {

// One count for the kernels of few queries, and one for those of many.
constexpr std::array<std::int64_t, 2> kQueryCounts = {3, 70};

// The relative error allowed where Q = 0: the library's bound, with every score zero.
double slack(DType dtype) {
  return dtype == DType::f32 ? 32 * 0x1p-24 : dtype == DType::f16 ? 4 * 0x1p-11 : 4 * 0x1p-8;
}

testing::AssertionResult is_near(const Tensor& tensor, double value, DType dtype) {
  return is_all(tensor, value, slack(dtype) * std::abs(value));
}

void expect_empty(const Outputs& rows) {
  EXPECT_TRUE(is_all(rows.out, 0));
  EXPECT_TRUE(is_all(rows.lse, -kInf));
  EXPECT_TRUE(is_all(rows.max_scores, -kInf));
}

TEST(Values, LseIsANaturalLogarithm) {
  on_every_target([](DType dtype, const Execution& execution) {
    for (const std::int64_t q_len : kQueryCounts) {
      const Outputs got = run(mean_position(dtype, {.q_len = q_len, .kv_len = 128}), execution);
      EXPECT_TRUE(is_all(got.lse, 4.852, slack(dtype) / 4 + 1e-4));
      EXPECT_TRUE(is_near(got.out, 63.5, dtype));
      EXPECT_TRUE(is_all(got.max_scores, 0));
    }
  });
}

TEST(Values, TheMaskFollowsTheScoreMod) {
  on_every_target([](DType dtype, const Execution& execution) {
    Problem problem =
        mean_position(dtype, {.q_len = 1, .kv_len = 2},
                      {.score_mod = scores::softcap(1), .mask_mod = MaskMod::parse("kv != 1")});
    fill(problem.v.select(2, 1), 100);
    EXPECT_TRUE(is_all(run(problem, execution).out, 0));
  });
}

TEST(Values, TheScalePrecedesTheScoreMod) {
  on_every_target([](DType dtype, const Execution& execution) {
    Problem problem(dtype, {.q_len = 1, .kv_len = 1, .qk_dim = 16, .v_dim = 4},
                    {.score_mod = ScoreMod::parse("score * score + 1")});
    fill(problem.q, 1);
    fill(problem.k, 1);
    EXPECT_TRUE(is_near(run(problem, execution).max_scores, 17, DType::f32));
    problem.options.scale = 0.5;
    EXPECT_TRUE(is_near(run(problem, execution).max_scores, 65, DType::f32));
  });
}

TEST(Values, OneQueryIsAtPositionZeroUnlessItIsOffset) {
  on_every_target([](DType dtype, const Execution& execution) {
    Problem problem =
        mean_position(dtype, {.q_len = 1, .kv_len = 4}, {.mask_mod = masks::causal()});
    EXPECT_TRUE(is_all(run(problem, execution).out, 0));
    problem.options.q_offset = 3;
    EXPECT_TRUE(is_near(run(problem, execution).out, 1.5, dtype));
    problem.options.kv_offset = 2;
    EXPECT_TRUE(is_near(run(problem, execution).out, 0.5, dtype));
  });
}

TEST(Values, ModsSeeEveryOffset) {
  on_every_target([](DType dtype, const Execution& execution) {
    const Problem problem =
        mean_position(dtype, {2, 4, 2, 3, 1},
                      {.score_mod = ScoreMod::parse("1000 * b + 100 * h + 10 * q + kv"),
                       .q_offset = 2,
                       .q_offsets = integers({4, 1}),
                       .kv_offset = 7,
                       .head_offset = 4});
    const Tensor scores = run(problem, execution).max_scores;
    EXPECT_NEAR(scores.get({0, 0, 0}), 467, 0.01);
    EXPECT_NEAR(scores.get({1, 3, 2}), 1757, 0.01);
  });
}

TEST(Values, AWindowIncludesTheCurrentKey) {
  on_every_target([](DType dtype, const Execution& execution) {
    const Problem problem =
        mean_position(dtype, {.q_len = 4, .kv_len = 4}, {.mask_mod = masks::sliding_window(2)});
    EXPECT_TRUE(is_near(run(problem, execution).out.select(2, 3), 2.5, dtype));
  });
}

TEST(Values, FirstTilesWhollyHiddenByTheScoreMod) {
  const ScoreMod last_ten([](auto score, auto /*b*/, auto /*h*/, auto /*q*/, auto kv) {
    return where(kv >= 630, score, -kInf);
  });
  on_every_target([&](DType dtype, const Execution& execution) {
    for (const std::int64_t q_len : {1, 640}) {
      const Problem problem(dtype, {.q_len = q_len, .kv_len = 640, .qk_dim = 4},
                            {.score_mod = last_ten});
      for (const Tensor& input : {problem.q, problem.k, problem.v}) {
        fill(input, 1);
      }
      EXPECT_TRUE(is_near(run(problem, execution).out, 1, dtype));
    }
  });
}

TEST(Values, EmptyRowsAreZeroWhateverTheQueryHolds) {
  const MaskMod odd_rows = MaskMod::parse("q % 2 == 1");
  const ScoreMod hide_all([](auto... /*arguments*/) { return -kInf; });
  on_every_target([&](DType dtype, const Execution& execution) {
    const Shape three = {.q_len = 3, .kv_len = 3};
    expect_empty(run(Problem(dtype, three, {.mask_mod = MaskMod::parse("kv < 0")}), execution));
    expect_empty(run(Problem(dtype, three, {.score_mod = hide_all}), execution));

    const Problem at_end(dtype, {.q_len = 2, .kv_len = 1},
                         {.mask_mod = masks::causal(), .q_offset = -1});
    const Outputs aligned = run(at_end, execution);
    expect_empty(aligned.slice(2, 0, 1));
    EXPECT_TRUE(Oracle(at_end).accepts(aligned));

    for (const auto& [q_len, kv_len] : {std::pair(3, 5000), {70, 140}}) {
      Problem problem(dtype, {.q_len = q_len, .kv_len = kv_len, .qk_dim = 4},
                      {.mask_mod = odd_rows});
      fill(problem.q.select(2, 0), kNan);
      fill(problem.q.select(2, 2), kInf);
      const Outputs got = run(problem, execution);
      expect_empty(got.slice(2, 0, 1));
      expect_empty(got.slice(2, 2, 3));
      problem.options.sinks = std::vector{-2.5F};
      const Outputs sunk = run(problem, execution).slice(2, 0, 1);
      EXPECT_TRUE(is_all(sunk.out, 0));
      EXPECT_TRUE(is_near(sunk.lse, -2.5, DType::f32));
    }
  });
}

TEST(Values, ANanQueryGivesNanInItsOwnRowAlone) {
  const std::vector<AttentionOptions> variants = {
      {},
      {.score_mod = scores::softcap(5), .mask_mod = masks::causal()},
      {.sinks = std::vector{1.0F, 2.0F}}};
  on_every_target([&](DType dtype, const Execution& execution) {
    for (const auto& [q_len, kv_len] : {std::pair(3, 3), {2, 5000}, {70, 140}}) {
      for (const AttentionOptions& options : variants) {
        Problem problem(dtype, {.heads = 2, .q_len = q_len, .kv_len = kv_len, .qk_dim = 4},
                        options);
        const Outputs clean = run(problem, execution);
        problem.q.set({0, 1, 1, 2}, kNan);
        const Outputs got = run(problem, execution);
        const Outputs row = got.slice(1, 1, 2).slice(2, 1, 2);
        EXPECT_TRUE(is_all(row.out, kNan));
        EXPECT_TRUE(is_all(row.lse, kNan));
        EXPECT_TRUE(same_bits(got.slice(1, 0, 1), clean.slice(1, 0, 1)));
        EXPECT_TRUE(same_bits(got.slice(2, 0, 1), clean.slice(2, 0, 1)));
        EXPECT_TRUE(same_bits(got.slice(2, 2, q_len), clean.slice(2, 2, q_len)));
        fill(problem.q, kNan);
        EXPECT_TRUE(is_all(run(problem, execution).out, kNan));
      }
    }
  });
}

TEST(Values, EmptyTensors) {
  on_every_target([](DType dtype, const Execution& execution) {
    for (const Shape& shape :
         {Shape{1, 2, 1, 0, 5}, Shape{0, 2, 1, 3, 5}, Shape{1, 0, 1, 3, 5}, Shape{1, 2, 1, 0, 0}}) {
      const Problem problem(dtype, shape, {.mask_mod = masks::causal()});
      EXPECT_EQ(run(problem, execution).out.numel(), 0);
    }
    for (const std::int64_t q_len : kQueryCounts) {
      expect_empty(run(Problem(dtype, {.q_len = q_len}), execution));
      expect_empty(run(Problem(dtype, {.q_len = q_len}, {.mask_mod = masks::causal()}), execution));
      // An empty dot product is 0, although the default scale is then infinite.
      const Shape no_qk = {.q_len = q_len, .kv_len = 4, .qk_dim = 0, .v_dim = 3};
      EXPECT_TRUE(is_near(run(mean_position(dtype, no_qk), execution).out, 1.5, dtype));
      const Shape no_v = {.q_len = q_len, .kv_len = 4, .v_dim = 0};
      EXPECT_TRUE(is_near(run(mean_position(dtype, no_v), execution).lse, std::log(4), dtype));
    }
  });
}

// 200 visible keys of value 1 lie at the two ends, with whole parts hidden between them, and the
// sink weighs as much as all of them.
TEST(Values, ASinkCountsOnceHoweverTheKeysAreSplit) {
  on_every_target([](DType dtype, const Execution& execution) {
    for (const std::int64_t q_len : kQueryCounts) {
      Problem problem =
          mean_position(dtype, {.heads = 2, .q_len = q_len, .kv_len = 12000, .qk_dim = 2},
                        {.mask_mod = MaskMod::parse("(kv < 100) | (kv >= 11900)"),
                         .sinks = std::vector{std::log(200.0), -kInf}});
      fill(problem.v, 1);
      const Outputs got = run(problem, execution);
      EXPECT_TRUE(is_near(got.out.select(1, 0), 0.5, dtype));
      EXPECT_TRUE(is_near(got.lse.select(1, 0), std::log(400), dtype));
      EXPECT_TRUE(is_near(got.out.select(1, 1), 1, dtype));
      EXPECT_TRUE(is_near(got.lse.select(1, 1), std::log(200), dtype));
      EXPECT_TRUE(is_all(got.max_scores, 0));
    }
  });
}

TEST(Values, SlotsPastALengthAreNeverUsed) {
  const std::vector<std::int64_t> lengths = {64, 1, 3, 0, 127};
  on_every_target([&](DType dtype, const Execution& execution) {
    for (const std::int64_t q_len : kQueryCounts) {
      const Problem problem(dtype, {5, 2, 1, q_len, 128, 7}, {.kv_lens = integers(lengths)});
      for (std::int64_t b = 0; b < 5; ++b) {
        poison(problem.k.select(0, b).slice(1, lengths[b], 128));
        poison(problem.v.select(0, b).slice(1, lengths[b], 128));
      }
      const Outputs got = run(problem, execution);
      for (std::int64_t b = 0; b < 5; ++b) {
        Problem alone(dtype, {});
        alone.q = problem.q.slice(0, b, b + 1);
        alone.k = guarded_copy(problem.k.slice(0, b, b + 1).slice(2, 0, lengths[b]), dtype);
        alone.v = guarded_copy(problem.v.slice(0, b, b + 1).slice(2, 0, lengths[b]), dtype);
        EXPECT_TRUE(is_all(got.out.select(0, b), 0, 10));
        EXPECT_TRUE(same_bits(got.slice(0, b, b + 1), run(alone, execution))) << "entry " << b;
      }
    }
  });
}

// Adding a large negative number in place of selecting would let these through.
TEST(Values, HiddenKeysMayHaveAnyScoreAndAnyValue) {
  on_every_target([](DType dtype, const Execution& execution) {
    for (const std::int64_t q_len : kQueryCounts) {
      for (const double hidden_score : {kInf, kNan, 1e38}) {
        const Captured bias(
            tabulate(DType::f32, {41},
                     [&](const Dims& index) { return index[0] % 2 == 0 ? 0 : hidden_score; }),
            "bias");
        const Problem problem =
            mean_position(dtype, {.q_len = q_len, .kv_len = 41},
                          {.score_mod = ScoreMod::parse("score + bias[kv]", {bias}),
                           .mask_mod = MaskMod::parse("kv % 2 == 0")});
        fill(problem.v.slice(2, 1, 41, 4), dtype == DType::f16 ? 65504 : 3e38);
        fill(problem.v.slice(2, 3, 41, 4), hidden_score);
        EXPECT_TRUE(is_near(run(problem, execution).out, 20, dtype)) << hidden_score;
      }
    }
  });
}

// Kernels that take keys in pairs must not give the odd one's value a second weight of zero.
TEST(Values, AnInfiniteValueOfAnOddLastKeyStaysInfinite) {
  on_every_target([](DType dtype, const Execution& execution) {
    for (const std::int64_t q_len : kQueryCounts) {
      const Problem problem = mean_position(dtype, {.q_len = q_len, .kv_len = 5, .qk_dim = 80});
      fill(problem.v.select(2, 4), kInf);
      EXPECT_TRUE(is_all(run(problem, execution).out, kInf));
    }
  });
}

// The most negative float is how many models write "hidden". It is still a finite logit.
TEST(Values, BiasesAtTheEdgeOfFloat32) {
  on_every_target([](DType dtype, const Execution& execution) {
    for (const std::int64_t q_len : kQueryCounts) {
      const Tensor bias = tabulate(DType::f32, {q_len, 200}, [](const Dims& i) -> double {
        if (i[0] == 1) {
          return i[1] == 150 ? FLT_MAX : -FLT_MAX;
        }
        return i[0] == 0 || i[1] < 191 ? -FLT_MAX : 0;
      });
      const Outputs got = run(mean_position(dtype, {.q_len = q_len, .kv_len = 200},
                                            {.score_mod = scores::dense_bias(bias)}),
                              execution);
      EXPECT_TRUE(is_near(got.out.select(2, 0), 99.5, dtype));
      EXPECT_TRUE(is_near(got.lse.select(2, 0), -FLT_MAX, DType::f32));
      EXPECT_TRUE(is_near(got.out.select(2, 1), 150, dtype));
      EXPECT_TRUE(is_near(got.lse.select(2, 1), FLT_MAX, DType::f32));
      EXPECT_TRUE(is_near(got.out.slice(2, 2, q_len), 195, dtype));
    }
  });
}

// The gaps between scores are so large that the softmax picks one key.
TEST(Values, HugeScores) {
  on_every_target([](DType dtype, const Execution& execution) {
    for (const std::int64_t q_len : kQueryCounts) {
      for (const double scale : {1e3, 1e9, 1e30, -1e9}) {
        Problem problem =
            mean_position(dtype, {.q_len = q_len, .kv_len = 200, .qk_dim = 2}, {.scale = scale});
        fill(problem.q, 1);
        problem.k = tabulate(dtype, problem.k.sizes(), [](const Dims& i) { return i[2] + 3; });
        const Outputs got = run(problem, execution);
        EXPECT_TRUE(is_near(got.out, scale > 0 ? 199 : 0, dtype)) << scale;
        EXPECT_TRUE(is_all(got.lse, scale * (scale > 0 ? 404 : 6), std::abs(scale) * 1e-3))
            << scale;
      }
    }
  });
}

TEST(Values, AnyScaleAndAnySink) {
  for (const DType dtype : kDTypes) {
    for (const std::int64_t q_len : kQueryCounts) {
      Problem problem(dtype, {.heads = 3, .q_len = q_len, .kv_len = 140, .qk_dim = 8});
      for (const double scale : {0.0, -0.3, 1e-30, 40.0}) {
        problem.options = {.scale = scale};
        EXPECT_TRUE(matches_reference(problem)) << scale;
        problem.options = {.mask_mod = masks::causal(), .scale = scale, .q_offset = 70};
        EXPECT_TRUE(matches_reference(problem)) << scale;
      }
      problem.options = {.sinks = std::vector{-200.0F, 30.0F, 200.0F}};
      EXPECT_TRUE(matches_reference(problem));
    }
  }
}

TEST(Values, LargeAndTinyValuesKeepTheirPrecision) {
  for (const DType dtype : kDTypes) {
    for (const std::int64_t q_len : kQueryCounts) {
      Problem problem(dtype, {.q_len = q_len, .kv_len = 140});
      for (const int sign : {1, -1}) {
        const double size = dtype == DType::f16 ? std::ldexp(sign > 0 ? 1 : 0.01, 14 * sign)
                                                : std::ldexp(1, 80 * sign);
        problem.v = random_tensor(dtype, problem.v.sizes(), 1, size);
        EXPECT_TRUE(matches_reference(problem)) << size;
      }
    }
  }
}

TEST(Values, AWeightJustAboveTheCutOffCounts) {
  const ScoreMod bias = ScoreMod::parse("score - 85.9 * kv");  // e^-85.9 is 1.05 * 2^-124.
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const std::int64_t q_len : kQueryCounts) {
      Problem problem = mean_position(dtype, {.q_len = q_len, .kv_len = 2}, {.score_mod = bias});
      fill(problem.v.select(2, 1), 0x1p124);
      for (const Target& target : cpu_targets()) {
        EXPECT_TRUE(is_all(run(problem, target.execution).out, std::exp(-85.9) * 0x1p124, 0.01))
            << target.name;
      }
    }
  }
}

// Truncation would stay within the error bound, yet bias every output towards zero.
TEST(Values, NarrowOutputsAreTheFloat32OutputsRoundedToNearest) {
  on_every_target([](DType dtype, const Execution& execution) {
    for (const std::int64_t q_len : kQueryCounts) {
      Problem problem(dtype, {.q_len = q_len, .kv_len = 9, .v_dim = 21});
      const Tensor narrow = run(problem, execution).out;
      problem.out_dtype = DType::f32;
      EXPECT_TRUE(same_bits(narrow, run(problem, execution).out.to(dtype)));
    }
  });
}

// Equal terms round the same way every time, which is the worst case for a long float32 sum.
TEST(Values, LongRowsOfEqualTermsStayWithinTheBound) {
  const ScoreMod creeping([](auto score, auto, auto, auto, auto kv) { return score + kv * 1e-5; });
  for (const std::int64_t q_len : {1, 65}) {
    for (const ScoreMod& mod : {ScoreMod(), creeping}) {
      const Problem problem(DType::f32, {1, 1, 1, q_len, 50000, 1}, {.score_mod = mod});
      fill(problem.q, 0);
      fill(problem.v, 0.1);
      EXPECT_TRUE(matches_reference(problem));
    }
  }
}

// On AMX the softmax's shift lags behind the largest score, and moves in some lanes alone.
TEST(Values, ScoresThatRiseAtAnotherRateInEachRow) {
  const ScoreMod rising(
      [](auto score, auto, auto, auto q, auto kv) { return score + kv * (q % 7 * 0.01 - 0.01); });
  for (const std::int64_t q_len : {7, 30, 70}) {
    EXPECT_TRUE(
        matches_reference(Problem(DType::bf16, {1, 1, 1, q_len, 1100, 40}, {.score_mod = rising})));
  }
}

TEST(Values, LargeHeadsOfEqualTermsStayWithinTheBound) {
  const Problem problem(DType::f32, {1, 1, 1, 65, 1, 576});
  fill(problem.q, 1);
  fill(problem.k, 1.3);
  EXPECT_TRUE(matches_reference(problem));
}

}  // namespace
}  // namespace flexattn::test
