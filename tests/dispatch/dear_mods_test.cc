// Mods and layouts that have paths of their own, so as not to be slow.

#include <gtest/gtest.h>

#include <cmath>

#include "core/check.h"
#include "support/same_bits.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

void expect_right(const Problem& problem) {
  const Oracle oracle(problem);
  EXPECT_TRUE(oracle.accepts_every_target(problem)) << to_string(problem.options.score_mod);
  for (const Target& target : cpu_targets()) {
    expect_right_on_one_thread_and_on(8, problem, oracle, target.execution);
  }
}

TEST(DearMods, FunctionsOfTheDistanceServeAllHeadsOfFewQueries) {
  const Captured bias(random_tensor(DType::f32, {6, 32}, 1), "bias");
  for (const char* text : {"score + bias[h, where(abs(q - kv) < 8, abs(q - kv), min(8 + "
                           "int(log(max(abs(q - kv), 1) / 8) * 2.885), 15))]",
                           "score + (h + 1) * sin(double(q - kv) / 7) + ((q - kv) * "
                           "6364136223846793005 >> 20) % 3 * 0.5 + (log(abs(q - kv)) > 3)"}) {
    for (const Shape& shape :
         {Shape{2, 6, 2, 1, 300, 4}, Shape{1, 6, 2, 3, 140, 4}, Shape{1, 6, 1, 13, 140, 4},
          Shape{1, 2, 1, 64, 140, 4}, Shape{1, 2, 2, 50, 140, 4}}) {
      expect_right(Problem(DType::f32, shape,
                           {.score_mod = ScoreMod::parse(text, {bias}),
                            .mask_mod = MaskMod::parse("int(sqrt(abs(q - kv + 1) * 9)) % 4 != 0"),
                            .q_offset = shape.kv_len - shape.q_len,
                            .kv_offset = 3}));
    }
  }
}

// Differences that are powers of 2 and 10 lie on the edges of the buckets.
TEST(DearMods, ApproximateFunctionsNeverChangeABucket) {
  const auto power = [](const Dims& i) {
    return i[0] == 0
               ? 0
               : std::pow(i[0] % 2 == 0 ? 2 : 10, i[0] / 4) + static_cast<double>(i[0] / 2 % 2);
  };
  for (const DType dtype : {DType::f32, DType::i64, DType::f64}) {
    const Captured t(tabulate(dtype, {40}, power), "t");
    for (const char* bucket :
         {"int(log2(abs(t[q] - t[kv]) + 1))",
          "int(log(max(abs(t[q] - t[kv]), 1)) / 2.302585092994046)",
          "int(min(5 - log1p(abs(t[q] - t[kv])) * 1.4426950408889634, 3))",
          "int(floor(abs(t[q] - t[kv]) ** 0.5))", "(exp(-abs(t[q] - t[kv])) < 0.36787944117144233)",
          "int(4 * atan2(t[q], t[kv]) / 3.141592653589793)",
          "int((t[q] - t[kv]) // 0.1 + (t[q] - t[kv]) % -2.5)",
          "int(t[int((t[q] - t[kv]) * 1e9) % 40])"}) {
      for (const Int q_len : {1, 40}) {
        const ScoreMod mod = ScoreMod::parse(concat("score + ", bucket, " % 3"), {t});
        EXPECT_TRUE(matches_reference(
            Problem(DType::f32, {.q_len = q_len, .kv_len = 40, .qk_dim = 4}, {.score_mod = mod})))
            << bucket << " of " << to_string(dtype);
      }
    }
  }
}

// Each of these is a whole number, which a result that is one rounding too low would miss.
TEST(DearMods, FunctionsOfFloat64AreExactWhereTheyCanBe) {
  const Captured t(tabulate(DType::f64, {40}, [](const Dims& i) { return i[0] + 1; }), "t");
  for (const char* whole :
       {"log2(exp2(t[q] - t[kv]))", "2 ** (t[q] + t[kv]) / exp2(t[q] + t[kv])",
        "(t[q] * t[kv]) ** 3", "(t[q] * t[q] * t[kv] * t[kv]) ** 1.5", "(-t[q]) ** (t[kv] % 9)",
        "exp2(-t[q]) ** -1", "hypot(t[q] * t[q] - t[kv] * t[kv], 2 * t[q] * t[kv])"}) {
    const ScoreMod mod =
        ScoreMod::parse(concat("score + (floor(", whole, ") != ", whole, ") * (kv % 2)"), {t});
    const Problem problem(DType::f32, {.q_len = 40, .kv_len = 40, .qk_dim = 4}, {.score_mod = mod});
    EXPECT_TRUE(matches_reference(problem)) << whole;
  }
}

TEST(DearMods, KeysAndValuesMayLieDimensionByDimension) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::i8}) {
    for (const auto& [q_len, dim] :
         {std::pair<Int, Int>{1, 7}, {1, 32}, {1, 80}, {30, 7}, {30, 129}}) {
      Problem problem(DType::bf16, {1, 4, 2, q_len, 150, dim});
      const auto turned = [&](std::uint64_t seed) {
        return random_tensor(dtype, {1, 2, problem.q.size(3), 150}, seed,
                             dtype == DType::i8 ? 3 : 1)
            .transpose(2, 3);
      };
      problem.k = turned(1);
      problem.v = turned(2);
      if (dtype == DType::i8) {
        problem.options.k_scales = problem.options.v_scales =
            Tensor(std::vector{0.5F}).view({1, 1, 1}).expand({1, 2, 150});
      }
      EXPECT_TRUE(matches_reference(problem));
    }
  }
}

TEST(DearMods, ExplainNamesTheStepsThatHaveNoVectorForm) {
  const Captured t(random_tensor(DType::f64, {80}, 1), "t");
  const auto explained = [&](const char* text) {
    return make_plan(Problem(DType::f32, {.q_len = 80, .kv_len = 80},
                             {.score_mod = ScoreMod::parse(text, {t})}),
                     {})
        .explain();
  };
  EXPECT_NE(explained("score + erfc(t[q] - t[kv])").find("slow step in the score mod: erfc"),
            std::string::npos);
  EXPECT_NE(explained("score + (q % 3) ** (kv % 2)").find("slow step in the score mod: pow"),
            std::string::npos);
  EXPECT_EQ(explained("score + int(log(1 + abs(t[q] - t[kv]))) + erfc(t[q])").find("slow"),
            std::string::npos);
}

}  // namespace
}  // namespace flexattn::test
