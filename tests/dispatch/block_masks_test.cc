// How attention treats block masks.

#include <gtest/gtest.h>

#include "support/oracle.h"

namespace flexattn::test {
namespace {

TEST(BlockMasks, KeepTheValuesThatTheyWereBuiltFrom) {
  on_every_target([](DType dtype, const Execution& execution) {
    const Tensor ids = tabulate(DType::i32, {150}, [](const Dims& i) { return i[0] / 70; });
    Problem problem(dtype, {.q_len = 150, .kv_len = 150}, {.mask_mod = masks::document(ids)});
    const Oracle oracle(problem);
    const Plan plan = make_plan(problem, execution);
    const BlockMask mask = BlockMask::create(problem.options.mask_mod, {{}, {}, 150, 150, 32, 32});
    ids.copy_from(tabulate(DType::i32, {150}, [](const Dims& i) { return i[0] % 3; }));
    EXPECT_TRUE(oracle.accepts(run(plan, problem)));
    EXPECT_FALSE(oracle.accepts(run(problem, execution)));
    problem.options = {.block_mask = mask};
    EXPECT_TRUE(oracle.accepts(run(problem, execution)));
  });
}

// Whether `problem`, on each target and the reference, shows the pairs that `mod` shows.
void expect_as_with(const MaskMod& mod, const Problem& problem) {
  Problem plain = problem;
  plain.options.block_mask = {};
  plain.options.mask_mod = mod;
  const Oracle oracle(plain);
  EXPECT_TRUE(oracle.accepts_every_target(problem));
  EXPECT_TRUE(oracle.accepts(run(problem, reference().execution)));
}

TEST(BlockMasks, UnequalBlocks) {
  const BlockMask mask = BlockMask::create(masks::causal(), {{}, {}, 256, 256, 64, 128});
  EXPECT_EQ(mask.q_blocks(), 4);
  EXPECT_EQ(mask.kv_blocks(), 2);
  for (const DType dtype : kDTypes) {
    expect_as_with(masks::causal(),
                   Problem(dtype, {.q_len = 256, .kv_len = 256}, {.block_mask = mask}));
  }
}

TEST(BlockMasks, DifferByHeadAndBatchEntryOrBroadcast) {
  for (const DType dtype : kDTypes) {
    for (const std::int64_t q_len : {1, 5, 70}) {
      Problem problem(dtype, {2, 6, 2, q_len, 200, 4});
      const auto check = [&](const char* text, std::optional<int> batch, std::optional<int> heads) {
        SCOPED_TRACE(text);
        const MaskMod mod = MaskMod::parse(text);
        problem.options.block_mask = BlockMask::create(mod, {batch, heads, q_len, 200, 16, 32});
        expect_as_with(mod, problem);
      };
      check("(kv // 40 + h + 2 * b) % 3 == q // 32", 2, 6);
      check("kv < 37 * h + q", {}, 6);
      check("kv > 100 * b + q", 2, {});
    }
  }
}

// The lists are out of order, and hold -1 and, past their counts, junk.
TEST(BlockMasks, ImportedListsOverruleTheMod) {
  const auto rows = [](const std::vector<std::int64_t>& values, std::int64_t columns) {
    const Tensor flat = integers(values);
    return columns == 1 ? flat.view({1, 1, 3}) : flat.view({1, 1, 3, columns});
  };
  const BlockIndices lists = {
      .kv_num_blocks = rows({3, 0, 1}, 1),
      .kv_indices = rows({2, -1, 0, 99, /**/ 1, 1, 1, -7, /**/ 3, 3, 1 << 30, 0}, 4),
      .full_kv_num_blocks = rows({1, 0, 2}, 1),
      .full_kv_indices = rows({3, 0, 0, 0, /**/ 0, 1, 2, 3, /**/ 1, 0, 2, 2}, 4)};
  const MaskMod mod = MaskMod::parse("(q + kv) % 3 == 0");
  const MaskMod meant([&](auto b, auto h, auto q, auto kv) {
    const auto block = 10 * floor_div(q, 24) + floor_div(kv, 40);
    return ((block == 0 || block == 2 || block == 23) && mod(b, h, q, kv)) || block == 3 ||
           block == 20 || block == 21;
  });
  const BlockMask mask = BlockMask::from_indices(lists, mod, {{}, {}, 70, 150, 24, 40});
  for (const DType dtype : kDTypes) {
    expect_as_with(meant, Problem(dtype, {2, 2, 1, 70, 150}, {.block_mask = mask}));
    expect_as_with(meant, Problem(dtype, {2, 2, 1, 4, 150}, {.block_mask = mask, .q_offset = 22}));
    expect_as_with(meant, Problem(dtype, {2, 2, 1, 1, 90},
                                  {.block_mask = mask, .q_offset = 69, .kv_offset = 50}));
  }
}

TEST(BlockMasks, ASwappedModDecidesPartialBlocksAlone) {
  const BlockMask causal = BlockMask::create(masks::causal(), {{}, {}, 100, 100, 32, 32});
  const Problem problem(DType::bf16, {.q_len = 100, .kv_len = 100},
                        {.block_mask = causal.with_mask_mod(masks::dilated(2))});
  expect_as_with(
      MaskMod::parse("(kv // 32 < q // 32) | ((kv // 32 == q // 32) & ((q - kv) % 2 == 0))"),
      problem);
}

TEST(BlockMasks, SlicesAndOffsetsSelectRowsOfTheWhole) {
  const MaskMod mod = MaskMod::parse("(kv <= q) & (q - kv < 50 + 40 * h)");
  const BlockMask whole = BlockMask::create(mod, {{}, 4, 150, 150, 32, 16});
  for (const DType dtype : kDTypes) {
    for (const auto& [begin, end] : {std::pair(1, 3), {4, 5}}) {
      Problem problem(dtype, {1, 4, 2, std::min(end * 32, 150) - begin * 32, 150},
                      {.mask_mod = mod, .q_offset = begin * 32});
      const Oracle oracle(problem);
      problem.options = {.block_mask = whole.slice(begin, end)};
      EXPECT_TRUE(oracle.accepts_every_target(problem));
    }
    expect_as_with(mod, Problem(dtype, {2, 2, 1, 3, 140},
                                {.block_mask = whole,
                                 .q_offsets = integers({147, 63}),
                                 .kv_offset = 10,
                                 .head_offset = 2,
                                 .kv_lens = integers({140, 56})}));
  }
}

}  // namespace
}  // namespace flexattn::test
