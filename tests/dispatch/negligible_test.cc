// Tiles that a score mod makes too light to matter are left out, and no others.

#include <cmath>

#include "core/check.h"
#include "dispatch/cached.h"
#include "support/errors.h"
#include "support/gradients.h"
#include "support/oracle.h"
#include "support/pools.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

constexpr Int kTile = 128;
constexpr Int kKeys = 6 * kTile - 20;
constexpr Shape kShape{1, 2, 1, 100, kKeys, 16, 6};

// With these values, column t of the output is the weight of tile t.
void weigh_tiles(Problem& problem) {
  problem.v = tabulate(problem.v.dtype(), problem.v.sizes(),
                       [](const Dims& at) { return at[2] / kTile == at[3] ? 1 : 0; });
}

// The last 100 of kKeys tokens.
Problem chunk(const std::string& score, const char* mask = "q >= kv", DType dtype = DType::f32) {
  const std::vector<Captured> tables = {
      Captured(std::vector<float>{0.125F, 0.2F}, "slopes"),
      Captured(tabulate(DType::f32, {kKeys}, [](const Dims& at) { return -0.125 * at[0]; }), "c"),
      Captured(tabulate(DType::bf16, {kKeys}, [](const Dims& at) { return -0.125 * at[0]; }), "t")};
  AttentionOptions options{.score_mod = ScoreMod::parse(score, tables), .q_offset = kKeys - 100};
  if (mask != nullptr) {
    options.mask_mod = MaskMod::parse(mask);
  }
  Problem problem(dtype, kShape, options);
  weigh_tiles(problem);
  return problem;
}

const char* const kAlibi = "score + slopes[h] * (kv - q)";

// How many tiles of all rows were left out. Everything else must be right.
Int count_left_out(const Tensor& out, const Tensor& expected) {
  Int count = 0;
  for (Int head = 0; head < kShape.heads; ++head) {
    for (Int token = 0; token < kShape.q_len; ++token) {
      double lost = 0;
      for (Int tile = 0; tile < kShape.v_dim; ++tile) {
        const double got = out.get({0, head, token, tile});
        const double want = expected.get({0, head, token, tile});
        lost += got == 0 ? want : 0;
        count += got == 0 && want > 0x1p-100 ? 1 : 0;
        EXPECT_NEAR(got, want, got == 0 ? 0x1p-24 : 1e-3 * want + 0x1p-100);
      }
      EXPECT_LT(lost, 0x1p-24);
    }
  }
  return count;
}

Int count_left_out(const Problem& problem) {
  const Tensor expected = run(problem, reference().execution).out;
  Int least = std::numeric_limits<Int>::max();
  for (const Target& target : cpu_targets()) {
    SCOPED_TRACE(target.name);
    least = std::min(least, count_left_out(run(problem, target.execution).out, expected));
  }
  return least;
}

TEST(Negligible, FollowsFromAnyDecay) {
  const std::pair<const char*, const char*> cases[] = {
      {kAlibi, "q >= kv"},
      {"score + slopes[h] * kv", "q >= kv"},
      {"score - 0.125 * kv", nullptr},
      {"score - 0.3 * abs(q - 400 - kv)", nullptr},
      {"score - (q - kv) * (q - kv) / 4000", nullptr},
      {"score + c[q] - c[kv]", "q >= kv"},
      {"score + t[q - kv]", "q >= kv"},
      {"30 * tanh(score / 30) - 3 * sqrt(q - kv)", "q >= kv"},
      {"where(q >= kv, score - (q - kv) / 8, -inf)", nullptr},
      {"score - where(kv < 4, 0, (q - kv) / 8)", "q >= kv"},
      {kAlibi, "(q >= kv) & (kv // 128 != 1)"}};
  for (const auto& [score, mask] : cases) {
    EXPECT_GT(count_left_out(chunk(score, mask)), 0) << score;
  }
}

TEST(Negligible, AreFoundInQuantizedPages) {
  Problem problem = chunk(kAlibi);
  problem.k.set({0, 0, 200, 0}, 200);
  for (const DType stored : {DType::f16, DType::i8, DType::fp8_e4m3}) {
    const Tensor expected = run_cached(problem, stored, reference().execution);
    for (const Target& target : cpu_targets()) {
      EXPECT_GT(count_left_out(run_cached(problem, stored, target.execution), expected), 0);
    }
  }
}

TEST(Negligible, AFarKeyThatOutweighsItsBiasStays) {
  for (const double scale : {0.25, -0.25}) {
    Problem problem = chunk(kAlibi);
    problem.options.scale = scale;
    problem.q.set({0, 0, 50, 0}, 8);
    problem.k.set({0, 0, 200, 0}, 8 / scale);
    const Tensor expected = run(problem, reference().execution).out;
    ASSERT_GT(expected.get({0, 0, 50, 1}), 1e-3);
    count_left_out(problem);
  }
}

TEST(Negligible, AFarValueThatOutweighsItsBiasStays) {
  const Problem problem = chunk(kAlibi);
  problem.v.set({0, 0, 300, 5}, 1e25);
  for (const Target& target : cpu_targets()) {
    const auto column = [&](const Execution& execution) {
      return run(problem, execution).out.select(1, 0).select(2, 5);
    };
    const Tensor expected = column(reference().execution);
    ASSERT_GT(expected.get({0, 0}), 10);
    EXPECT_TRUE(compare("out", column(target.execution), expected,
                        [&](Int row) { return 1e-3 * expected.get({0, row}); }));
  }
}

TEST(Negligible, ANanInAFarKeyOrValueIsNotLost) {
  for (const Target& target : cpu_targets()) {
    for (const DType dtype : kDTypes) {
      const Problem in_key = chunk(kAlibi, "q >= kv", dtype);
      in_key.k.set({0, 0, 5, 15}, kNan);
      EXPECT_TRUE(is_all(run(in_key, target.execution).out, kNan));
      const Problem in_value = chunk(kAlibi, "q >= kv", dtype);
      in_value.v.set({0, 0, 130, 5}, kNan);
      EXPECT_TRUE(is_all(run(in_value, target.execution).out.select(3, 5), kNan));
    }
  }
}

TEST(Negligible, AFaultInAFarTileIsNotLost) {
  const Problem problem = chunk("score + c[q] - c[kv] + slopes[where(kv == 3, 2, 0)]");
  for (const Target& target : cpu_targets()) {
    EXPECT_TRUE(
        fails_with(ErrorCode::mod_fault, {"slopes"}, [&] { run(problem, target.execution); }));
  }
}

TEST(Negligible, HiddenKeysChangeNoBit) {
  for (const Problem& problem : {chunk(kAlibi, "(q >= kv) & (kv != 140)"),
                                 chunk(concat("where(kv == 140, -inf, ", kAlibi, ")"))}) {
    for (const Target& target : cpu_targets()) {
      const auto with = [&](double value) {
        fill(problem.k.select(2, 140), value);
        fill(problem.v.select(2, 140), value);
        return run(problem, target.execution);
      };
      const Outputs expected = with(0);
      EXPECT_TRUE(same_bits(with(kNan), expected));
      EXPECT_TRUE(same_bits(with(1e6), expected));
    }
  }
}

// The weights of single tiles show any difference in what was left out.
TEST(Negligible, BitsDependOnTheRequestAlone) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Problem alone = chunk(kAlibi, "q >= kv", dtype);
    Problem pair(dtype, {2, 2, 1, 100, kKeys, 16, 6}, alone.options);
    pair.q.slice(0, 1, 2).copy_from(alone.q);
    pair.k.slice(0, 1, 2).copy_from(alone.k);
    pair.v.slice(0, 1, 2).copy_from(alone.v);
    pair.k.set({0, 0, 9, 0}, kInf);
    for (Target target : cpu_targets()) {
      const Outputs expected = run(alone, target.execution);
      SerialPool pool(64);
      target.execution.pool = &pool;
      EXPECT_TRUE(same_bits(run(pair, target.execution).slice(0, 1, 2), expected)) << target.name;
    }
  }
}

TEST(Negligible, TheBackwardPassLeavesThemOutToo) {
  Problem problem = chunk("score + c[q] - c[kv]");
  problem.v = random_tensor(DType::f32, problem.v.sizes(), 5);
  const Loss loss(problem);
  const NamedGradients expected = differentiate(problem, loss, reference().execution);
  ASSERT_NE(expected.at("v").get({0, 0, 255, 0}), 0);
  for (const Target& target : cpu_targets()) {
    const NamedGradients got = differentiate(problem, loss, target.execution);
    EXPECT_TRUE(is_all(got.at("v").slice(2, 0, 256), 0));
    for (const auto& [name, gradient] : got) {
      EXPECT_TRUE(compare(name, gradient, expected.at(name), [](Int) { return 1e-3; }));
    }
  }
  loss.d_out.set({0, 1, 70, 2}, kNan);
  for (const Target& target : cpu_targets()) {
    const Tensor d_v = differentiate(problem, loss, target.execution).at("v");
    EXPECT_TRUE(is_all(d_v.slice(2, 128, 256).select(3, 2), kNan));
  }
}

}  // namespace
}  // namespace flexattn::test
