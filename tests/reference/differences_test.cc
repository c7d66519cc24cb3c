// The reference's gradients, and the derivatives of graphs, against finite differences.

#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "core/access.h"
#include "expr/differentiate.h"
#include "expr/evaluate.h"
#include "support/gradients.h"
#include "support/indices.h"
#include "support/oracle.h"
#include "support/random_mod.h"

namespace flexattn::test {
namespace {

// A central difference of the fourth order.
double difference(const std::function<double(double)>& at, double step) {
  return (8 * (at(step) - at(-step)) - (at(2 * step) - at(-2 * step))) / (12 * step);
}

struct Evaluated {
  expr::Derivative derivative;
  std::vector<expr::Table> tables;
  std::vector<expr::Value> values;

  explicit Evaluated(const ScoreMod& mod)
      : derivative(expr::differentiate(*detail::Access::graph(mod), {})),
        tables(expr::live_tables(derivative.graph)),
        values(derivative.graph.nodes.size()) {}

  double node(expr::NodeId id, double score, const expr::Position& at = {}) {
    expr::evaluate(derivative.graph, tables, at, score, values);
    return values[id].f;
  }
};

TEST(Derivatives, OfRandomGraphsMatchFiniteDifferences) {
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    const ScoreMod mod = RandomMods(seed).score();
    Evaluated graph(mod);
    Random random(seed);
    for (int i = 0; i < 10; ++i) {
      const double score = 2 * random.bell();
      const expr::Position at{random.between(0, 1), random.between(0, 3), random.between(0, 63),
                              random.between(0, 63)};
      const double expected = difference(
          [&](double step) { return graph.node(graph.derivative.graph.result, score + step, at); },
          1e-6);
      EXPECT_NEAR(graph.node(graph.derivative.slope, score, at), expected,
                  1e-6 * (1 + std::abs(expected)))
          << to_string(mod) << " at " << score;
    }
  }
}

TEST(Derivatives, AtKinksAndBesideUnselectedInfinities) {
  const struct {
    const char* text;
    double score;
    double slope;
  } cases[] = {{"abs(score)", 0, 0},
               {"max(score, 0)", 0, 0.5},
               {"min(2 * score, score + 1)", 1, 1.5},
               {"floor(score) + score // 2", 0.5, 0},
               {"score % 0.75", 2, 1},
               {"7 % score", 2, -3},
               {"2 / score", 4, -0.125},
               {"sqrt(max(score, 0))", -1, 0},
               {"where(score > 0, log(score), score)", 0, 1},
               {"pow(score, 0.0 * q)", 0, 0},
               {"pow(0.0 * q, score)", 2, 0},
               {"pow(score, score)", 1, 1},
               {"-exp2(score) + q", 3, -8 * double{std::numbers::ln2_v<float>}},
               {"q - kv", 1, 0}};
  for (const auto& [text, score, slope] : cases) {
    Evaluated graph(ScoreMod::parse(text));
    EXPECT_EQ(graph.node(graph.derivative.slope, score), slope) << text;
  }
}

double loss_of(const Problem& problem, const Loss& loss) {
  const Outputs outputs = run(problem, reference().execution);
  double sum = 0;
  for (const auto& [value, weight] :
       {std::pair(outputs.out, loss.d_out), std::pair(outputs.lse, loss.d_lse)}) {
    for_each_index(value.sizes(), [&](const Dims& i) { sum += value.get(i) * weight.get(i); });
  }
  return sum;
}

TEST(ReferenceGradients, MatchFiniteDifferences) {
  const std::vector<Captured> tables = {Captured(random_tensor(DType::f32, {4}, 1, 0.3), "slopes"),
                                        Captured(random_tensor(DType::f32, {3}, 2), "buckets"),
                                        Captured(random_tensor(DType::f32, {}, 3), "gain"),
                                        Captured(random_tensor(DType::f32, {2, 3, 2}, 4), "left"),
                                        Captured(random_tensor(DType::f32, {5, 2}, 5), "right")};
  const ScoreMod mod = ScoreMod::parse(
      "3 * tanh((score * gain + slopes[h] * (kv - q)) / 3) + buckets[(kv - q) % 3] * buckets[-1]"
      " + sin(dot(left[b, q], right[kv]))",
      tables);
  for (const bool shared : {false, true}) {
    const Problem problem(DType::f32, {2, 4, 2, 3, 5, 3, 2, shared},
                          {.score_mod = mod,
                           .mask_mod = MaskMod::parse("kv != q + 1"),
                           .scale = 0.7,
                           .sinks = random_tensor(DType::f32, {4}, 6),
                           .kv_lens = integers({5, 3})});
    const Loss loss(problem);
    const NamedGradients found = differentiate(problem, loss, reference().execution);
    NamedGradients inputs = {
        {"q", problem.q}, {"k", problem.k}, {"v", problem.v}, {"sinks", problem.options.sinks}};
    for (const Captured& table : tables) {
      inputs["table " + table.name()] = table.values();
    }
    ASSERT_EQ(found.size(), inputs.size());
    for (const auto& [name, input] : inputs) {
      for_each_index(input.sizes(), [&](const Dims& i) {
        const double value = input.get(i);
        const double expected = difference(
            [&](double step) {
              input.set(i, value + step);
              return loss_of(problem, loss);
            },
            1.0 / 64);
        input.set(i, value);
        // The outputs are rounded to f32.
        EXPECT_NEAR(found.at(name).get(i), expected, 1e-4) << name << to_string(i);
      });
    }
  }
}

// The lse of such a row is the bias alone, even in float64.
TEST(ReferenceGradients, WeightsSumToOneUnderAHugeBias) {
  const Problem problem = mean_position(DType::f32, {.q_len = 1, .kv_len = 4, .qk_dim = 1},
                                        {.score_mod = ScoreMod::parse("score - 3e38")});
  Loss loss(problem, false);
  fill(loss.d_out, 1);
  EXPECT_TRUE(is_all(differentiate(problem, loss, reference().execution).at("v"), 0.25));
}

}  // namespace
}  // namespace flexattn::test
