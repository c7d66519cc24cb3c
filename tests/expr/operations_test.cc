// What holds for every row of the table of operations.

#include "support/operations.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "expr/differentiate.h"
#include "expr/probe.h"
#include "support/errors.h"

namespace flexattn::test {
namespace {

double slope_at(const ScoreMod& mod, double score) {
  const expr::Derivative derivative = expr::differentiate(graph_of(mod), {});
  std::vector<expr::Value> values(derivative.graph.nodes.size());
  expr::evaluate(derivative.graph, expr::live_tables(derivative.graph), {}, score, values);
  return values[derivative.slope].f;
}

TEST(Table, EveryFloatOperationHasItsCudaFormsAndEveryIntegerOneItsOwn) {
  for (const expr::Operation& row : expr::kOperations) {
    EXPECT_EQ(row.cuda.integer != nullptr, row.meaning.integer != nullptr) << row.form.name;
    EXPECT_EQ(row.cuda.float32 != nullptr, row.meaning.real != nullptr) << row.form.name;
    EXPECT_EQ(row.cuda.float64 != nullptr, row.meaning.real != nullptr) << row.form.name;
  }
}

TEST(Table, EveryOperationPrintsAndParsesBack) {
  const Captured table(std::vector<double>{1, 2}, "t");
  for (const auto& texts : {float_calls("score", "kv"), float_calls("t[q]", "0.1"),
                            float_calls("q / 3", "t[kv]"), integer_calls("q", "kv")}) {
    for (const std::string& text : texts) {
      EXPECT_TRUE(round_trips(ScoreMod::parse(text, {table}))) << text;
    }
  }
}

TEST(Table, EveryDerivativeMatchesFiniteDifferences) {
  constexpr double kStep = 1e-6;
  for (const std::string width : {"score", "double(score)"}) {
    for (const std::string& text : float_calls(width + " * 3", "2 - " + width)) {
      const ScoreMod mod = ScoreMod::parse(text);
      const auto value = [&](double score) { return run(graph_of(mod), {}, score).value.f; };
      for (const double score : {0.3, 0.9}) {
        const double difference = (value(score + kStep) - value(score - kStep)) / (2 * kStep);
        EXPECT_NEAR(slope_at(mod, score), text.starts_with("stop_gradient") ? 0 : difference, 1e-5)
            << text;
      }
    }
  }
}

TEST(StopGradient, KeepsEveryValueAndPassesNoGradient) {
  const ScoreMod stopped([](auto score, auto...) { return stop_gradient(score); });
  for (const double score : {-0.0, 1e-45, 0.1, 3e38, -kInf, kNan}) {
    EXPECT_TRUE(same_float(run(graph_of(stopped), {}, score).value.f, score));
  }
  EXPECT_EQ(to_string(stopped), "stop_gradient(score)");
  EXPECT_EQ(slope_at(ScoreMod::parse("score * stop_gradient(score)"), 3), 3);
  EXPECT_EQ(slope_at(ScoreMod::parse("score + stop_gradient(sqrt(score))"), 0), 1);
  EXPECT_EQ(to_string(MaskMod::parse("stop_gradient(stop_gradient(q) >= kv)")), "q >= kv");

  const std::vector<Captured> tables = {Captured(std::vector<double>{2}, "frozen"),
                                        Captured(std::vector<float>{3}, "learned")};
  const ScoreMod mod = ScoreMod::parse("score + stop_gradient(frozen[h]) * learned[h]", tables);
  const expr::Derivative derivative = expr::differentiate(graph_of(mod), std::array{0, 1});
  ASSERT_EQ(derivative.terms.size(), 1U);
  EXPECT_EQ(graph_of(mod).names[derivative.terms[0].table], "learned");
}

TEST(Powers, AnExponentThatIsWrittenNegativeGivesAFloat) {
  const ScoreMod traced([](auto score, auto, auto h, auto q, auto kv) {
    return score - pow(2, -(h + 1)) * abs(q - kv);
  });
  for (const ScoreMod& mod : {traced, ScoreMod::parse("score - 2 ** -(h + 1) * abs(q - kv)"),
                              ScoreMod::parse("score - 2 ** (-1 - h) * abs(q - kv)"),
                              ScoreMod::parse("score - 2 ** (-8 * (h + 1) // 8) * abs(q - kv)")}) {
    EXPECT_EQ(run(graph_of(mod), {.h = 0, .q = 1}).value.f, -0.5);
    EXPECT_EQ(run(graph_of(mod), {.h = 1, .q = 1}).value.f, -0.25);
    EXPECT_TRUE(round_trips(mod));
  }
}

TEST(Powers, AnyOtherNegativeExponentIsAFaultWhereItIsUsed) {
  const ScoreMod mod = ScoreMod::parse("score + 2 ** (h - 2)");
  EXPECT_EQ(run(graph_of(mod), {.h = 5}).value.f, 8);
  EXPECT_FALSE(run(graph_of(mod), {.h = 2}).fault);
  EXPECT_TRUE(run(graph_of(mod), {.h = 1}).fault);
  EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {"negative power -1", "2.0 **"},
                         [&] { expr::throw_fault(graph_of(mod), {}, {.h = 1}, 0); }));
  EXPECT_FALSE(run(graph_of(ScoreMod::parse("where(h > 1, 2 ** (h - 2), 0)")), {}).fault);
  EXPECT_EQ(run(graph_of(MaskMod::parse("q & 2 ** h == 4")), {.h = 2, .q = 5}).value.i, 1);

  const Outcome sign = run(graph_of(ScoreMod::parse("(-1) ** (q - kv)")), {.kv = 3});
  EXPECT_EQ(sign.value.f, -1);
  EXPECT_FALSE(sign.fault);
}

}  // namespace
}  // namespace flexattn::test
