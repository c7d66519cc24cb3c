// The oracle of the other tests, against the definition of attention written out plainly.

#include <gtest/gtest.h>

#include <cmath>

#include "support/indices.h"
#include "support/oracle.h"

namespace flexattn::test {
namespace {

using std::int64_t;

// A variant in ordinary C++, which shares nothing with the library's graphs. It takes the tensors'
// own indices, so offsets and lengths are part of it.
struct ByHand {
  // The logit of a pair whose dot product is `dot`, or nothing if the pair is hidden.
  std::function<std::optional<double>(double dot, int64_t b, int64_t h, int64_t q, int64_t kv)>
      logit;
  std::vector<double> sinks = {};
};

void expect_same_as(const ByHand& hand, Problem problem) {
  problem.out_dtype = DType::f32;
  const Outputs got = run(problem, reference().execution);
  const auto expect_rounded = [](double value, double exact) {
    EXPECT_TRUE(value == exact || std::abs(value - exact) <= 0x1p-24 * std::abs(value) + 1e-13)
        << value << " is not " << exact;
  };
  const int64_t group = problem.q.size(1) / problem.k.size(1);
  for_each_index(got.lse.sizes(), [&](const Dims& row) {
    const auto [b, h, q] = std::tuple(row[0], row[1], row[2]);
    const Tensor keys = problem.k.select(0, b % problem.k.size(0)).select(0, h / group);
    const Tensor values = problem.v.select(0, b % problem.v.size(0)).select(0, h / group);
    double total = hand.sinks.empty() ? 0 : std::exp(hand.sinks[h]);
    double largest = -kInf;
    std::vector<double> sums(values.size(1));
    for (int64_t kv = 0; kv < keys.size(0); ++kv) {
      double dot = 0;
      for (int64_t d = 0; d < keys.size(1); ++d) {
        dot += problem.q.get({b, h, q, d}) * keys.get({kv, d});
      }
      const double logit = hand.logit(dot, b, h, q, kv).value_or(-kInf);
      largest = std::max(largest, logit);
      total += std::exp(logit);
      for (int64_t d = 0; d < values.size(1); ++d) {
        sums[d] += std::exp(logit) * values.get({kv, d});
      }
    }
    SCOPED_TRACE("row " + to_string(row));
    expect_rounded(got.lse.get(row), std::log(total));
    expect_rounded(got.max_scores.get(row), largest);
    for (int64_t d = 0; d < values.size(1); ++d) {
      expect_rounded(got.out.get({b, h, q, d}), total > 0 ? sums[d] / total : 0);
    }
  });
}

std::optional<double> if_visible(bool visible, double logit) {
  return visible ? std::optional(logit) : std::nullopt;
}

TEST(Reference, PlainAttentionInAnyLayout) {
  for (const DType dtype : kDTypes) {
    for (const Layout layout : kLayouts) {
      Problem problem(dtype, {2, 6, 2, 3, 9, 16, 5, layout == Layout::padded});
      for (Tensor* input : {&problem.q, &problem.k, &problem.v}) {
        *input = guarded_copy(*input, dtype, layout);
      }
      problem.out_layout = layout;
      expect_same_as({[](double dot, auto... /*position*/) { return dot / 4; }}, problem);
    }
  }
}

TEST(Reference, ModsOffsetsLengthsAndSinks) {
  const std::vector<double> sinks = {0.5, -1, 3, -kInf};
  const std::vector<float> slopes = {9, 9, 0.5, 0.25, -0.125, 0};
  const std::vector<int64_t> starts = {-8, 20};
  const std::vector<int64_t> lengths = {40, 27};
  const ByHand hand = {[&](double dot, int64_t b, int64_t h, int64_t q, int64_t kv) {
                         const int64_t behind = (q + 5 + starts[b]) - (kv + 3);
                         const double score = -0.375 * dot - double{slopes[h + 2]} * behind;
                         return if_visible(kv < lengths[b] && behind >= 0 && behind < 7,
                                           2 * std::tanh(score / 2));
                       },
                       sinks};
  for (const DType dtype : kDTypes) {
    expect_same_as(hand,
                   Problem(dtype, {2, 4, 2, 20, 40, 5, 3},
                           {.score_mod = compose(scores::alibi(Tensor(slopes)), scores::softcap(2)),
                            .mask_mod = masks::sliding_window(7),
                            .scale = -0.375,
                            .sinks = sinks,
                            .q_offset = 5,
                            .q_offsets = starts,
                            .kv_offset = 3,
                            .head_offset = 2,
                            .kv_lens = lengths}));
  }
}

TEST(Reference, MasksAsModsAndAsBlocks) {
  const Tensor ids =
      tabulate(DType::i32, {2, 150}, [](const Dims& i) { return i[1] / (40 + 99 * i[0]); });
  const Tensor bias = random_tensor(DType::f16, {2, 150, 150}, 1);
  const ByHand hand = {[&](double dot, int64_t b, int64_t h, int64_t q, int64_t kv) {
    return if_visible(ids.get({b, q}) == ids.get({b, kv}) && kv + 10 * h <= q,
                      dot + bias.get({h, q, kv}));
  }};
  const MaskMod mod = masks::document(ids) & MaskMod::parse("kv + 10 * h <= q");
  Problem problem(DType::f32, {2, 2, 1, 150, 150, 1},
                  {.score_mod = scores::dense_bias(bias), .mask_mod = mod});
  expect_same_as(hand, problem);
  problem.options.mask_mod = {};
  problem.options.block_mask = BlockMask::create(mod, {2, 2, 150, 150, 16, 24});
  expect_same_as(hand, problem);
}

TEST(Oracle, RejectsWhatIsJustOutsideTheBound) {
  for (const auto& [dtype, bound] :
       {std::pair(DType::f32, 0x1p-19), {DType::bf16, 0x1p-6}, {DType::f16, 0x1p-9}}) {
    // The output is 0 and sum(p * |v|) is 2. The hidden third key must not widen the bound.
    Problem problem = mean_position(dtype, {.q_len = 1, .kv_len = 3},
                                    {.score_mod = ScoreMod::parse("where(kv == 2, -3e38, score)")});
    fill(problem.v.select(2, 0), 2);
    fill(problem.v.select(2, 1), -2);
    const Oracle oracle(problem);
    const auto accepts = [&](Tensor Outputs::* member, double error) {
      const Outputs outputs = run(problem, reference().execution);
      const Tensor flat = (outputs.*member).view({(outputs.*member).numel()});
      flat.set({0}, flat.get({0}) + error);
      return static_cast<bool>(oracle.accepts(outputs));
    };
    EXPECT_TRUE(accepts(&Outputs::out, 1.9 * bound));
    for (const auto member : {&Outputs::out, &Outputs::lse, &Outputs::max_scores}) {
      EXPECT_TRUE(accepts(member, 0));
      EXPECT_FALSE(accepts(member, member == &Outputs::out ? -2.1 * bound : -1.1 * 0x1p-19));
      EXPECT_FALSE(accepts(member, kNan));
    }
  }
}

}  // namespace
}  // namespace flexattn::test
