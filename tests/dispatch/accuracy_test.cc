// Every target against the float64 reference, over mods, block sizes, shapes and layouts.

#include <gtest/gtest.h>

#include "core/check.h"
#include "support/oracle.h"
#include "support/random.h"
#include "support/random_problem.h"
#include "support/ready_made.h"

namespace flexattn::test {
namespace {

void check_every_block_size(const Shape& shape, const std::vector<Variant>& variants) {
  const std::vector<std::pair<int, int>> blocks = {{128, 128}, {256, 256}, {128, 256}, {256, 128},
                                                   {64, 64},   {16, 16},   {100, 37}};
  for (const DType dtype : kDTypes) {
    Problem problem(dtype, shape);
    for (const Variant& variant : variants) {
      if (!takes_turn()) {
        continue;
      }
      SCOPED_TRACE(variant.name);
      problem.options = {.score_mod = variant.score, .mask_mod = variant.mask};
      const Oracle oracle(problem);
      EXPECT_TRUE(oracle.accepts_every_target(problem));
      for (const auto& [q_block, kv_block] : blocks) {
        const BlockMask mask = BlockMask::create(
            variant.mask, {shape.batch, shape.heads, shape.q_len, shape.kv_len, q_block, kv_block});
        problem.options = {.score_mod = variant.score, .block_mask = mask};
        EXPECT_TRUE(oracle.accepts_every_target(problem));
      }
    }
  }
}

// The lengths span two blocks of the largest size, and end raggedly in every size.
TEST(Accuracy, ReadyMadeMasks) {
  const Shape shape = {.batch = 2, .q_len = 283, .kv_len = 301};
  check_every_block_size(shape, ready_made_masks(shape));
}

TEST(Accuracy, ReadyMadeScores) {
  const Shape shape = {.heads = 2, .q_len = 283, .kv_len = 301};
  check_every_block_size(shape, ready_made_scores(shape));
}

// Each count of whole and partial vectors in a tile's queries, keys and head dimensions.
TEST(Accuracy, TileEdges) {
  std::int64_t round = 0;
  for (const std::int64_t q_len : {1, 2, 3, 5, 8, 9, 16, 17, 25, 32, 33, 48, 49, 64, 65, 81}) {
    for (const DType dtype : kDTypes) {
      ++round;
      const Shape shape = {.q_len = q_len,
                           .kv_len = (round % 2 == 0 ? 122 : 1) + round % 13,
                           .qk_dim = 1 + round * 7 % 41,
                           .v_dim = 1 + round * 11 % 37};
      EXPECT_TRUE(matches_reference(Problem(dtype, shape, {}, round)));
    }
  }
}

TEST(Accuracy, OddHeadSizes) {
  for (const DType dtype : kDTypes) {
    for (const std::int64_t dim : {1, 7, 64, 80, 96, 128, 512}) {
      for (const std::int64_t q_len : {1, 70}) {
        const Shape shape = {.heads = 2, .q_len = q_len, .kv_len = 131, .qk_dim = dim};
        EXPECT_TRUE(matches_reference(Problem(dtype, shape)));
      }
    }
    EXPECT_TRUE(matches_reference(
        Problem(dtype, {.heads = 16, .q_len = 2, .kv_len = 140, .qk_dim = 576, .v_dim = 512})));
  }
}

TEST(Accuracy, OddGroups) {
  for (const DType dtype : kDTypes) {
    for (const auto& [heads, kv_heads] : {std::pair(12, 2), {9, 3}, {7, 1}, {71, 1}, {3, 3}}) {
      for (const std::int64_t q_len : {1, 11, 67}) {
        EXPECT_TRUE(matches_reference(Problem(
            dtype, {1, heads, kv_heads, q_len, 70},
            {.score_mod = scores::alibi(heads), .mask_mod = masks::causal(), .q_offset = 3})));
      }
    }
  }
}

// `problem` is `plain` in another layout.
void expect_bits_of(const Problem& plain, const Problem& problem, const Oracle& oracle,
                    const std::vector<Target>& chosen) {
  for (const Target& target : chosen) {
    SCOPED_TRACE(problem.describe() + " on " + target.name);
    const Outputs outputs = run(problem, target.execution);
    EXPECT_TRUE(oracle.accepts(outputs));
    EXPECT_TRUE(same_bits(outputs, run(plain, target.execution)));
  }
}

TEST(Accuracy, LayoutsChangeNoBit) {
  for (const DType dtype : kDTypes) {
    for (const std::int64_t q_len : {2, 67}) {
      const Problem plain(dtype, {2, 2, 2, q_len, 37, 19, 21});
      const Oracle oracle(plain);
      for (const Layout layout : kLayouts) {
        Problem problem = plain;
        for (Tensor* input : {&problem.q, &problem.k, &problem.v}) {
          *input = guarded_copy(*input, dtype, layout);
        }
        problem.out_layout = layout;
        expect_bits_of(plain, problem, oracle, targets());
      }
    }
  }
}

// The decode kernel takes several such heads together.
TEST(Accuracy, ManyHeadsOfTokenMajorKeysChangeNoBit) {
  const std::vector<AttentionOptions> variants = {
      {},
      {.score_mod = ScoreMod::parse("score + 0.01 * h * (kv % 7)"),
       .mask_mod = MaskMod::parse("(kv < 4) | (kv > 150 + q)")},
      {.mask_mod = MaskMod::parse("(kv // 70 + h // 3) % 3 != 1")}};
  std::size_t round = 0;
  for (const Shape& shape :
       {Shape{2, 35, 35, 1, 300, 32}, Shape{1, 77, 11, 1, 200, 80}, Shape{1, 6, 3, 3, 2500, 16}}) {
    for (const AttentionOptions& options : variants) {
      const DType dtype = kDTypes[(round + round / 3) % 3];
      const Problem plain(dtype, shape, options, round++);
      Problem problem = plain;
      problem.k = guarded_copy(plain.k, dtype, Layout::token_major);
      problem.v = guarded_copy(plain.v, dtype, Layout::token_major);
      expect_bits_of(plain, problem, Oracle(plain), cpu_targets());
    }
  }
}

// The last part of the first head's keys is joined with those of the other heads.
TEST(Accuracy, JoinedHeadsKeepTheirOwnPartialResults) {
  const MaskMod mask = MaskMod::parse("(h == 0) | (kv >= 6144) | (kv % 2048 < 128)");
  Problem problem(
      DType::bf16, {16, 3, 3, 1, 8192, 2},
      {.block_mask = BlockMask::create(mask, {.heads = 3, .q_len = 1, .kv_len = 8192})});
  problem.k = guarded_copy(problem.k, DType::bf16, Layout::token_major);
  const Oracle oracle(problem);
  for (Target target : cpu_targets()) {
    target.execution.threads = 1;
    EXPECT_TRUE(oracle.accepts(run(problem, target.execution))) << target.name;
  }
}

TEST(Accuracy, ViewsOfOneFusedProjection) {
  for (const DType dtype : kDTypes) {
    Problem problem(dtype, {}, {.mask_mod = masks::causal()});
    const Tensor fused = random_tensor(dtype, {2, 70, 4 + 2 + 2, 24}, 1).transpose(1, 2);
    problem.q = fused.slice(1, 0, 4);
    problem.k = fused.slice(1, 4, 6);
    problem.v = fused.slice(1, 6, 8);
    EXPECT_TRUE(matches_reference(problem));
    problem.v = problem.k.slice(3, 0, 16);
    EXPECT_TRUE(matches_reference(problem));
    problem.q = problem.q.slice(2, 0, 1).expand(problem.q.sizes());
    problem.k = problem.k.slice(0, 0, 1).expand(problem.k.sizes());
    problem.v = problem.v.slice(0, 1, 2);
    EXPECT_TRUE(matches_reference(problem));
  }
}

TEST(Accuracy, OffsetsPast32Bits) {
  for (const DType dtype : kDTypes) {
    const Problem near(dtype, {2, 2, 2, 3, 5});
    const Oracle oracle(near);
    for (const int far_dim : {0, 1, 2}) {
      Problem far = near;
      for (Tensor* input : {&far.q, &far.k, &far.v}) {
        Dims strides = input->strides();
        const std::int64_t steps = input->size(far_dim) - 1;
        strides[far_dim] = (std::int64_t{1} << 31) / steps + 1024;
        const Tensor memory = sparse_zeros(dtype, {strides[far_dim] * steps + input->numel()});
        const Tensor spread(memory.mutable_data(), dtype, input->sizes(),
                            {.strides = strides, .owner = memory.owner()});
        spread.copy_from(*input);
        *input = spread;
      }
      EXPECT_TRUE(oracle.accepts_every_target(far));
    }
  }
}

// Long enough that the keys are split.
TEST(Accuracy, FewQueriesOverManyKeys) {
  constexpr std::int64_t kKeys = 5003;
  const std::vector<Variant> variants = {
      {"plain"},
      {"causal alibi", masks::causal(), scores::alibi(2)},
      {"window softcap", masks::sliding_window(1500), scores::softcap(5)},
      {"both ends", MaskMod::parse("(kv < 4) | ((kv <= q) & (q - kv < 300 + 2000 * h))")}};
  std::size_t round = 0;
  for (const std::int64_t q_len : {1, 2, 3, 4, 7, 16, 33, 64}) {
    for (const DType dtype : kDTypes) {
      const Variant& variant = variants[++round % variants.size()];
      SCOPED_TRACE(variant.name);
      const std::int64_t heads = variant.name == "causal alibi" || q_len > 4 ? 2 : 6;
      const Problem problem(
          dtype, {.batch = 2, .heads = heads, .q_len = q_len, .kv_len = kKeys},
          {.score_mod = variant.score,
           .mask_mod = variant.mask,
           .sinks = round % 5 < 2 ? random_tensor(DType::f32, {heads}, round, 5) : Tensor(),
           .q_offsets = integers({kKeys - q_len, 1025 - q_len}),
           .kv_lens = integers({kKeys, 1025})});
      EXPECT_TRUE(matches_reference(problem));
    }
  }
}

// Long enough that parts begin off the grid of the mask's blocks.
TEST(Accuracy, ManyPartsOfKeys) {
  constexpr std::int64_t kKeys = 12345;
  const MaskMod mask = MaskMod::parse("(kv <= q) & (kv >= 77) & (kv // 50 % 9 != h)");
  const BlockMask blocks =
      BlockMask::create(mask, {.heads = 2, .q_len = kKeys, .kv_len = kKeys, .q_block = 4096});
  for (const DType dtype : kDTypes) {
    EXPECT_TRUE(matches_reference(
        Problem(dtype, {.heads = 2, .q_len = 3, .kv_len = kKeys, .qk_dim = 5},
                {.score_mod = scores::softcap(3), .block_mask = blocks, .q_offset = kKeys - 3})));
  }
}

// Sums over thousands of keys, whose terms do not cancel, must not drift.
TEST(Accuracy, LongSumsOfOneSign) {
  for (const DType dtype : kDTypes) {
    for (const std::int64_t q_len : {1, 66}) {
      Problem problem(dtype, {.q_len = q_len, .kv_len = 9001, .qk_dim = 8});
      Random random(1);
      problem.v = tabulate(dtype, problem.v.sizes(),
                           [&](const Dims& /*index*/) { return 1 + random.uniform(); });
      EXPECT_TRUE(matches_reference(problem));
    }
  }
}

// The exponential that is good enough for weights of bf16 would make it 4e-5 too high.
TEST(Accuracy, TheLseOfNarrowInputsIsAsExactAsFloat32) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    for (const Shape& shape : {Shape{1, 1, 1, 1, 256, 64}, Shape{1, 1, 1, 16, 256, 64},
                               Shape{1, 1, 1, 130, 256, 64}, Shape{1, 1, 1, 3, 9000, 16}}) {
      const Problem problem(dtype, shape);
      const Tensor expected = run(problem, reference().execution).lse;
      for (const Target& target : targets()) {
        SCOPED_TRACE(problem.describe() + " on " + target.name);
        const Outputs got = run(problem, target.execution);
        EXPECT_TRUE(compare("lse", got.lse, expected, [](std::int64_t /*row*/) { return 5e-6; }));
        const Tensor without_lse = Outputs(problem).out;
        attention(problem.q, problem.k, problem.v, without_lse, {.execution = target.execution});
        EXPECT_TRUE(same_bits(without_lse, got.out));
      }
    }
  }
}

// Halves of a panel with equal and unequal keys, gaps and odd ends, beside products of any length.
TEST(Accuracy, WeighingOverlapsTheProducts) {
  std::int64_t round = 0;
  for (const char* mask :
       {"kv >= 0", "q + 70 >= kv", "abs(q - kv) < 21", "kv // 24 % 2 == q // 32 % 2"}) {
    for (const std::int64_t dim : {2, 18, 64, 136}) {
      ++round;
      const Shape shape = {1, 1, 1, 49 + round * 5, 120 + round * 9, dim, 140 - dim};
      Problem problem(DType::bf16, shape, {.mask_mod = MaskMod::parse(mask)}, round);
      problem.v.set({0, 0, 40, 1}, round % 3 == 0 ? kNan : 1);
      EXPECT_TRUE(matches_reference(problem));
    }
  }
}

// Two channels of each key are near 400, and their products with a query nearly cancel.
TEST(Accuracy, ProductsThatCancel) {
  for (const DType dtype : kDTypes) {
    for (const std::int64_t q_len : {2, 70}) {
      Problem problem(dtype, {.q_len = q_len, .kv_len = 40, .qk_dim = 64});
      problem.score_size.for_any_input = true;
      fill(problem.q.select(3, 0), 3);
      fill(problem.q.select(3, 63), -3);
      Random random(1);
      for (const int channel : {0, 63}) {
        problem.k.select(3, channel).copy_from(tabulate(dtype, {1, 1, 40}, [&](const Dims& /*at*/) {
          return 400 + random.bell();
        }));
      }
      EXPECT_TRUE(matches_reference(problem));
    }
  }
}

// Small enough for an emulator, and reaches each kind of kernel with mods of each kind.
TEST(Accuracy, SmallProblemsWithMods) {
  for (const std::int64_t q_len : {1, 35}) {
    const Shape shape = {.batch = 2, .heads = 2, .q_len = q_len, .kv_len = 43, .qk_dim = 6};
    const auto all_masks = ready_made_masks(shape);
    const auto all_scores = ready_made_scores(shape);
    for (std::size_t i = 0; i < all_masks.size(); ++i) {
      const Variant& score = all_scores[i % all_scores.size()];
      SCOPED_TRACE(all_masks[i].name + ", " + score.name);
      EXPECT_TRUE(
          matches_reference(Problem(kDTypes[(i + i / all_scores.size()) % kDTypes.size()], shape,
                                    {.score_mod = score.score, .mask_mod = all_masks[i].mask})));
    }
  }
}

TEST(Accuracy, RandomProblems) {
  const std::int64_t first = setting("FLEXATTN_TEST_SEED", 0);
  const std::int64_t count = setting("FLEXATTN_TEST_PROBLEMS", 120);
  for (std::int64_t seed = first; seed < first + count; ++seed) {
    if (!takes_turn()) {
      continue;
    }
    SCOPED_TRACE(concat("FLEXATTN_TEST_SEED=", seed));
    const Problem problem = random_problem(seed);
    const AttentionOptions& options = problem.options;
    EXPECT_TRUE(matches_reference(problem))
        << "score: " << to_string(options.score_mod) << "\nmask: "
        << to_string(options.block_mask.defined() ? options.block_mask.mask_mod()
                                                  : options.mask_mod);
  }
}

}  // namespace
}  // namespace flexattn::test
