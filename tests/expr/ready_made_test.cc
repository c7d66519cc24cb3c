#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "expr/probe.h"
#include "flexattn/masks.h"
#include "flexattn/scores.h"
#include "support/errors.h"

namespace flexattn::test {
namespace {

using At = const expr::Position&;

constexpr std::int64_t kBatch = 2;
constexpr std::int64_t kHeads = 3;
constexpr std::int64_t kLength = 20;
constexpr double kScore = 1.75;

testing::AssertionResult agrees(const expr::Graph& graph,
                                const std::function<double(At)>& formula) {
  for (std::int64_t i = 0; i < kBatch * kHeads * kLength * kLength; ++i) {
    const std::int64_t pair = i / (kBatch * kHeads);
    const expr::Position at = {i % kBatch, i / kBatch % kHeads, pair / kLength, pair % kLength};
    const auto [value, fault] = run(graph, at, kScore);
    const double got = value.f + static_cast<double>(value.i);
    if (fault || !(std::abs(got - formula(at)) < 1e-6)) {
      return testing::AssertionFailure()
             << (fault ? "a fault and " : "") << got << ", not " << formula(at) << ", at " << at.b
             << ", " << at.h << ", " << at.q << ", " << at.kv;
    }
  }
  return testing::AssertionSuccess();
}

template <class Mod>
testing::AssertionResult is(const Mod& mod, const std::function<double(At)>& formula) {
  return agrees(graph_of(mod), formula);
}

// Values from 0 to `count` - 1 that follow no pattern along any dimension.
Tensor scrambled(DType dtype, const Dims& sizes, std::int64_t count) {
  Tensor table = Tensor::empty(dtype, sizes);
  const Tensor flat = table.view({table.numel()});
  for (std::int64_t i = 0; i < flat.numel(); ++i) {
    flat.set({i}, static_cast<double>((i * i * 31 + i * 7 + 3) % 1009 % count));
  }
  return table;
}

const std::vector<Dims>& dense_shapes() {
  static const std::vector<Dims> shapes = {{kLength, kLength},
                                           {kHeads, kLength, kLength},
                                           {kBatch, kHeads, kLength, kLength},
                                           {kBatch, 1, 1, kLength},
                                           {1, kHeads, kLength, 1}};
  return shapes;
}

TEST(Masks, ByPosition) {
  EXPECT_TRUE(is(masks::causal(), [](At p) { return p.kv <= p.q; }));
  EXPECT_TRUE(is(masks::sliding_window(1), [](At p) { return p.kv == p.q; }));
  EXPECT_TRUE(is(masks::sliding_window(4), [](At p) { return p.kv <= p.q && p.kv >= p.q - 3; }));
  EXPECT_TRUE(is(masks::window(2, 5), [](At p) { return p.kv >= p.q - 2 && p.kv <= p.q + 5; }));
  EXPECT_TRUE(is(masks::window(kMax, kMax), [](At) { return true; }));
  EXPECT_TRUE(is(masks::prefix_lm(6), [](At p) { return p.kv <= p.q || p.kv <= 5; }));
  EXPECT_TRUE(is(masks::chunked(6), [](At p) { return p.kv / 6 == p.q / 6; }));
  EXPECT_TRUE(is(masks::dilated(3), [](At p) { return std::abs(p.q - p.kv) % 3 == 0; }));
}

TEST(Masks, ByTable) {
  const std::vector<int> lengths = {4, 11};
  EXPECT_TRUE(is(masks::padding(lengths), [&](At p) { return p.kv < lengths[p.b]; }));
  EXPECT_TRUE(is(masks::padding(std::vector<int>{7}), [](At p) { return p.kv < 7; }));
  EXPECT_TRUE(
      is(masks::prefix_lm(lengths), [&](At p) { return p.kv <= p.q || p.kv < lengths[p.b]; }));
  for (const Dims& sizes : {Dims{kLength}, Dims{1, kLength}, Dims{kBatch, kLength}}) {
    const Tensor ids = scrambled(DType::i16, sizes, 3);
    const Tensor all = ids.expand({kBatch, kLength});
    EXPECT_TRUE(is(masks::document(ids),
                   [&](At p) { return all.get({p.b, p.q}) == all.get({p.b, p.kv}); }));
  }
  EXPECT_TRUE(run(graph_of(masks::document(std::vector<int>{0})), {.q = 1}).fault);
  for (const Dims& sizes : dense_shapes()) {
    const Tensor visible = scrambled(DType::boolean, sizes, 2);
    const Tensor all = visible.expand({kBatch, kHeads, kLength, kLength});
    EXPECT_TRUE(is(masks::dense(visible), [&](At p) { return all.get({p.b, p.h, p.q, p.kv}); }));
  }
}

TEST(ReadyMade, ModsOutliveTheVectorsThatTheyAreMadeFrom) {
  std::vector<int> ids(kLength, 1), lengths(kBatch, 5);
  std::vector<float> floats(kHeads, 0.5F);
  const MaskMod document = masks::document(ids), padding = masks::padding(lengths);
  const MaskMod prefix = masks::prefix_lm(lengths), viewing = masks::padding(std::span(lengths));
  const ScoreMod alibi = scores::alibi(floats), bias = scores::bias_table(floats);
  ids[3] = 2;
  std::ranges::fill(lengths, 9);
  std::ranges::fill(floats, 3.0F);
  EXPECT_TRUE(is(document, [](At) { return true; }));
  EXPECT_TRUE(is(padding, [](At at) { return at.kv < 5; }));
  EXPECT_TRUE(is(prefix, [](At at) { return at.kv <= at.q || at.kv < 5; }));
  EXPECT_TRUE(is(alibi, [](At at) { return kScore + 0.5 * static_cast<double>(at.kv - at.q); }));
  EXPECT_TRUE(is(bias, [](At) { return kScore + 0.5; }));
  EXPECT_TRUE(is(viewing, [](At at) { return at.kv < 9; }));
}

TEST(Masks, NeighborhoodsKeepTheirSizeAtTheBorders) {
  const MaskMod mod =
      masks::neighborhood_2d({.height = 4, .width = 5, .kernel_height = 3, .kernel_width = 2});
  const std::vector<int> top = {0, 0, 1, 1};
  const std::vector<int> left = {0, 0, 1, 2, 3};
  EXPECT_TRUE(is(mod, [&](At p) {
    const std::int64_t row = p.kv / 5 - top[p.q / 5];
    const std::int64_t column = p.kv % 5 - left[p.q % 5];
    return row >= 0 && row < 3 && column >= 0 && column < 2;
  }));
}

TEST(Masks, Combine) {
  const MaskMod causal = masks::causal();
  const MaskMod chunk = masks::chunked(4);
  EXPECT_TRUE(is(causal & chunk, [](At p) { return p.kv <= p.q && p.kv / 4 == p.q / 4; }));
  EXPECT_TRUE(is(causal | ~chunk, [](At p) { return p.kv <= p.q || p.kv / 4 != p.q / 4; }));
  EXPECT_EQ(to_string((causal && chunk) || !chunk), to_string((causal & chunk) | ~chunk));
  EXPECT_EQ(to_string(MaskMod() & causal), "q >= kv");
  EXPECT_FALSE((causal | MaskMod()).defined());
  EXPECT_EQ(to_string(~MaskMod()), "False");
}

TEST(Scores, MatchTheirFormulas) {
  const auto distance = [](At p) { return static_cast<double>(p.kv - p.q); };
  const std::vector<float> slopes = {0.5F, 2, -1};
  EXPECT_TRUE(is(scores::alibi(slopes), [&](At p) { return kScore + slopes[p.h] * distance(p); }));
  EXPECT_TRUE(is(scores::softcap(1.5), [](At) { return 1.5 * std::tanh(kScore / 1.5); }));
  EXPECT_TRUE(is(scores::relative_position(), [&](At p) { return kScore - distance(p); }));
  EXPECT_TRUE(is(scores::compose(scores::relative_position(), scores::softcap(4)),
                 [&](At p) { return 4 * std::tanh((kScore - distance(p)) / 4); }));
  EXPECT_EQ(to_string(compose(ScoreMod(), scores::relative_position())), "score + (q - kv)");

  const Tensor table = scrambled(DType::bf16, {kHeads, 9}, 100);
  const auto entry = [&](std::int64_t h, std::int64_t index) {
    return kScore + table.get({h, std::clamp<std::int64_t>(index, 0, 8)});
  };
  EXPECT_TRUE(is(scores::bias_table(table), [&](At p) { return entry(p.h, p.kv - p.q + 4); }));
  EXPECT_TRUE(is(scores::bias_table(table.select(0, 1), 8),
                 [&](At p) { return entry(1, p.kv - p.q + 8); }));
  for (const Dims& sizes : dense_shapes()) {
    const Tensor bias = scrambled(DType::f32, sizes, 100);
    const Tensor all = bias.expand({kBatch, kHeads, kLength, kLength});
    EXPECT_TRUE(is(scores::dense_bias(bias),
                   [&](At p) { return kScore + all.get({p.b, p.h, p.q, p.kv}); }));
  }
}

TEST(Scores, StandardAlibiSlopes) {
  const std::vector<std::vector<int>> exponents = {
      {8}, {1, 2, 3, 4, 5, 6, 7, 8}, {2, 4, 6, 8, 1, 3}};
  for (const std::vector<int>& want : exponents) {
    const ScoreMod mod = scores::alibi(std::ssize(want));
    for (std::int64_t h = 0; h < std::ssize(want); ++h) {
      EXPECT_EQ(run(graph_of(mod), {.h = h, .kv = 1}).value.f, std::ldexp(1.0, -want[h]));
    }
    EXPECT_TRUE(run(graph_of(mod), {.h = std::ssize(want)}).fault);
  }
}

TEST(Scores, KeepTheCallersCapture) {
  const Captured table(Tensor::zeros(DType::f32, {2, 3}));
  const Captured slopes(Tensor::zeros(DType::f32, {2}));
  const ScoreMod mod =
      compose(compose(scores::bias_table(table), scores::dense_bias(table)), scores::alibi(slopes));
  EXPECT_EQ(mod.captures(), (std::vector{table, slopes}));
}

TEST(ReadyMade, ArgumentsAreChecked) {
  const Tensor floats = Tensor::zeros(DType::f32, {2, 3});
  const Tensor integers = Tensor::zeros(DType::i32, {2, 3});
  const std::vector<std::pair<const char*, std::function<void()>>> cases = {
      {"at least 1, not 0", [] { masks::sliding_window(0); }},
      {"left side must be at least 0, not -1", [] { masks::window(-1, 0); }},
      {"right side must be at least 0, not -2", [] { masks::window(0, -2); }},
      {"at least 0, not -1", [] { masks::prefix_lm(-1); }},
      {"at least 1, not 0", [] { masks::chunked(0); }},
      {"at least 1, not -3", [] { masks::dilated(-3); }},
      {"image of 4 x 4, but is 5 x 3", [] { masks::neighborhood_2d({4, 4, 5, 3}); }},
      {"not f32 of [2, 3]", [&] { masks::document(floats); }},
      {"not i32 of [2, 3]", [&] { masks::padding(integers); }},
      {"undefined", [] { masks::prefix_lm(Tensor()); }},
      {"must be booleans", [&] { masks::dense(floats); }},
      {"heads, not 0", [] { scores::alibi(0); }},
      {"not f32 of [2, 3]", [&] { scores::alibi(floats); }},
      {"not 0", [] { scores::softcap(0); }},
      {"not nan", [] { scores::softcap(kNan); }},
      {"its 3 entries, not 3", [&] { scores::bias_table(floats, 3); }},
      {"must be floats", [&] { scores::dense_bias(integers); }},
  };
  for (const auto& [words, call] : cases) {
    EXPECT_TRUE(is_refused({words}, call));
  }
}

}  // namespace
}  // namespace flexattn::test
