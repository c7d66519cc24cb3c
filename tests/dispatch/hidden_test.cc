// NaN and infinity reach the rows and keys that see them, and change no bit of any other.

#include <gtest/gtest.h>

#include <cmath>

#include "dispatch/ragged_batch.h"
#include "support/extremes.h"
#include "support/gradients.h"
#include "support/pools.h"

namespace flexattn::test {
namespace {

// Documents of 128 tokens, hidden from each other by a mask or by scores of -inf.
AttentionOptions documents(bool by_score) {
  if (by_score) {
    return {.score_mod = ScoreMod::parse("where(q // 128 == kv // 128, score, -inf)")};
  }
  return {.mask_mod = MaskMod::parse("q // 128 == kv // 128")};
}

TEST(Hidden, AnInfiniteValueReachesOneColumnOfItsOwnDocument) {
  on_every_target([](DType dtype, const Execution& execution) {
    for (const bool by_score : {false, true}) {
      const Problem problem(dtype, {.q_len = 256, .kv_len = 256}, documents(by_score));
      const Outputs expected = run(problem, execution);
      for (const auto& [column, value] : {std::pair(3, kInf), {4, -kInf}, {9, kNan}}) {
        problem.v.set({0, 0, 127 + column, column}, value);
        fill(expected.out.slice(2, 128, 256).select(3, column), value);
      }
      problem.v.set({0, 0, 200, 5}, kInf);
      problem.v.set({0, 0, 255, 5}, -kInf);
      fill(expected.out.slice(2, 128, 256).select(3, 5), kNan);
      const Outputs got = run(problem, execution);
      EXPECT_TRUE(compare("out", got.out, expected.out, [](Int /*element*/) { return 0; }));
      EXPECT_TRUE(same_bits(got.lse, expected.lse));
    }
  });
}

// Few rows and many, over keys that are split or not, with each head alone or all joined.
TEST(Hidden, KeysAndValuesOfEveryKernel) {
  const MaskMod mask = MaskMod::parse("(kv + h) % 5 != q % 4");
  std::uint64_t round = 0;
  for (const Shape& shape :
       {Shape{1, 4, 4, 1, 150, 32}, Shape{1, 3, 1, 1, 4200, 8}, Shape{1, 2, 2, 7, 131, 80},
        Shape{1, 1, 1, 50, 2100, 3}, Shape{1, 1, 1, 130, 139, 16, 21}}) {
    for (const DType dtype : kDTypes) {
      if (++round; !takes_turn()) {
        continue;
      }
      Problem clean(dtype, shape, {.mask_mod = mask}, round);
      clean.k = guarded_copy(clean.k, dtype, Layout::token_major);
      // With every fifth key spoilt, each row sees all of those or none.
      const auto spoilt = [&](double value) {
        Problem problem = clean;
        problem.k = guarded_copy(clean.k, dtype, Layout::token_major);
        problem.v = guarded_copy(clean.v, dtype, round % 2 == 0 ? Layout::strided : Layout::padded);
        fill(problem.v.slice(2, 0, shape.kv_len, 5), value);
        fill(problem.k.slice(2, 0, shape.kv_len, 10), kNan);
        return problem;
      };
      const Tensor reach = run(spoilt(kNan), reference().execution).out;
      ASSERT_GT(count_nans(reach), 0);
      ASSERT_LT(count_nans(reach), reach.numel());
      for (const Target& target : targets()) {
        SCOPED_TRACE(clean.describe() + " on " + target.name);
        const Outputs expected = run(clean, target.execution);
        const Outputs got = run(spoilt(kInf), target.execution);
        EXPECT_TRUE(differs_only_within(reach, got.out, expected.out, true));
        EXPECT_TRUE(differs_only_within(reach.select(3, 0), got.lse, expected.lse, true));
      }
    }
  }
}

// Causal attention of the rows before a spoilt token, whose values are all that is wrong with it.
TEST(Hidden, BitsDependNeitherOnTheThreadsNorOnOtherRows) {
  for (const DType dtype : kDTypes) {
    const Problem problem(dtype, {1, 2, 1, 300, 300}, {.mask_mod = masks::causal()});
    for (const Target& target : cpu_targets()) {
      SCOPED_TRACE(target.name);
      fill(problem.v.select(2, 201), 1);
      const Outputs clean = run(problem, target.execution);
      problem.v.set({0, 0, 201, 7}, kInf);
      Execution execution = target.execution;
      execution.threads = 1;
      const Outputs alone = run(problem, execution);
      EXPECT_TRUE(same_bits(alone.slice(2, 0, 201), clean.slice(2, 0, 201)));
      SerialPool many(23);
      execution.threads = 0;
      execution.pool = &many;
      EXPECT_TRUE(same_bits(run(problem, execution), alone));
    }
  }
}

// A draft token's siblings do not see it, and neither does the mask's window see the first tokens
// of a shared prefix.
TEST(Hidden, TreesAndSharedPrefixesInEveryStorage) {
  for (const DType storage : kStorageTypes) {
    for (const bool latent : {false, true}) {
      if (!takes_turn()) {
        continue;
      }
      const Model model{.dtype = size_of(storage) == 1 ? DType::bf16 : storage,
                        .storage = storage,
                        .heads = latent ? 32 : 2,
                        .kv_heads = 1,
                        .qk_dim = 32,
                        .v_dim = 16,
                        .latent = latent};
      Batch batch(model, {{3, 300}, {3, 290}}, {.mask_mod = MaskMod::parse("kv != 5")});
      batch.share(1, 0, 256);
      for (Sequence& sequence : batch.sequences) {
        sequence.parents = {-1, 0, 0};
      }
      const Call clean(batch, {.share_prefixes = true});
      for (const Sequence& sequence : batch.sequences) {
        for (const auto part : kStoredParts) {
          if (const Tensor& stored = sequence.stored.*part; stored.defined()) {
            poison(stored.select(0, sequence.kv_len - 2));
            poison(stored.select(0, 5));
          }
        }
        if (sequence.stored.v_scales.defined()) {
          fill(sequence.stored.v_scales.select(0, 5), latent ? kInf : 3e38);
        }
      }
      const Call spoilt(batch, {.share_prefixes = true});
      for (const Target& target : targets()) {
        SCOPED_TRACE(concat(storage, latent ? ", latent," : "", " on ", target.name));
        const Outputs expected = clean.run(target.execution);
        const Outputs got = spoilt.run(target.execution);
        for (Int token = 0; token < 6; ++token) {
          const Outputs row = got.slice(0, token, token + 1);
          EXPECT_TRUE(token % 3 == 1 ? is_all(row.out, kNan)
                                     : same_bits(row, expected.slice(0, token, token + 1)));
        }
      }
    }
  }
}

// The documents end within a panel and within a group of keys.
TEST(Hidden, GradientsOfAnotherDocument) {
  constexpr Int kFirst = 43;
  constexpr Int kLength = 100;
  on_every_target([](DType dtype, const Execution& execution) {
    for (const bool by_score : {false, true}) {
      const Captured gate(random_tensor(DType::f32, {kLength}, 1), "gate");
      AttentionOptions options{
          .score_mod =
              ScoreMod::parse(by_score ? "where((q < 43) == (kv < 43), score * gate[kv], -inf)"
                                       : "score * gate[kv]",
                              {gate}),
          .mask_mod = by_score ? MaskMod() : MaskMod::parse("(q < 43) == (kv < 43)")};
      const Problem problem(dtype, {.q_len = kLength, .kv_len = kLength, .qk_dim = 8}, options);
      const Loss loss(problem);
      const NamedGradients clean = differentiate(problem, loss, execution);
      const auto second = [](const Tensor& dense) { return dense.select(2, kFirst + 1); };
      const std::pair<const char*, Tensor> inputs[] = {
          {"q", second(problem.q)},      {"k", second(problem.k)},
          {"v", second(problem.v)},      {"d_out", second(loss.d_out)},
          {"d_lse", second(loss.d_lse)}, {"gate", gate.values().select(0, kFirst + 1)}};
      for (const auto& [input, place] : inputs) {
        const Tensor before = place.to(place.dtype());
        fill(place, by_score ? kNan : kInf);
        const NamedGradients found = differentiate(problem, loss, execution);
        place.copy_from(before);
        for (const auto& [name, gradient] : found) {
          const int dim = gradient.rank() == 1 ? 0 : 2;
          EXPECT_TRUE(
              same_bits(gradient.slice(dim, 0, kFirst), clean.at(name).slice(dim, 0, kFirst)))
              << "the gradient of " << name << " with a spoilt " << input;
        }
        EXPECT_FALSE(is_all(second(found.at("k")), 0, 1e30)) << input;
      }
    }
  });
}

TEST(Hidden, AnInfiniteGradientReachesOneColumnOfTheValuesThatItsRowSees) {
  on_every_target([](DType dtype, const Execution& execution) {
    const Problem problem(dtype, {.q_len = 70, .kv_len = 70}, {.mask_mod = masks::causal()});
    const Loss loss(problem);
    const Tensor expected = differentiate(problem, loss, execution).at("v");
    loss.d_out.set({0, 0, 29, 2}, kInf);
    fill(expected.slice(2, 0, 30).select(3, 2), kInf);
    EXPECT_TRUE(compare("dV", differentiate(problem, loss, execution).at("v"), expected,
                        [](Int /*element*/) { return 0; }));
  });
}

}  // namespace
}  // namespace flexattn::test
