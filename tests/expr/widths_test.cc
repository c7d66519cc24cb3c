// Which floats are float64, in each language, and where they are narrowed again.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "expr/compile.h"
#include "expr/parse.h"
#include "expr/probe.h"
#include "expr/ranges.h"
#include "flexattn/block_mask.h"
#include "support/errors.h"

namespace flexattn::test {
namespace {

using expr::Language;
using expr::Op;
using expr::Type;

constexpr std::int64_t kLength = 128;

template <class T>
Captured counting_from(T first, const char* name) {
  std::vector<T> values(kLength);
  std::iota(values.begin(), values.end(), first);
  return Captured(std::move(values), name);
}

const std::vector<Captured>& tables() {
  static const std::vector<Captured> made = {
      counting_from(1.7e9, "t"),
      counting_from<std::int64_t>(1'700'000'000, "n"),
      counting_from(0.5, "w"),
      counting_from(0.1F, "f"),
      Captured(counting_from(1.7e9, "").values().view({kLength, 1}), "rows"),
      Captured(std::vector<double>{1}, "one"),
      Captured(std::vector<double>{1e-60, 1e-61, -1e300, -kInf}, "far")};
  return made;
}

expr::Graph compiled(const std::string& text, Type type, Language language) {
  return expr::compile(expr::parse(text, tables(), type, language));
}

bool is_causal(const expr::Graph& graph) {
  for (std::int64_t q = 0; q < kLength; q += 9) {
    for (std::int64_t kv = 0; kv < kLength; ++kv) {
      if ((run(graph, {.q = q, .kv = kv}).value.i != 0) != (kv <= q)) {
        return false;
      }
    }
  }
  return true;
}

TEST(Widths, TimestampsGiveACausalMask) {
  for (const char* text : {"t[kv] <= t[q]",
                           "t[kv] - 1 <= t[q] - 0.1",
                           "t[kv] < 1700000000.5 + q",
                           "t[kv] - 1.7e9 <= q * 1.0",
                           "t[kv] <= t[q] + where(h == 0, 0.1, 0.2)",
                           "t[kv] / 60 <= t[q] / 60",
                           "t[kv] // 0.5 <= floor(t[q] * 2)",
                           "int(t[kv]) / 60 <= int(t[q]) / 60",
                           "float(t[kv]) <= float(t[q])",
                           "log(t[kv]) <= log(t[q])",
                           "dot(rows[kv], one) <= dot(rows[q], one)",
                           "t[kv] <= n[q]",
                           "n[kv] / 60 <= n[q] / 60",
                           "n[kv] < n[q] + 0.5",
                           "n[kv] <= n[q] + f[0]",
                           "float(n[kv]) <= float(n[q])",
                           "n[kv] - q < 1700000000.5",
                           "kv + 1.7e9 <= q + 1.7e9",
                           "(kv + 1700000000) / 60 <= (q + 1700000000) / 60",
                           "(kv <= q) & (q < 2 ** 64) & (-10 ** 30 < kv)"}) {
    const MaskMod mod = MaskMod::parse(text, tables());
    EXPECT_TRUE(is_causal(graph_of(mod))) << text;
    EXPECT_TRUE(round_trips(mod)) << to_string(mod);
  }
  const Captured& t = tables()[0];
  const MaskMod traced(
      [&](auto, auto, auto q, auto kv) { return t(kv) < 1700000000.5 + q && Expr(kv) < SIZE_MAX; });
  EXPECT_TRUE(is_causal(graph_of(traced)));
}

TEST(Widths, RangeAnalysisDecidesBlocksOfTimestamps) {
  for (const char* text :
       {"t[kv] <= t[q] - 0.1", "t[kv] // 2 < t[q] // 2", "n[kv] / 60 < n[q] / 60"}) {
    const MaskMod mod = MaskMod::parse(text, tables());
    const expr::Graph& graph = graph_of(mod);
    const auto over = [&](Span q, Span kv) {
      std::vector<expr::Range> ranges(graph.nodes.size());
      expr::analyze(graph, expr::live_tables(graph), {{0, 1}, {0, 1}, q, kv}, kLength, ranges);
      return ranges[graph.result];
    };
    EXPECT_TRUE(over({16, 32}, {0, 16}).always()) << text;
    EXPECT_TRUE(over({0, 16}, {16, 32}).never()) << text;
    const BlockMask mask = BlockMask::create(mod, {{}, {}, kLength, kLength, 16, 16});
    EXPECT_EQ(mask.block(0, 0, 1, 0), BlockKind::full);
    EXPECT_EQ(mask.block(0, 0, 1, 1), BlockKind::partial);
    EXPECT_EQ(mask.block(0, 0, 1, 2), BlockKind::empty);
  }
}

TEST(Widths, EachLanguageHasItsOwnRuleForIntegers) {
  const struct {
    const char* text;
    std::int64_t q;
    bool native;
    bool numpy;
    bool pytorch;
  } cases[] = {{"n[q] / 60 > n[0] / 60", 1, true, true, false},
               {"q * 0.07 > 7", 100, false, true, false},
               {"double(q) * 0.07 > 7", 100, true, true, true},
               {"f[q] == 0.1", 0, true, true, true},
               {"t[q].float() == t[0].float()", 1, true, true, true},
               {"float(t[q]) == float(t[0])", 1, false, false, true},
               {"2 ** -q > 0", 1, true, true, false},
               {"(q - 2) ** -q == -1", 1, true, true, true}};
  for (const auto& c : cases) {
    for (const auto& [language, want] : {std::pair(Language::native, c.native),
                                         {Language::numpy, c.numpy},
                                         {Language::pytorch, c.pytorch}}) {
      const MaskMod mod([&, language = language](auto...) {
        return expr::parse(c.text, tables(), Type::boolean, language);
      });
      const Outcome outcome = run(graph_of(mod), {.q = c.q});
      EXPECT_EQ(outcome.value.i != 0, want) << c.text << " in " << static_cast<int>(language);
      EXPECT_FALSE(outcome.fault) << c.text;
      EXPECT_TRUE(round_trips(mod)) << to_string(mod);
    }
  }
}

TEST(Widths, LiteralsPast64BitsWrapOnlyAsIntegers) {
  const auto value = [](const char* text) {
    return run(graph_of(ScoreMod::parse(text, tables())), {.q = 5}).value.f;
  };
  EXPECT_EQ(value("score - 2 ** 70"), -0x1p70);
  EXPECT_EQ(value("min(q, 1 << 64)"), 5);
  EXPECT_EQ(value("q & (2 ** 64 - 1)"), 5);
  EXPECT_EQ(value("min(q, 2 ** 63 - 1) >> 1"), 2);
  EXPECT_TRUE(fails_with(ErrorCode::bad_expression, {"64"}, [&] { value("q % 2 ** 63"); }));
  EXPECT_TRUE(fails_with(ErrorCode::bad_expression, {"64"}, [&] { value("t[2 ** 64]"); }));
}

// Of the nodes that depend on the score or on both positions, but for reads.
int float64_operations(const expr::Graph& graph) {
  return static_cast<int>(std::ranges::count_if(graph.nodes, [](const expr::Node& node) {
    const int both = expr::kUsesQ | expr::kUsesKv;
    return node.type == Type::float64 && node.op != Op::read &&
           ((node.uses & expr::kUsesScore) != 0 || (node.uses & both) == both);
  }));
}

TEST(Narrowing, OrdinaryModsRunInFloat32AndPrintAsTheyWereWritten) {
  for (const char* text :
       {"score + w[h] * (kv - q)", "score + w[kv - q]", "score * w[h] + w[kv - q]",
        "score + f[h] * (kv - q)", "w[h] * tanh(score / w[h])", "score - (n[q] - n[kv]) * 0.1",
        "tanh((score + w[h] * (kv - q)) / 30.0) * 30.0", "where(q >= kv, score + w[q], -inf)"}) {
    for (const Language language : {Language::native, Language::numpy, Language::pytorch}) {
      const ScoreMod mod(
          [&](auto...) { return expr::parse(text, tables(), Type::float32, language); });
      EXPECT_EQ(float64_operations(graph_of(mod)), 0) << text;
      EXPECT_EQ(to_string(mod), text);
    }
  }
}

// With every float32 rounded, as a backend has it.
double in_float32(const std::string& text, const expr::Position& at) {
  expr::Graph graph = compiled(text, Type::float32, Language::native);
  for (expr::Node& node : graph.nodes) {
    node.exact = node.op != Op::cast || node.exact;
  }
  return run(graph, at, 0.25).value.f;
}

TEST(Narrowing, KeepsWhatFloat32WouldLose) {
  const std::vector<std::pair<const char*, double>> cases = {
      {"score - (t[q] - t[kv]) / 60", 0.2},
      {"score + t[kv] - t[q]", -2.75},
      {"t[kv] + score - 1.7e9", 2.25},
      {"score * (t[q] / 60 - t[kv] / 60)", 0.0125},
      {"score + (max(t[q], t[kv]) - n[kv])", 3.25},
      {"score + sin(t[q]) * 1", 0.25 + std::sin(1700000005.0)},
      {"score + t[q] % 4", 1.25},
      {"score + far[0] / far[1]", 10.25},
      {"score + far[0] * 1e60", 1.25},
      {"score + log(far[0])", 0.25 + std::log(1e-60)},
      {"score + far[2] * (q < kv)", 0.25},
      {"score - 1e300 * (q < kv)", 0.25},
      {"score + dot(rows[q], one) - dot(rows[kv], one)", 3.25}};
  for (const auto& [text, want] : cases) {
    EXPECT_NEAR(in_float32(text, {.q = 5, .kv = 2}), want, 2e-5) << text;
    EXPECT_TRUE(round_trips(ScoreMod::parse(text, tables()))) << text;
  }
  EXPECT_EQ(in_float32("score + far[2]", {}), -std::numeric_limits<float>::max());
  EXPECT_EQ(in_float32("score + far[3]", {}), -kInf);
  EXPECT_EQ(float64_operations(compiled("score + t[kv] - t[q]", Type::float32, Language::numpy)),
            1);
}

}  // namespace
}  // namespace flexattn::test
