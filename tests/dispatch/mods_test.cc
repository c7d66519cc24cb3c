// How attention treats mods: their arithmetic, their tables and their faults.

#include <gtest/gtest.h>

#include <cmath>

#include "core/check.h"
#include "support/errors.h"
#include "support/operations.h"
#include "support/oracle.h"
#include "support/random.h"
#include "support/small_stack.h"

namespace flexattn::test {
namespace {

Captured counting(const std::string& name, std::int64_t size) {
  return Captured(tabulate(DType::i32, {size}, [](const Dims& i) { return i[0] % 5; }), name);
}

void expect_reference(const Shape& shape, const AttentionOptions& options) {
  for (const DType dtype : kDTypes) {
    EXPECT_TRUE(matches_reference(Problem(dtype, shape, options)));
  }
}

TEST(Mods, TablesEndInARaggedBlock) {
  constexpr std::int64_t kLength = 2046;
  const std::vector<Captured> tables = {
      Captured(tabulate(DType::i64, {kLength}, [](const Dims& i) { return i[0] / 150; }), "doc"),
      Captured(random_tensor(DType::f32, {kLength}, 1), "bias")};
  const MaskMod mask = MaskMod::parse("doc[q] == doc[kv]", tables);
  expect_reference({.q_len = kLength, .kv_len = kLength, .qk_dim = 4},
                   {.score_mod = ScoreMod::parse("score + bias[q] * bias[kv]", tables),
                    .block_mask = BlockMask::create(mask, {.q_len = kLength, .kv_len = kLength})});
}

// Reads that run along the keys, along the queries, backwards, and in no order.
TEST(Mods, TablesOfAnyDTypeAndLayout) {
  const std::vector<std::string> reads = {"t[h, kv]",     "t[h, q]",      "t[1, -1 - kv]",
                                          "t[h, q - kv]", "t[h, kv - q]", "t[b, q * kv % 37]"};
  std::string sum = "score";
  for (const std::string& read : reads) {
    sum += " + 0.25 * " + read;
  }
  const Tensor values = random_tensor(DType::f32, {2, 37}, 1, 2);
  std::size_t round = 0;
  for (const DType dtype :
       {DType::f32, DType::bf16, DType::f16, DType::f64, DType::fp8_e4m3, DType::boolean, DType::i8,
        DType::i16, DType::i32, DType::i64, DType::u8, DType::u16, DType::u32}) {
    for (const Layout layout : {Layout::row_major, kLayouts.begin()[1 + ++round % 7]}) {
      SCOPED_TRACE(concat("table of ", dtype, " in layout ", static_cast<int>(layout)));
      const Captured table(guarded_copy(values.to(DType::i8), dtype, layout), "t");
      for (const std::int64_t q_len : {1, 37}) {
        EXPECT_TRUE(matches_reference(
            Problem(DType::f32, {.heads = 2, .q_len = q_len, .kv_len = 37, .qk_dim = 4},
                    {.score_mod = ScoreMod::parse(sum, {table})})));
      }
    }
  }
}

TEST(Mods, EveryFloatOperation) {
  const std::vector<Captured> tables = {Captured(random_tensor(DType::bf16, {2, 35, 9}, 1), "a"),
                                        Captured(random_tensor(DType::f32, {43, 9}, 2), "c")};
  for (const char* text :
       {"exp(score / 2)", "exp2(score / 2)", "log(1 + abs(score))", "log2(2 + score * score)",
        "sqrt(1 + abs(score))", "pow(1 + abs(score), 0.7)", "3 * tanh(score)", "3 * sigmoid(score)",
        "sin(score) + cos(kv - q)", "min(score, 0.5) - max(-score, 0.25)", "clamp(score, -1, 1)",
        "score + floor((q - kv) / 7)", "score + (q - kv) / 4 % 1.5 + (kv / 3) // 2.5",
        "where(q > kv, score, -score) / (1 + h)", "score + dot(a[h, q], c[kv]) / 3"}) {
    SCOPED_TRACE(text);
    for (const std::int64_t q_len : {1, 35}) {
      EXPECT_TRUE(matches_reference(Problem(DType::f32,
                                            {.heads = 2, .q_len = q_len, .kv_len = 43, .qk_dim = 4},
                                            {.score_mod = ScoreMod::parse(text, tables)})));
    }
  }
}

// Each row of the table, in both widths: on the score, and where it decides a step.
TEST(Mods, EveryRowOfTheTableOfOperations) {
  for (const DType dtype : {DType::f32, DType::f64}) {
    const Captured x(tabulate(dtype, {43}, [](const Dims& i) { return 0.7 + std::sin(i[0]) / 5; }),
                     "x");
    std::vector<std::string> texts = float_calls("x[q] * x[kv] + 0.25", "x[kv]");
    for (std::size_t i = 0, count = texts.size(); i < count; ++i) {
      texts.push_back("(" + texts[i] + " < x[q])");
    }
    for (const std::string& text : texts) {
      if (!takes_turn()) {
        continue;
      }
      for (const std::int64_t q_len : {1, 35}) {
        // The second sum keeps the first from being narrowed.
        const ScoreMod mod = ScoreMod::parse("score + (" + text + " + x[q - kv])", {x});
        EXPECT_TRUE(matches_reference(
            Problem(DType::f32, {.q_len = q_len, .kv_len = 43, .qk_dim = 4}, {.score_mod = mod})))
            << text << " in " << to_string(dtype);
      }
    }
  }
}

// Each mod on timestamps must give what its twin on positions gives.
TEST(Mods, TimestampsKeepTheirLastBits) {
  constexpr std::int64_t kLength = 150;
  const auto times = [](const Dims& i) { return 1.7e9 + static_cast<double>(i[0]); };
  const std::vector<Captured> tables = {
      Captured(tabulate(DType::f64, {kLength}, times), "t"),
      Captured(tabulate(DType::i64, {kLength}, times), "n"),
      Captured(tabulate(DType::f64, {kLength, 2},
                        [&](const Dims& i) { return i[1] == 0 ? times(i) : 1; }),
               "rows"),
      Captured(tabulate(DType::f64, {kLength, 2},
                        [&](const Dims& i) { return i[1] == 0 ? 1 : -times(i); }),
               "columns")};
  const auto options = [&](const char* score, const char* mask) {
    return AttentionOptions{.score_mod = ScoreMod::parse(score, tables),
                            .mask_mod = MaskMod::parse(mask, tables)};
  };
  for (const std::int64_t q_len : {2L, kLength}) {
    Problem problem(DType::f32, {.q_len = q_len, .kv_len = kLength, .qk_dim = 4},
                    options("score - (q - kv) / 64", "kv <= q"));
    const Oracle oracle(problem);
    for (const auto& [score, mask] :
         {std::pair("score - (t[q] - t[kv]) / 64", "t[kv] <= t[q]"),
          {"score + t[kv] / 64 - t[q] / 64", "t[kv] - 1 <= t[q] - 0.1"},
          {"score + n[kv] / 64 - n[q] / 64", "n[kv] / 60 <= n[q] / 60"},
          {"score - dot(rows[q], columns[kv]) / 64", "dot(rows[q], columns[kv]) >= 0"},
          {"score - int(t[q] - t[kv]) / 64", "where(kv < 9, t[kv], n[kv]) < 1700000000.5 + q"}}) {
      problem.options = options(score, mask);
      EXPECT_TRUE(oracle.accepts_every_target(problem)) << score << " under " << mask;
      EXPECT_TRUE(oracle.accepts(run(problem, reference().execution))) << score;
    }
  }
}

TEST(Mods, RunOnASmallStack) {
  const Captured rows(random_tensor(DType::f32, {150, 8}, 1, 0.3), "rows");
  const AttentionOptions options = {
      .score_mod = ScoreMod::parse("score + dot(rows[q], rows[kv])", {rows}),
      .mask_mod = MaskMod::parse("(q + kv) % 3 != 0")};
  for (Target target : cpu_targets()) {
    target.execution.threads = 1;
    for (const std::int64_t q_len : {1, 8, 150}) {
      const Problem problem(DType::bf16, {.q_len = q_len, .kv_len = 150, .qk_dim = 64}, options);
      const Outputs expected = run(problem, target.execution);
      on_a_small_stack(
          [&] { EXPECT_TRUE(same_bits(run(problem, target.execution), expected)) << target.name; });
    }
  }
}

// Logic runs on words of bits, whatever its operands vary with and however they are compared.
TEST(Mods, LogicOnEveryKindOfOperand) {
  const std::vector<Captured> tables = {
      counting("t", 150), Captured(random_tensor(DType::f32, {150}, 1), "x"),
      Captured(tabulate(DType::boolean, {90, 150}, [](const Dims& i) { return i[0] * i[1] % 3; }),
               "m")};
  for (const char* text :
       {"(t[q] == t[kv]) & (q - kv < 30)", "(t[q] != t[kv]) ^ (q % 2 == 0) ^ (kv % 3 == 0)",
        "~((t[q] < t[kv]) | (h == 0)) | (t[q] + 3 <= t[kv])", "(x[q] < x[kv]) & ~m[q, kv]",
        "(q * 3000000000 < kv * 2000000000) | (t[q] == t[kv])",
        "(t[q] < t[kv]) ^ (where(t[q] < t[kv], q, kv) % 2 == 0)",
        "((t[q] < t[kv]) == m[q, kv]) & (kv > 9)"}) {
    SCOPED_TRACE(text);
    for (const std::int64_t q_len : {2, 30, 90}) {
      EXPECT_TRUE(matches_reference(
          Problem(DType::bf16, {.heads = 2, .q_len = q_len, .kv_len = 150, .qk_dim = 4},
                  {.mask_mod = MaskMod::parse(text, tables)})));
    }
  }
}

// A bias is added as scores leave the first product, and a panel's halves may see different keys.
TEST(Mods, BiasesAndFaultsAlongTheEdgesOfAMask) {
  const std::vector<Captured> tables = {Captured(random_tensor(DType::f32, {75}, 1), "near"),
                                        Captured(random_tensor(DType::f32, {410}, 2), "any")};
  for (const char* text : {"score + any[kv - q + 204]", "score + any[q]", "score + near[q - kv]"}) {
    SCOPED_TRACE(text);
    expect_reference({.q_len = 197, .kv_len = 197, .qk_dim = 72, .v_dim = 8},
                     {.score_mod = ScoreMod::parse(text, tables),
                      .mask_mod = MaskMod::parse("(q >= kv) & (q - kv < 75)")});
  }
}

// With one key and Q = 0, each max score is the mod's value for that query.
TEST(Mods, IntegersFollowPythonIn64Bits) {
  struct Case {
    const char* text;
    std::vector<double> values;  // For q - kv = -3, -2, -1, 0, 1.
  };
  const std::vector<Case> cases = {{"(q - kv) // 2", {-2, -1, -1, 0, 0}},
                                   {"(q - kv) % 3", {0, 1, 2, 0, 1}},
                                   {"(q - kv) % -3", {0, -2, -1, 0, -2}},
                                   {"7 // (2 * (q - kv) + 1)", {-2, -3, -7, 7, 2}},
                                   {"(q - kv) / 2", {-1.5, -1, -0.5, 0, 0.5}},
                                   {"(q - kv) >> 1", {-2, -1, -1, 0, 0}},
                                   {"((q - kv) ^ 5) & 7", {0, 3, 2, 5, 4}},
                                   {"((q - kv) << 40) >> 39", {-6, -4, -2, 0, 2}},
                                   {"((q - kv) * 3000000000) // 1000000000", {-9, -6, -3, 0, 3}},
                                   {"(q - kv) * 4611686018427387904 < 0", {0, 1, 1, 0, 0}},
                                   {"t[q - kv]", {2, 3, 4, 0, 1}}};
  const Captured table = counting("t", 5);
  on_every_target([&](DType dtype, const Execution& execution) {
    for (const std::int64_t base : {std::int64_t{0}, (std::int64_t{1} << 40) - 2}) {
      for (const Case& c : cases) {
        if (!takes_turn()) {
          continue;
        }
        const Problem problem = mean_position(dtype, {.q_len = 5, .kv_len = 1},
                                              {.score_mod = ScoreMod::parse(c.text, {table}),
                                               .q_offset = base,
                                               .kv_offset = base + 3});
        const Tensor got = run(problem, execution).max_scores;
        for (int q = 0; q < 5; ++q) {
          EXPECT_NEAR(got.get({0, 0, q}), c.values[q], 1e-5) << c.text << " from " << base;
        }
      }
    }
  });
}

// Each mask shows a bit of its result that any error in it would change for some pairs.
TEST(Mods, LongIntegersAndExactFloatsOfBothPositions) {
  Random random(1);
  const auto draw = [&](const Dims& sizes) {
    const Tensor values = Tensor::empty(DType::i64, sizes);
    for (std::int64_t& value : std::span(values.data_as<std::int64_t>(), values.numel())) {
      value = static_cast<std::int64_t>(random.next()) >> random.pick({0, 0, 20, 60});
    }
    return values;
  };
  const std::vector<Captured> tables = {Captured(draw({150}), "t"),
                                        Captured(draw({70, 150}), "dense"),
                                        Captured(random_tensor(DType::f32, {150, 11}, 2), "e")};
  std::uint64_t round = 0;
  for (const char* text :
       {"(t[q] * t[kv]) % 7 < 3", "((t[q] - t[kv]) // 3) & 1 == 0",
        "(t[q] ^ t[kv]) % 1000003 % 2 == 0", "((t[q] + t[kv]) // 4503599627370495) & 1 == 0",
        "((t[q] | t[kv]) // 1024) % 4 < 2", "(t[q] << (kv - 40)) > (t[kv] >> (q - 3))",
        "abs(t[q] + kv) <= max(-t[kv], ~t[q])",
        "where(q < kv, min(t[q], t[kv]), dense[q, kv]) & 1 == 0", "float32(t[q] + t[kv]) > 1e12",
        "int(log(1 + abs(t[q] - t[kv])) * 100000) % 2 == 0", "int(log2(1 + q * kv)) % 2 == 0",
        "int(exp(e[q, 0] * e[kv, 1]) * 4000000) % 2 == 0",
        "int(dot(e[q], e[kv]) * 2000000) % 2 == 0"}) {
    for (const std::int64_t q_len : {3, 70}) {
      if (++round; takes_turn()) {
        EXPECT_TRUE(matches_reference({DType::f32,
                                       {1, 1, 1, q_len, 150, 4},
                                       {.mask_mod = MaskMod::parse(text, tables)},
                                       round}))
            << text;
      }
    }
  }
}

TEST(Mods, DistancesStayExactAtLargePositions) {
  for (const std::int64_t base : {30'000'001L, (1L << 31) - 20, 1L << 40}) {
    SCOPED_TRACE(base);
    expect_reference({.heads = 2, .q_len = 35, .kv_len = 43},
                     {.score_mod = scores::alibi(2),
                      .mask_mod = masks::sliding_window(20),
                      .q_offset = base + 8,
                      .kv_offset = base});
  }
}

TEST(Mods, AGuardedReadOfATreeIsNoFault) {
  const std::vector<Captured> tables = {
      Captured(integers({700, 333}), "base"),
      Captured(tabulate(DType::boolean, {2, 6, 6},
                        [](const Dims& i) { return i[2] == i[1] || i[2] < i[1] / (2 + i[0]); }),
               "tree")};
  expect_reference(
      {.batch = 2, .heads = 2, .q_len = 6, .kv_len = 706},
      {.mask_mod = MaskMod::parse("(kv < base[b]) | tree[b, q - base[b], kv - base[b]]", tables),
       .q_offsets = integers({700, 333}),
       .kv_lens = integers({706, 339})});
}

struct FaultCase {
  std::string score;
  std::string mask;
  std::string cause = {};  // What the error names.

  AttentionOptions options() const {
    const std::vector<Captured> tables = {counting("short_table", 30), counting("whole", 140)};
    return {.score_mod = score.empty() ? ScoreMod() : ScoreMod::parse(score, tables),
            .mask_mod = mask.empty() ? MaskMod() : MaskMod::parse(mask, tables)};
  }
};

TEST(Mods, UnusedFaultsAreHarmless) {
  const std::vector<FaultCase> cases = {
      {"score + short_table[kv]", "kv < 30"},
      {"score + short_table[q - kv]", "(q - kv < 30) & (kv <= q)"},
      {"score + short_table[kv + 1000000000000 * whole[kv]]", "(whole[kv] == 0) & (kv < 30)"},
      {"score + where(kv < 30, short_table[kv], 0)", ""},
      {"score + 4 // (q - kv)", "q != kv"},
      {"score + where(whole[kv] == 0, 0, q % whole[kv])", ""},
      {"", "(kv < 30) & (short_table[kv] > 1)"},
      {"", "(short_table[kv] > 1) | (kv >= 30)"},
      {"", "(q == kv) | (kv % (q - kv) == 0)"}};
  for (const FaultCase& c : cases) {
    SCOPED_TRACE(c.score + " under " + c.mask);
    for (const std::int64_t q_len : {1, 70}) {
      EXPECT_TRUE(matches_reference(
          Problem(DType::f32, {.q_len = q_len, .kv_len = 140, .qk_dim = 4}, c.options())));
    }
  }
  for (const FaultCase& c :
       {FaultCase{"score + short_table[kv]", ""}, FaultCase{"", "short_table[kv] != 1"}}) {
    AttentionOptions options = c.options();
    options.kv_lens = integers({30, 7});
    expect_reference({.batch = 2, .q_len = 20, .kv_len = 140}, options);
  }
}

TEST(Mods, UsedFaultsAreErrorsThatNameTheCause) {
  const std::vector<FaultCase> cases = {
      {"score + whole[kv] + short_table[kv]", "", "short_table"},
      {"score + short_table[kv]", "kv <= 30", "short_table"},
      {"score + short_table[-31 + q]", "", "short_table"},
      {"score + short_table[30 + h]", "", "short_table"},
      {"score + whole[kv + q + 1]", "", "whole"},
      {"score + whole[kv + 4294967296 * (kv == 77)]", "", "whole"},
      {"score + where(kv <= 30, short_table[kv], 0)", "", "short_table"},
      {"score + short_table[where(score > 0.5, 30, 0)]", "", "short_table"},
      {"score + 4 // (q - kv)", "", "zero"},
      {"score + 2 ** (q - kv)", "", "negative"},
      {"", "whole[kv] >= short_table[kv]", "short_table"},
      {"", "(kv <= 30) & (short_table[kv] > 1)", "short_table"},
      {"", "q % whole[kv] == 0", "zero"}};
  on_every_target([&](DType dtype, const Execution& execution) {
    for (const std::int64_t q_len : {1, 70}) {
      Problem problem(dtype, {.q_len = q_len, .kv_len = 140, .qk_dim = 4});
      const Outputs before = run(problem, execution);
      for (const FaultCase& c : cases) {
        if (!takes_turn()) {
          continue;
        }
        problem.options = c.options();
        EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {c.cause}, [&] { run(problem, execution); }))
            << c.score << " under " << c.mask << " with " << q_len << " queries";
      }
      problem.options = {};
      EXPECT_TRUE(same_bits(run(problem, execution), before));
    }
  });
}

TEST(Mods, ScoreTablesAreReadAtEachRunAndCanBeRebound) {
  on_every_target([](DType dtype, const Execution& execution) {
    const Captured slopes(random_tensor(DType::f32, {2}, 1, 0.1), "slopes");
    const Captured bias(random_tensor(DType::f16, {2, 41}, 2), "bias");
    const Problem problem(dtype, {.heads = 2, .q_len = 20, .kv_len = 50},
                          {.score_mod = compose(scores::alibi(slopes), scores::bias_table(bias))});
    const Plan plan = make_plan(problem, execution);
    const Outputs first = run(plan, problem);

    const Tensor other =
        guarded_copy(random_tensor(DType::f16, {2, 41}, 3), DType::f16, Layout::transposed);
    const std::vector<Binding> bindings = {{bias, other}};
    const Outputs rebound = run(plan, problem, {.captures = bindings});
    EXPECT_FALSE(same_bits(rebound, first));
    EXPECT_TRUE(same_bits(run(plan, problem), first));

    bias.values().copy_from(other);
    EXPECT_TRUE(same_bits(run(plan, problem), rebound));
    EXPECT_TRUE(Oracle(problem).accepts(rebound));
  });
}

// The first values would let a plan prove that reads are in range and that integers are small.
TEST(Mods, PlansAssumeNothingFromAScoreTablesValues) {
  on_every_target([](DType dtype, const Execution& execution) {
    const Captured shift(integers({0}, DType::i64), "shift");
    const Problem problem(dtype, {.q_len = 20, .kv_len = 30},
                          {.score_mod = ScoreMod::parse("score + table[(kv + shift[0]) % 31]",
                                                        {shift, counting("table", 30)})});
    const Plan plan = make_plan(problem, execution);
    shift.values().set({0}, 31.0 * (1L << 33));
    EXPECT_TRUE(Oracle(problem).accepts(run(plan, problem)));
    shift.values().set({0}, 1);
    EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {"table"}, [&] { run(plan, problem); }));
  });
}

}  // namespace
}  // namespace flexattn::test
