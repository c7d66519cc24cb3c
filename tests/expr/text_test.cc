// Parsing, printing and simplification.

#include <gtest/gtest.h>

#include <array>
#include <map>
#include <string>
#include <vector>

#include "expr/compile.h"
#include "expr/operations.h"
#include "expr/parse.h"
#include "expr/probe.h"
#include "expr/scalar_ops.h"
#include "expr/term.h"
#include "support/errors.h"
#include "support/random.h"
#include "support/random_mod.h"

namespace flexattn::test {
namespace {

using detail::Fn;
using expr::Op;
using expr::Type;

std::vector<Captured> tables() {
  return {Captured(std::vector<int>{10, 20, 30, 40}, "t"),
          Captured(Tensor(std::vector<float>{1, 2, 3, 4, 5, 6}).view({2, 3}), "m"),
          Captured(Tensor(std::vector<float>{0.5F}).view({}), "gain")};
}

std::string repeat(const std::string& text, int count) {
  std::string repeated;
  for (int i = 0; i < count; ++i) {
    repeated += text;
  }
  return repeated;
}

TEST(Parse, FollowsPython) {
  // At score = 0.5, b = 0, h = 1, q = 3, kv = 2.
  const std::vector<std::pair<const char*, double>> cases = {
      {"1 + q * kv", 7},
      {"q - kv - 1", 0},
      {"q * 20 < 0.6 * 100", 0},
      {"q * 20 == -0.6 * -100", 1},
      {"q / kv", 1.5},
      {"-q // kv", -2},
      {"-q % 5", 2},
      {"12 // q * kv", 8},
      {"-q ** 2", -9},
      {"kv ** q ** 2", 512},
      {"kv ** -1", 0.5},
      {"~q + +1", -3},
      {"1 << q - 1", 4},
      {"q & 1 << 1", 2},
      {"1 | q ^ kv & 6", 1},
      {"q ^ 1 | 2", 2},
      {"q & 1 == 1", 1},
      {"q > kv > 1", 1},
      {"0 < q < kv", 0},
      {"1 < (q & 2) < 3", 1},
      {"not q < kv", 1},
      {"not q", 0},
      {"True or False and False", 1},
      {"not False and False", 0},
      {"1 if q < kv else 2 if b else 3", 3},
      {"1 + 1 if h else 5", 2},
      {"q_idx - kv_idx", 1},
      {"0x1F + 0b11 + 0o7 + 1_000 + 00", 1041},
      {"0x1e+1", 31},
      {".5 + 1. + 2.5e-1 + 1E+1", 11.75},
      {"float('-inf')", -kInf},
      {"float(\"+inf\")", kInf},
      {"-torch.inf", -kInf},
      {"math.nan", kNan},
      {"t[q] + t[-4]", 50},
      {"m[h, kv] + m[b][1]", 8},
      {"score * gain", 0.25},
      {"torch.dot(m[0], m[1,])", 32},
      {"torch.where(q > kv, 1, 2,)", 1},
      {"min(q, 7, kv) + torch.maximum(q, kv)", 5},
      {"clamp(q, 0, 1)", 1},
      {"clamp(q, min=5)", 5},
      {"torch.clamp(q, max=2, min=0)", 2},
      {"(kv - q).abs().float() / 4", 0.25},
      {"int(score * 5) + bool(q)", 3},
      {"(d := q + kv) * d", 25},
      {"(x := q * q, y := x + 1, x * y)[-1]", 90},
      {" q\n\t+ kv ", 5},
      {"# q \xe2\x89\xa5 0\r\n(q  # it's (\r + kv)\f# * 2", 5},
      {"\xef\xbb\xbfq + \\\n kv + \\\r\n 1\n", 6},
  };
  for (const auto& [text, want] : cases) {
    const double got = run(graph_of(ScoreMod::parse(text, tables())), {0, 1, 3, 2}, 0.5).value.f;
    EXPECT_TRUE(same_float(got, want)) << text << " gave " << got;
  }
}

TEST(Parse, ErrorsGiveTheColumnAndTheCause) {
  struct Case {
    std::string text;
    int column;
    std::string cause;
  };
  const std::vector<Case> cases = {
      {"", 1, "expected a value, found the end"},
      {"q >= ", 6, "expected a value"},
      {"(q >= kv", 9, "expected ')'"},
      {"q >= kv)", 8, "found ')'"},
      {"q = kv", 3, "'=='"},
      {"q >= k", 6, "available: b, h, q, kv, and the tables 'gain', 'm', 't'"},
      {"zeta(q) > 0", 1, "unknown function 'zeta'; available: clamp, where"},
      {"score > 0", 1, "a mask mod cannot use score"},
      {"q - kv", 1, "must give a boolean, not an integer"},
      {"q >= kv && b", 9, "use 'and'"},
      {"q ? 1 : 0", 3, "where"},
      {"q $ 1", 3, "'$'"},
      {"q \xe2\x89\xa5 kv", 3, "U+2265 (greater-than or equal to): write >="},
      {"\xef\xbb\xbfq\xc2\xa0> kv", 2, "no-break space"},
      {"q > \xce\xb1", 5, "U+03B1 ('\xce\xb1')"},
      {"q > \xe9", 5, "not UTF-8"},
      {"\xff\xfeq", 1, "is UTF-16"},
      {"q > \\ \nkv", 5, "last character"},
      {"# q > kv", 9, "found the end"},
      {std::string("q\0", 2), 2, "U+0000 (null)"},
      {"q > 1.0f", 5, "'1.0f' is not a number"},
      {"q > 0x", 5, "not a number"},
      {"q > 010", 5, "leading zero"},
      {"q > 9223372036854775808", 5, "does not fit"},
      {"q > float('a\nb')", 11, "'a?b' is not a float"},
      {"q > float('inf", 11, "never closed"},
      {"q >= kv & q - kv < 8", 9, "put each comparison in parentheses"},
      {"q >= kv & (q < 8)", 9, "put each comparison in parentheses"},
      {"q > 0.5 | (kv > 1)", 9, "put each comparison in parentheses"},
      {"q and kv > 0", 3, "takes booleans"},
      {"q[0] > 0", 2, "only a captured tensor"},
      {"0 < t[q, kv]", 5, "1 index, not 2"},
      {"m[q] > 0", 6, "2 indices, not 1"},
      {"t[q / 2] > 0", 1, "indexed by integers"},
      {"abs(q, kv) > 0", 1, "1 argument, not 2"},
      {"abs(x=q) > 0", 1, "no keyword 'x'"},
      {"clamp(q) > 0", 1, "min, max or both"},
      {"clamp(q, 0, min=1) > 0", 1, "min, max or both"},
      {"True if q", 10, "expected 'else'"},
      {"(q, kv) > 0", 9, "[-1]"},
      {"(q := 1) > 0", 2, "cannot be assigned"},
  };
  for (const Case& bad : cases) {
    const std::string column = "column " + std::to_string(bad.column) + ": ";
    EXPECT_TRUE(fails_with(ErrorCode::bad_expression, {column, bad.cause}, [&] {
      MaskMod::parse(bad.text, tables());
    })) << bad.text;
  }
  EXPECT_TRUE(fails_with(ErrorCode::bad_expression, {"line 3, column 6: ", "'k'"},
                         [] { MaskMod::parse("# Causal.\r\n(q\r\n  >= k)"); }));
}

TEST(Parse, AmbiguousNamesAreRefusedWhereUsed) {
  const Tensor values = std::vector<float>{7};
  const std::vector<Captured> clashing = {Captured(values, "b"), Captured(values, "t"),
                                          Captured(values, "t")};
  EXPECT_EQ(run(graph_of(ScoreMod::parse("b[h]", clashing)), {}).value.f, 7);
  EXPECT_TRUE(fails_with(ErrorCode::bad_expression, {"column 9", "'b' is both"},
                         [&] { ScoreMod::parse("score + b", clashing); }));
  EXPECT_TRUE(fails_with(ErrorCode::bad_expression, {"more than one", "'t'"},
                         [&] { ScoreMod::parse("t[0]", clashing); }));
}

TEST(Parse, LimitsAreEnforced) {
  const auto exceeds = [](const std::string& text, const char* limit) {
    return fails_with(ErrorCode::limit_exceeded, {limit}, [&] { ScoreMod::parse(text, tables()); });
  };
  const int deepest = expr::kMaxNesting;
  EXPECT_EQ(to_string(ScoreMod::parse(repeat("(", deepest) + "score" + repeat(")", deepest))),
            "score");
  for (const char* opener :
       {"(", "-", "+", "~", "not ", "abs(", "t[", "2 ** ", "1 if q else ", "(x := "}) {
    EXPECT_TRUE(exceeds(repeat(opener, 10000) + "q", "100 levels")) << opener;
  }
  EXPECT_TRUE(exceeds("q" + repeat(" + q", 10000), "1024"));
  EXPECT_TRUE(exceeds("q" + repeat(".abs()", 10000), "1024"));
  EXPECT_TRUE(exceeds("q" + std::string(expr::kMaxTextBytes, ' '), "262144"));
}

TEST(Print, ShowsTheSimplifiedGraph) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"score * 1 - 0 + (q + 0) * 1", "score + q"},
      {"score + 0.0", "score + 0.0"},
      {"score * 0", "score * 0.0"},
      {"score - score", "score - score"},
      {"score / 4 + score / 3", "score * 0.25 + score / 3.0"},
      {"(score + 1) + 2", "score + 1.0 + 2.0"},
      {"gain * (kv - q)", "gain * (kv - q)"},
      {"score + ((q + 5) - 7)", "score + (q - 2)"},
      {"score ** 3 + (q * 0.1) ** 3", "score * score * score + (q * 0.1) ** 3.0"},
      {"score + (not q < kv)", "score + (q >= kv)"},
      {"score + (not score < 1)", "score + ~(score < 1.0)"},
      {"score + (q * kv - kv * q)", "score + 0.0"},
      {"score + ((q > b) & ((q > b) & (h < 2)))", "score + ((q > b) & (h < 2))"},
      {"score if 2 > 1 else t[99]", "score"},
      {"(-2.0) ** score - -0.0", "(-2.0) ** score - -0.0"},
      {"min(score, nan) + 1e30 * 1e30", "min(score, nan) + inf"},
      {"score + max(q, -1 << 63)", "score + max(q, -9223372036854775807 - 1)"},
  };
  for (const auto& [text, want] : cases) {
    EXPECT_EQ(to_string(ScoreMod::parse(text, tables())), want);
  }
}

TEST(Print, FloatConstantsRoundTrip) {
  Random random(1);
  // The first one's shortest text, read as float64, rounds to its neighbour.
  std::vector<float> values = {7.038531e-26F, 1e-45F, 3.4028235e38F, 16777216.0F, 1e20F};
  for (int i = 0; i < 300; ++i) {
    values.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(random.next())));
  }
  for (const float value : values) {
    EXPECT_TRUE(round_trips(ScoreMod([&](auto score, auto...) { return score * value; }))) << value;
  }
}

TEST(Print, GivesCapturesDistinctUsableNames) {
  std::vector<Captured> captures;
  for (const char* name :
       {"", "table", "x", "x", "q", "if", "layer.0/w", "7", "t0", "abs", "torch"}) {
    captures.emplace_back(Tensor::zeros(DType::f32, {}), name);
  }
  const ScoreMod mod([&](Expr score, auto...) {
    for (const Captured& captured : captures) {
      score += abs(captured());
    }
    return score * score;
  });
  const std::vector<std::string> want = {"table_2",   "table",  "x",  "x_2", "q_table", "if_table",
                                         "layer_0_w", "table7", "t0", "abs", "torch"};
  EXPECT_EQ(graph_of(mod).names, want);
  EXPECT_EQ(mod.captures(), captures);
  EXPECT_TRUE(round_trips(mod));
}

TEST(Print, SharedPartsAreWrittenOnce) {
  const ScoreMod mod([](Expr score, auto...) {
    for (int i = 0; i < 300; ++i) {
      score = sin(score) * cos(score);
    }
    return score;
  });
  EXPECT_LT(to_string(mod).size(), 20000U);
  EXPECT_TRUE(round_trips(mod));
}

TEST(Print, RandomModsRoundTrip) {
  RandomMods mods(2, {.q_len = 20, .kv_len = 30, .faults = true, .depth = 4});
  for (int i = 0; i < 200; ++i) {
    const MaskMod mask = mods.mask();
    const ScoreMod score = mods.score();
    ASSERT_TRUE(round_trips(mask)) << to_string(mask);
    ASSERT_TRUE(round_trips(score)) << to_string(score);
  }
}

TEST(RandomMods, CoverEveryOperationAndStayTame) {
  RandomMods mods(3);
  std::array<bool, static_cast<int>(Op::cast) + 1> seen = {};
  for (int i = 0; i < 1200; ++i) {
    for (const expr::Graph& graph : {graph_of(mods.mask()), graph_of(mods.score())}) {
      for (const expr::Node& node : graph.nodes) {
        seen[static_cast<int>(node.op)] = true;
      }
      for (std::int64_t q = 0; q < 64; q += 7) {
        const Outcome outcome = run(graph, {q % 2, q % 4, q, (q * 9 + i) % 64}, i % 11 - 5);
        ASSERT_FALSE(outcome.fault);
        ASSERT_LT(std::abs(outcome.value.f), 30);
      }
    }
  }
  EXPECT_EQ(std::ranges::count(seen, false), 0);
}

// Evaluates an expression as it was written, rounding each float, with no graph and no rewriting.
class Interpreter {
 public:
  explicit Interpreter(const expr::Position& at) : at_(at) {}

  Outcome operator()(const Expr& value) {
    const expr::Term& term = expr::term_of(value);
    if (!known_.contains(&term)) {
      known_[&term] = compute(term);
    }
    return known_[&term];
  }

  // Whether it has met a cast from float64 to float32, beneath which a graph may round sooner.
  bool narrows() const {
    return std::ranges::any_of(known_, [](const auto& entry) {
      const expr::Term& term = *entry.first;
      return term.op == Op::cast && term.type == Type::float32 &&
             term.args[0].type() == ExprType::float64;
    });
  }

 private:
  Outcome compute(const expr::Term& term) {
    if (term.args.empty()) {
      return {term.op == Op::constant ? term.constant
                                      : expr::Value{term.op == Op::q ? at_.q : at_.kv}};
    }
    std::vector<Outcome> args;
    std::vector<expr::Value> values;
    bool fault = false;
    for (const Expr& arg : term.args) {
      args.push_back((*this)(arg));
      values.push_back(args.back().value);
      fault = fault || args.back().fault;
    }
    if (term.table) {
      const Tensor& table = term.table->values();
      const std::int64_t size = table.size(0);
      const std::int64_t index = values[0].i < 0 ? values[0].i + size : values[0].i;
      const double entry = table.get({std::clamp<std::int64_t>(index, 0, size - 1)});
      return {expr::is_floating(term.type) ? expr::Value{.f = entry}
                                           : expr::Value{.i = static_cast<std::int64_t>(entry)},
              fault || index < 0 || index >= size};
    }
    if (term.op == Op::where) {
      fault = args[0].fault || args[values[0].i != 0 ? 1 : 2].fault;
    }
    if (term.type == Type::boolean && (term.op == Op::bit_and || term.op == Op::bit_or)) {
      for (const Outcome& side : args) {
        fault = fault && (side.fault || (side.value.i != 0) != (term.op == Op::bit_or));
      }
    }
    const auto value = expr::fold(term.op, term.type, expr::term_of(term.args[0]).type, values);
    return {value.value_or(expr::Value{}), fault || !value};
  }

  expr::Position at_;
  std::map<const expr::Term*, Outcome> known_;
};

// Operations on recent values and on the constants that rules look for, so that rules fire often.
std::vector<Expr> tricky_expressions(Random& random) {
  const detail::Leaves at = detail::leaves();
  const Captured integers(std::vector<int>{0, 1, -1, 3});
  const Captured floats(Tensor(std::vector<double>{0.0, -0.0, kNan, kInf, -1.5, 0x1p-149})
                            .to(random.pick({DType::f32, DType::f64})));
  std::vector<Expr> pool = {at.q,        at.kv, floats(at.q), floats(at.kv % 6), integers(at.kv),
                            at.q < at.kv};
  const auto operand = [&]() -> Expr {
    if (random.one_in(4)) {
      return random.pick<Expr>({true, false, 0,   0,       1,    -1,   2,
                                3,    -2,    64,  kMin,    kMax, 0.0,  -0.0,
                                1.0,  2.0,   0.1, 0x1p127, kInf, kNan, at.q * 0 - 3});
    }
    return pool[pool.size() - random.between(1, random.one_in(2) ? 2 : std::ssize(pool))];
  };
  while (pool.size() < 16) {
    const Fn last = random.one_in(4) ? expr::forms().back().fn : Fn::where;
    const auto fn = random.one_in(4)
                        ? random.pick({Fn::logical_and, Fn::logical_or, Fn::logical_not, Fn::where})
                        : static_cast<Fn>(random.between(0, static_cast<int>(last)));
    const std::array<Expr, 3> args = {operand(), operand(), operand()};
    try {
      const Expr value =
          detail::call(fn, fn == Fn::where ? to_bool(args[0]) : args[0], args[1], args[2]);
      pool.push_back(random.one_in(10) ? integers(to_int(value)) : value);
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::bad_expression);
    }
  }
  return {pool.end() - 8, pool.end()};
}

TEST(Simplify, KeepsEveryValueAndFault) {
  Random random(4);
  int faults = 0;
  for (int round = 0; round < 1500; ++round) {
    for (const Expr& value : tricky_expressions(random)) {
      const ScoreMod mod([&](auto...) { return value; });
      ASSERT_TRUE(round_trips(mod)) << to_string(mod);
      expr::Graph graph = expr::compile(value);
      for (expr::Node& node : graph.nodes) {
        node.exact = expr::is_floating(node.type);
      }
      for (int i = 0; i < 6; ++i) {
        const auto index = [&] {
          return random.one_in(8) ? random.pick({kMin, kMax}) : random.between(-6, 6);
        };
        const expr::Position at = {.q = index(), .kv = index()};
        Interpreter interpreter(at);
        const Outcome want = interpreter(value);
        if (interpreter.narrows()) {
          break;
        }
        const Outcome got = run(graph, at);
        ASSERT_TRUE(got.fault == want.fault && got.value.i == want.value.i &&
                    same_float(got.value.f, want.value.f))
            << to_string(mod) << " at q = " << at.q << ", kv = " << at.kv << " in round " << round;
        faults += want.fault ? 1 : 0;
      }
    }
  }
  EXPECT_GT(faults, 1000);
}

}  // namespace
}  // namespace flexattn::test
