// What traced operations mean, and what their graphs look like.

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <thread>
#include <vector>

#include "expr/compile.h"
#include "expr/probe.h"
#include "expr/term.h"
#include "support/errors.h"

namespace flexattn::test {
namespace {

using detail::Fn;
using expr::Op;
using Index = const IntExpr&;

const detail::Leaves& at() {
  static const detail::Leaves leaves = detail::leaves();
  return leaves;
}

Outcome run_expr(const Expr& value, const expr::Position& position = {}, double score = 0) {
  return run(expr::compile(value), position, score);
}

testing::AssertionResult is_bad(const std::vector<std::string>& words,
                                const std::function<void()>& call) {
  return fails_with(ErrorCode::bad_expression, words, call);
}

template <class T>
struct Case {
  Fn fn;
  T x;
  T y;
  T want;
};

TEST(Operations, IntegersAtTheEdges) {
  const std::vector<Case<std::int64_t>> cases = {
      {Fn::add, kMax, 1, kMin},
      {Fn::sub, kMin, 1, kMax},
      {Fn::mul, kMax, 2, -2},
      {Fn::neg, kMin, 0, kMin},
      {Fn::abs, kMin, 0, kMin},
      {Fn::abs, -3, 0, 3},
      {Fn::floor_div, 7, 2, 3},
      {Fn::floor_div, -7, 2, -4},
      {Fn::floor_div, 7, -2, -4},
      {Fn::floor_div, -7, -2, 3},
      {Fn::floor_div, -6, 2, -3},
      {Fn::floor_div, kMin, -1, kMin},
      {Fn::floor_div, 5, 0, 0},
      {Fn::mod, -7, 3, 2},
      {Fn::mod, 7, -3, -2},
      {Fn::mod, -6, 3, 0},
      {Fn::mod, kMin, -1, 0},
      {Fn::mod, -1, kMax, kMax - 1},
      {Fn::mod, 5, 0, 0},
      {Fn::min, -1, 1, -1},
      {Fn::max, -1, 1, 1},
      {Fn::pow, 0, 0, 1},
      {Fn::pow, -3, 5, -243},
      {Fn::pow, 2, 63, kMin},
      {Fn::pow, 2, kMax, 0},
      {Fn::bit_not, 0, 0, -1},
      {Fn::bit_and, 12, -6, 8},
      {Fn::bit_or, 12, 10, 14},
      {Fn::bit_xor, 12, 10, 6},
      {Fn::shift_left, -1, 63, kMin},
      {Fn::shift_left, 1, 64, 0},
      {Fn::shift_left, 1, -1, 0},
      {Fn::shift_right, -9, 1, -5},
      {Fn::shift_right, kMax, 64, 0},
      {Fn::shift_right, -9, -1, -1},
      {Fn::less, kMax - 1, kMax, 1},
      {Fn::less, 2, 2, 0},
      {Fn::less_equal, 2, 2, 1},
      {Fn::greater, 3, 2, 1},
      {Fn::greater_equal, 1, 2, 0},
      {Fn::equal, kMax, kMax - 1, 0},
      {Fn::not_equal, 1, 2, 1},
      {Fn::logical_and, 2, 4, 1},
      {Fn::logical_or, 0, 0, 0},
      {Fn::logical_not, 2, 0, 0},
      {Fn::floor, kMax, 0, kMax},
  };
  for (const auto& [fn, x, y, want] : cases) {
    SCOPED_TRACE(testing::Message()
                 << "operation " << static_cast<int>(fn) << ": " << x << ", " << y);
    const expr::Position position = {.q = x, .kv = y};
    EXPECT_EQ(run_expr(detail::call(fn, at().q, at().kv), position).value.i, want);
    EXPECT_EQ(run_expr(detail::call(fn, at().q, y), position).value.i, want);
    EXPECT_EQ(run_expr(detail::call(fn, x, y)).value.i, want);
  }
}

TEST(Operations, NegativeIntegerExponents) {
  const Expr power = pow(at().q, at().kv);
  EXPECT_TRUE(run_expr(power, {.q = 2, .kv = -1}).fault);
  EXPECT_EQ(run_expr(pow(-1, at().kv), {.kv = -3}).value.i, -1);
  EXPECT_EQ(run_expr(pow(-1, at().kv), {.kv = kMin}).value.i, 1);
  EXPECT_EQ(run_expr(pow(at().q, -2), {.q = 2}).value.f, 0.25);
}

TEST(Operations, FloatsAtTheEdges) {
  const std::vector<Case<double>> cases = {
      {Fn::add, -0.0, 0.0, 0.0},
      {Fn::sub, kInf, kInf, kNan},
      {Fn::mul, kInf, 0, kNan},
      {Fn::div, -1, 0, -kInf},
      {Fn::neg, 0.0, 0, -0.0},
      {Fn::abs, -0.0, 0, 0.0},
      {Fn::floor_div, -7.5, 2, -4},
      {Fn::floor_div, 1, 0.1F, 9},
      {Fn::floor_div, -1, kInf, -1},
      {Fn::floor_div, 1, 0, kInf},
      {Fn::floor_div, -0.0, 2, -0.0},
      {Fn::mod, -7.5, 2, 0.5},
      {Fn::mod, 7.5, -2, -0.5},
      {Fn::mod, 4, -2, -0.0},
      {Fn::mod, 1, 0, kNan},
      {Fn::min, 1, kNan, kNan},
      {Fn::min, kNan, 1, kNan},
      {Fn::max, 1, kNan, kNan},
      {Fn::max, kNan, 1, kNan},
      {Fn::min, 1, -kInf, -kInf},
      {Fn::max, 1, 2, 2},
      {Fn::pow, kNan, 0, 1},
      {Fn::pow, -2, 3, -8},
      {Fn::pow, -2, 0.5, kNan},
      {Fn::pow, 4, -0.5, 0.5},
      {Fn::floor, -0.5, 0, -1},
      {Fn::exp, -kInf, 0, 0},
      {Fn::exp2, -2, 0, 0.25},
      {Fn::log, 0, 0, -kInf},
      {Fn::log, -1, 0, kNan},
      {Fn::log2, 8, 0, 3},
      {Fn::sqrt, 2.25, 0, 1.5},
      {Fn::sqrt, -1, 0, kNan},
      {Fn::tanh, -kInf, 0, -1},
      {Fn::sigmoid, 0, 0, 0.5},
      {Fn::sigmoid, -1000, 0, 0},
      {Fn::sigmoid, kInf, 0, 1},
      {Fn::sin, kInf, 0, kNan},
      {Fn::exp, 1, 0, 2.71828183F},
      {Fn::log, 2, 0, 0.693147181F},
      {Fn::tanh, 1, 0, 0.761594156F},
      {Fn::sin, 1, 0, 0.841470985F},
      {Fn::cos, 1, 0, 0.540302306F},
      {Fn::less, kNan, 1, 0},
      {Fn::greater_equal, kNan, 1, 0},
      {Fn::equal, 0.0, -0.0, 1},
      {Fn::not_equal, kNan, kNan, 1},
      {Fn::to_bool, kNan, 0, 1},
      {Fn::to_bool, -0.0, 0, 0},
      {Fn::to_int, -2.9, 0, -2},
      {Fn::to_int, kNan, 0, 0},
      {Fn::to_int, -kInf, 0, -0x1p63},
      {Fn::to_int, 1e30, 0, 0x1p63},
  };
  for (const auto& [fn, x, y, want] : cases) {
    const Captured second(std::vector<double>{y});
    for (const Expr& value : {detail::call(fn, at().score, second(0)),
                              detail::call(fn, at().score, y), detail::call(fn, x, y)}) {
      const auto got = static_cast<float>(run_expr(to_float(value), {}, x).value.f);
      EXPECT_TRUE(same_float(got, want))
          << "operation " << static_cast<int>(fn) << ": " << x << ", " << y << " gave " << got;
    }
  }
}

TEST(Types, PromoteFromBooleanToIntegerToFloat) {
  const auto& [score, b, h, q, kv] = at();
  const Expr flag = q < kv;
  EXPECT_EQ((flag & flag).type(), ExprType::boolean);
  EXPECT_EQ((flag * flag).type(), ExprType::boolean);
  EXPECT_EQ(run_expr(flag + flag, {.kv = 1}).value.i, 2);
  EXPECT_EQ((flag & q).type(), ExprType::int64);
  EXPECT_EQ((q * 0.5).type(), ExprType::float32);
  EXPECT_EQ(where(flag, q, score).type(), ExprType::float32);
  EXPECT_EQ(run_expr(true_div(q, 2), {.q = 3}).value.f, 1.5);
  static_assert(std::is_same_v<decltype(clamp(abs(q - kv) % 3, 0, h)), IntExpr>);
  static_assert(std::is_same_v<decltype(q * 0.5), Expr>);
}

TEST(Types, MisuseIsExplained) {
  const Captured table(Tensor::zeros(DType::i32, {2, 3}), "t");
  const Captured wider(Tensor::zeros(DType::f32, {4}));
  const Expr q = at().q;
  EXPECT_TRUE(is_bad({"floor_div"}, [&] { table(q, q) / 2; }));
  EXPECT_TRUE(is_bad({"'<<'", "float"}, [&] { at().score << 1; }));
  EXPECT_TRUE(is_bad({"condition", "an integer"}, [&] { where(q, 1, 2); }));
  EXPECT_TRUE(is_bad({"'t'", "[2, 3]", "2 indices, not 3"}, [&] { table(q, q, q); }));
  EXPECT_TRUE(is_bad({"'t'", "2 indices, not 1"}, [&] { table(q) + 1; }));
  EXPECT_TRUE(is_bad({"'t'", "a float"}, [&] { table(q, 0.5); }));
  EXPECT_TRUE(is_bad({"3 and 4"}, [&] { dot(table(q), wider()); }));
  EXPECT_TRUE(is_bad({"dot", "an integer"}, [&] { dot(table(q), q); }));
  EXPECT_TRUE(is_bad({"before it was given a value"}, [&] { q + Expr(); }));
  EXPECT_TRUE(is_bad({"to_int"}, [&] { IntExpr(q * 0.5).type(); }));
  EXPECT_TRUE(
      is_bad({"must give a boolean"}, [&] { MaskMod([&](auto...) { return q + 1; }).defined(); }));
  EXPECT_TRUE(is_bad({"cannot use score"},
                     [&] { MaskMod([&](auto...) { return at().score > 0; }).defined(); }));
  EXPECT_TRUE(is_bad({"q must be an integer"}, [&] { MaskMod::parse("q > 0")(0, 0, 0.5, 0); }));
  EXPECT_TRUE(is_refused({"undefined"}, [] { Captured(Tensor()).name(); }));
}

TEST(Tracing, LambdasOfEveryShape) {
  std::vector<int> doc_ids = {0, 0, 1};
  const Tensor slope_values = std::vector<float>{0.5F, 0.25F};
  const Captured doc(doc_ids, "doc");
  const Captured slopes(slope_values, "slopes");
  const MaskMod packed([&](auto, auto, auto q, auto kv) { return q >= kv && doc(q) == doc(kv); });
  const ScoreMod alibi([&](auto score, auto, auto h, auto q, auto kv) {
    kv -= q;
    score += slopes(h) * kv;
    return score;
  });
  EXPECT_EQ(to_string(packed), "(q >= kv) & (doc[q] == doc[kv])");
  EXPECT_EQ(to_string(alibi), "score + slopes[h] * (kv - q)");
  EXPECT_EQ(to_string(MaskMod([](auto...) { return true; })), "True");
  EXPECT_EQ(to_string(ScoreMod([](auto...) { return 2; })), "2.0");
  EXPECT_EQ(to_string(MaskMod([&](const Expr& b, const Expr& h, const Expr& q, const Expr& kv) {
              return packed(b, h, q + 5, kv) && MaskMod()(b, h, q, kv);
            })),
            "(q + 5 >= kv) & (doc[q + 5] == doc[kv])");
  EXPECT_EQ(
      to_string(ScoreMod([&](auto score, auto... rest) { return ScoreMod()(-score, rest...); })),
      "-score");
}

TEST(Tables, ReadEveryDtypeAndStrideAtCallTime) {
  for (int code = 0; code <= static_cast<int>(DType::fp8_e4m3); ++code) {
    const Tensor values = Tensor::zeros(static_cast<DType>(code), {3, 2}).transpose(0, 1);
    const expr::Graph graph = expr::compile(to_float(Captured(values)(at().q, at().kv)));
    values.set({1, 2}, 3);
    const double want = values.dtype() == DType::boolean ? 1 : 3;
    EXPECT_EQ(run(graph, {.q = 1, .kv = 2}).value.f, want);
    EXPECT_EQ(run(graph, {.q = -1, .kv = -1}).value.f, want);
    EXPECT_EQ(run(graph, {.q = kMax, .kv = 9}).value.f, want);
    EXPECT_EQ(run(graph, {.q = 1, .kv = kMin}).value.f, 0);
  }
  const std::int64_t large = kMax - 1;
  EXPECT_EQ(run_expr(Captured(Tensor(&large, {}))()).value.i, large);
  EXPECT_EQ(run_expr(Captured(Tensor::zeros(DType::i32, {0}))(at().q)).value.i, 0);
}

TEST(Tables, DotOfRows) {
  const Captured matrix(Tensor(std::vector<float>{1, 2, 3, 4, 5, 6}).view({3, 2}).transpose(0, 1));
  const Captured weights(std::vector<int>{1, 10, 100});
  EXPECT_EQ(run_expr(dot(matrix(at().q), weights()), {.q = 1}).value.f, 642);
  EXPECT_TRUE(run_expr(dot(matrix(at().q), weights()), {.q = 2}).fault);
}

TEST(Faults, CountOnlyWhereTheValueIsUsed) {
  const std::vector<Captured> tables = {Captured(std::vector<int>{1, 0, 1}, "t"),
                                        Captured(Tensor::zeros(DType::i32, {0}), "none")};
  // One digit for each q from -4 to 4.
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"t[q] > 0", "100000011"},
      {"t[q] * 0 == 0", "100000011"},
      {"t[q] == t[q]", "100000011"},
      {"(q < 3) & (t[q] > 0)", "100000000"},
      {"(t[q] > 0) & (q < 3)", "100000000"},
      {"(t[q] > 0) | (q < 0)", "000000011"},
      {"(t[q] > 0) | (t[q + 1] > 0)", "000000011"},
      {"(t[q] > 0) & (t[q + 1] > 0)", "100000111"},
      {"(t[q] > 0) ^ (q < 3)", "100000011"},
      {"(t[q] & 0) == 0", "100000011"},
      {"(t[q] > 0) & False", "000000000"},
      {"where(q < 4, t[q], 0) > 0", "100000010"},
      {"where(t[q] > 0, True, True)", "100000011"},
      {"t[t[q] * 3] > 0", "110110111"},
      {"none[q] > 0", "111111111"},
      {"7 // q > 0", "000010000"},
      {"(q != 0) & (7 % q > 0)", "000000000"},
      {"1 // 0 > 0", "111111111"},
      {"7.0 // q > 0", "000000000"},
  };
  for (const auto& [text, want] : cases) {
    const MaskMod mod = MaskMod::parse(text, tables);
    std::string got;
    for (std::int64_t q = -4; q <= 4; ++q) {
      got += run(graph_of(mod), {.q = q}).fault ? '1' : '0';
    }
    EXPECT_EQ(got, want) << text;
  }
}

TEST(Faults, AreAConstantWhenImpossible) {
  const Captured table(std::vector<int>{1, 2}, "t");
  const MaskMod mod = MaskMod::parse("q // 3 > kv % 5 + t[-2]", {table});
  const expr::Node& fault = graph_of(mod).nodes[graph_of(mod).fault];
  EXPECT_EQ(fault.op, Op::constant);
  EXPECT_EQ(fault.constant.i, 0);
}

TEST(Faults, NameTheOneThatIsUsed) {
  const std::vector<Captured> tables = {Captured(std::vector<int>{1}, "unused"),
                                        Captured(Tensor::zeros(DType::f32, {2, 3}), "bias")};
  const auto explains = [&](const char* text, const std::vector<std::string>& words) {
    const ScoreMod mod = ScoreMod::parse(text, tables);
    return fails_with(ErrorCode::mod_fault, words, [&] {
      expr::throw_fault(graph_of(mod), expr::live_tables(graph_of(mod)), {.q = 7}, 0);
    });
  };
  EXPECT_TRUE(explains("where(q < 1, unused[q], 0) + bias[h, q]",
                       {"score mod", "'bias'", "[2, 3]", "index 7 in dimension 1", "q = 7"}));
  EXPECT_TRUE(explains("((unused[q] > 0) | (q > 0)) + q // kv", {"7 by zero", "kv = 0"}));
}

TEST(Graphs, MarkFloatsThatDecideAStepAsExact) {
  const ScoreMod mod = ScoreMod::parse("where(sqrt(q) < 3, tanh(score) // log(kv), exp(h))");
  std::vector<Op> exact;
  for (const expr::Node& node : graph_of(mod).nodes) {
    if (node.exact && node.op != Op::cast && node.op != Op::constant) {
      exact.push_back(node.op);
    }
  }
  EXPECT_EQ(exact, (std::vector{Op::sqrt, Op::log}));
  EXPECT_EQ(graph_of(mod).uses(), expr::kUsesScore | expr::kUsesH | expr::kUsesQ | expr::kUsesKv);
  // In float64, 2^24 + 1 is above 2^24.
  EXPECT_EQ(run_expr(to_float(at().q) > 0x1p24, {.q = (1 << 24) + 1}).value.i, 0);
}

TEST(Limits, LongChainsAndLargeGraphsAreRefused) {
  const auto chain = [](int length) {
    return ScoreMod([&](Expr score, auto...) {
      for (int i = 0; i < length; ++i) {
        score = sin(score);
      }
      return score;
    });
  };
  EXPECT_TRUE(round_trips(chain(expr::kMaxDepth)));
  EXPECT_TRUE(fails_with(ErrorCode::limit_exceeded, {"1024"}, [&] { chain(1'000'000); }));

  std::vector<Expr> parts;
  parts.reserve(std::size_t{2} * expr::kMaxNodes);
  for (int i = 0; i < expr::kMaxNodes; ++i) {
    parts.push_back(at().q * i == at().kv);
  }
  for (std::size_t i = 0; i + 1 < parts.size(); i += 2) {
    parts.push_back(parts[i] | parts[i + 1]);
  }
  EXPECT_TRUE(
      fails_with(ErrorCode::limit_exceeded, {"4096"}, [&] { expr::compile(parts.back()); }));
}

TEST(Tracing, ThreadsShareCapturesAndMods) {
  const Captured table(std::vector<int>{1, 2, 3});
  const MaskMod base([&](Index, Index, Index q, Index kv) { return table(q) > kv; });
  std::vector<std::string> texts(4);
  std::vector<std::thread> threads;
  threads.reserve(texts.size());
  for (std::string& text : texts) {
    threads.emplace_back([&] {
      for (int i = 0; i < 50; ++i) {
        text = to_string(base & [&](Index b, Index, Index, Index) { return table(b) == 1; });
      }
    });
  }
  std::ranges::for_each(threads, &std::thread::join);
  EXPECT_EQ(texts, std::vector<std::string>(4, "(table[q] > kv) & (table[b] == 1)"));
}

}  // namespace
}  // namespace flexattn::test
