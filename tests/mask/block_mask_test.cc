#include "flexattn/block_mask.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "flexattn/masks.h"
#include "mask/block_mask_data.h"
#include "mask/brute_force.h"
#include "mask/run_forecast.h"
#include "support/errors.h"
#include "support/guarded.h"

namespace flexattn {
namespace {

using test::fails_with;
using test::is_refused;
using Ints = std::vector<std::int32_t>;

// One plane, a row at a time: '.' is empty, '+' partial and '#' full.
std::string picture(const BlockMask& mask, std::int64_t b = 0, std::int64_t h = 0) {
  std::string text;
  for (std::int64_t row = 0; row < mask.q_blocks(); ++row) {
    text += row == 0 ? "" : " ";
    for (std::int64_t column = 0; column < mask.kv_blocks(); ++column) {
      text += ".+#"[static_cast<int>(mask.block(b, h, row, column))];
    }
  }
  return text;
}

// What the mask's own mod and snapshot give, as a kernel would read them.
test::BruteForce as_kernels_see(const BlockMask& mask) {
  return {mask.mask_mod(),
          {1, 1, mask.q_len(), mask.kv_len()},
          detail::Access::data(mask)->snapshot->tables()};
}

Ints elements(const Tensor& tensor) {
  return {tensor.data_as<std::int32_t>(), tensor.data_as<std::int32_t>() + tensor.numel()};
}

Tensor tensor_of(Ints values, const Dims& sizes) { return Tensor(std::move(values)).view(sizes); }

TEST(BlockMask, HasUnequalBlocks) {
  const BlockMask mask = BlockMask::create(
      masks::causal(), {.q_len = 256, .kv_len = 256, .q_block = 64, .kv_block = 128});
  EXPECT_EQ(picture(mask), "+. +. #+ #+");
  EXPECT_EQ(mask.sparsity(), 25);
}

TEST(BlockMask, JudgesRaggedBlocksOnTheirOwnPositions) {
  const BlockMask mask = BlockMask::create(masks::causal(), {.q_len = 129, .kv_len = 129});
  EXPECT_EQ(picture(mask), "+. ##");
  EXPECT_DOUBLE_EQ(mask.sparsity(), 100.0 * 128 / (129 * 129));
}

TEST(BlockMask, ReadsNothingPastATable) {
  const Tensor ids = test::poisoned(DType::i32, {2046});
  for (int i = 0; i < 2046; ++i) {
    ids.set({i}, i < 1920 ? 0 : 1);
  }
  const BlockMask mask = BlockMask::create(masks::document(ids), {.q_len = 2046, .kv_len = 2046});
  EXPECT_EQ(picture(mask.slice(14, 16)), "###############. ...............#");
  EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {"2046"}, [&] {
    BlockMask::create(masks::document(ids), {.q_len = 2046, .kv_len = 2047});
  }));
}

TEST(BlockMask, MayBeEmpty) {
  for (const BlockMaskOptions& options :
       {BlockMaskOptions{.batch = 1, .q_len = 0, .kv_len = 300},
        BlockMaskOptions{.batch = 1, .q_len = 300, .kv_len = 0},
        BlockMaskOptions{.batch = 0, .q_len = 300, .kv_len = 300}}) {
    const BlockMask mask = BlockMask::create(MaskMod::parse("q >= kv + b"), options);
    EXPECT_EQ(mask.sparsity(), 0);
    EXPECT_EQ(mask.slice(0, 0).q_len(), 0);
    const BlockIndices indices = mask.to_indices();
    EXPECT_EQ(indices.kv_indices.numel(), 0);
    EXPECT_EQ(BlockMask::from_indices(indices, {}, options).kv_blocks(), mask.kv_blocks());
  }
}

TEST(BlockMask, SharesPlanesThatTheModCannotTellApart) {
  const MaskMod mod = MaskMod::parse("kv < 128 * h");
  const BlockMask one = BlockMask::create(mod, {.heads = 3, .q_len = 1, .kv_len = 256});
  const BlockMask many =
      BlockMask::create(mod, {.batch = 1LL << 40, .heads = 3, .q_len = 1, .kv_len = 256});
  EXPECT_EQ(one.batch(), std::nullopt);
  EXPECT_EQ(many.batch(), 1LL << 40);
  EXPECT_EQ(many.heads(), 3);
  EXPECT_EQ(many.bytes(), one.bytes());
  EXPECT_EQ(picture(one, 99, 1), "#.");
  EXPECT_EQ(picture(many, 99, 2), "##");
  EXPECT_EQ(many.sparsity(), 50);
}

TEST(BlockMask, TakesMemoryByRowsOfBlocks) {
  const BlockMask causal = BlockMask::create(masks::causal(), {.q_len = 93600, .kv_len = 93600});
  EXPECT_LT(causal.bytes(), 40U * causal.q_blocks());
  EXPECT_NEAR(causal.sparsity(), 50, 0.1);

  Ints ids(1 << 20);
  std::ranges::generate(ids, [i = 0]() mutable { return i++ / 30000; });
  const BlockMask packed = BlockMask::create(masks::document(ids) & masks::sliding_window(4096),
                                             {.q_len = 1 << 20, .kv_len = 1 << 20});
  EXPECT_GT(packed.bytes(), 4U << 20);
  EXPECT_LT(packed.bytes(), 8U << 20);
  EXPECT_EQ(packed.block(0, 0, 8191, 8159), BlockKind::partial);
  EXPECT_EQ(packed.block(0, 0, 8191, 8160), BlockKind::full);
}

TEST(BlockMask, KeepsTheValuesThatItWasBuiltFromAndSoDoSlices) {
  Ints first(100);
  Ints second(100);
  for (int i = 0; i < 100; ++i) {
    first[i] = i / 23;
    second[i] = i / 31;
  }
  const MaskMod mod = MaskMod::parse("(y[kv] == x[q]) & (kv <= q + 9)",
                                     {Captured(first, "x"), Captured(second, "y")});
  const test::BruteForce before(mod, {1, 1, 100, 100});
  const BlockMask mask =
      BlockMask::create(mod, {.q_len = 100, .kv_len = 100, .q_block = 8, .kv_block = 8});
  std::ranges::fill(first, -1);
  std::ranges::fill(second, -2);
  EXPECT_TRUE(before.agrees_with(mask));

  const BlockMask tail = mask.slice(2, 13).slice(3, 11);
  EXPECT_EQ(tail.q_len(), 60);
  for (const auto& [part, offset] :
       {std::pair(mask, 0), std::pair(mask.slice(0, 4), 0), std::pair(tail, 40)}) {
    const test::BruteForce after = as_kernels_see(part);
    EXPECT_TRUE(after.agrees_with(part));
    test::for_each_index({part.q_len(), 100}, [&](const Dims& at) {
      const Span q{at[0], at[0] + 1};
      const Span kv{at[1], at[1] + 1};
      ASSERT_EQ(after.kind({{0, 1}, {0, 1}, q, kv}),
                before.kind({{0, 1}, {0, 1}, q.shifted(offset), kv}));
    });
  }
}

TEST(BlockMask, SlicesEachPlane) {
  const BlockMask mask = BlockMask::create(MaskMod::parse("kv <= q + 128 * (b - h)"),
                                           {.batch = 2, .heads = 2, .q_len = 384, .kv_len = 384});
  EXPECT_EQ(picture(mask.slice(1, 3), 0, 1), "+.. #+.");
  EXPECT_EQ(picture(mask.slice(1, 3), 1, 0), "##+ ###");
}

TEST(BlockMask, SwapsItsModAndKeepsItsBlocks) {
  const BlockMask mask = BlockMask::create(masks::causal(), {.q_len = 200, .kv_len = 200});
  Ints ids(200, 1);
  const BlockMask swapped = mask.with_mask_mod(MaskMod::parse("t[kv] == 1", {Captured(ids, "t")}));
  ids[5] = 0;
  EXPECT_EQ(picture(swapped), "+. #+");
  EXPECT_EQ(as_kernels_see(swapped).kind({{0, 1}, {0, 1}, {0, 200}, {0, 200}}), BlockKind::full);
  EXPECT_EQ(to_string(mask.mask_mod()), to_string(masks::causal()));
  EXPECT_FALSE(swapped.with_mask_mod({}).slice(1, 2).mask_mod().defined());
}

TEST(BlockMask, RefusesBadArguments) {
  const MaskMod causal = masks::causal();
  const auto creating = [](const MaskMod& mod, const BlockMaskOptions& options) {
    return [=] { BlockMask::create(mod, options); };
  };
  EXPECT_TRUE(is_refused({"not defined"}, creating({}, {})));
  EXPECT_TRUE(is_refused({"q_len", "-1"}, creating(causal, {.q_len = -1})));
  EXPECT_TRUE(is_refused({"heads", "-2"}, creating(causal, {.heads = -2})));
  EXPECT_TRUE(is_refused({"kv_block", "0"}, creating(causal, {.kv_block = 0})));
  EXPECT_TRUE(is_refused({"reads b"}, creating(MaskMod::parse("kv < b"), {.heads = 1})));
  EXPECT_TRUE(is_refused({"reads h"}, creating(MaskMod::parse("kv < h"), {.batch = 1})));
  for (const BlockMaskOptions& options :
       {BlockMaskOptions{.batch = 1, .heads = 1, .q_len = 1LL << 62},
        BlockMaskOptions{.batch = 1, .heads = 1, .q_len = 1LL << 40},
        BlockMaskOptions{.batch = 1, .heads = 1, .kv_len = 1LL << 40},
        BlockMaskOptions{.batch = 1LL << 40, .heads = 1LL << 40, .q_len = 1}}) {
    EXPECT_TRUE(fails_with(ErrorCode::limit_exceeded, {"limit"},
                           creating(MaskMod::parse("kv < b + h"), options)));
  }

  const BlockMask mask = BlockMask::create(causal, {.batch = 2, .q_len = 256, .kv_len = 1LL << 36});
  EXPECT_TRUE(fails_with(ErrorCode::limit_exceeded, {"536870912"}, [&] { mask.to_indices(); }));
  EXPECT_TRUE(is_refused({"[1, 3)", "2 query blocks"}, [&] { mask.slice(1, 3); }));
  EXPECT_TRUE(is_refused({"[2, 1)"}, [&] { mask.slice(2, 1); }));
  EXPECT_TRUE(is_refused({"batch entry 2"}, [&] { mask.block(2, 0, 0, 0); }));
  EXPECT_TRUE(is_refused({"key block -1"}, [&] { mask.block(0, 0, 0, -1); }));

  const BlockMask none;
  for (const std::function<void()>& call : std::vector<std::function<void()>>{
           [&] { none.q_len(); }, [&] { none.sparsity(); }, [&] { none.bytes(); },
           [&] { none.to_indices(); }, [&] { none.slice(0, 0); },
           [&] { none.with_mask_mod(causal); }, [&] { none.block(0, 0, 0, 0); }}) {
    EXPECT_TRUE(is_refused({"not defined"}, call));
  }
}

// Whether the forecast refuses the mask, over 2^20 x 2^20 blocks of 1, within so many samples.
bool is_forecast_to_exceed(const char* text, int samples) {
  const BlockMask small = BlockMask::create(MaskMod::parse(text), {.q_block = 1, .kv_block = 1});
  mask::BlockMaskData data = *detail::Access::data(small);
  data.q_len = data.kv_len = 1 << 20;
  mask::BlockJudge judge(data);
  mask::RunForecast forecast(data);
  return static_cast<bool>(fails_with(ErrorCode::limit_exceeded, {"runs"}, [&] {
    for (int i = 0; i < samples; ++i) {
      forecast.sample(judge);
    }
  }));
}

TEST(RunForecast, TellsMasksPastTheLimitFromThoseWithin) {
  for (const char* text :
       {"(q + kv) % 2 == 0", "kv % 4096 == 0", "(kv % 2 == 0) & (q < 512)",
        "(kv % 2 == 0) & (abs(q - kv) < 256)", "(q * 40503 ^ kv * 2654435761) % 997 < 1"}) {
    EXPECT_TRUE(is_forecast_to_exceed(text, 4000)) << text;
  }
  // The first two have exactly 2^27 runs.
  for (const char* text : {"kv % 8192 == 1", "(kv % 2 == 0) & (q < 256)", "q >= kv"}) {
    EXPECT_FALSE(is_forecast_to_exceed(text, 4000)) << text;
  }
}

TEST(BlockMask, IsRefusedForTooManyRunsBeforeItHasBuiltThem) {
  // Building would meet the division by zero half way through the first row.
  const MaskMod mod = MaskMod::parse("(kv % 2 == 0) ^ (1 // (abs(kv - 500000) + q) > 1)");
  EXPECT_TRUE(fails_with(ErrorCode::limit_exceeded, {"runs", "larger blocks"}, [&] {
    BlockMask::create(mod, {.q_len = 1 << 20,
                            .kv_len = 1 << 20,
                            .q_block = 1,
                            .kv_block = 1,
                            .execution = {.threads = 1}});
  }));
}

TEST(BlockIndices, AreInPyTorchsOrder) {
  const BlockMask mask =
      BlockMask::create(masks::causal(), {.q_len = 256, .kv_len = 384, .q_block = 64});
  const BlockIndices all = mask.to_indices();
  EXPECT_EQ(all.kv_indices.sizes(), (Dims{1, 1, 4, 3}));
  EXPECT_EQ(all.q_indices.sizes(), (Dims{1, 1, 3, 4}));
  EXPECT_EQ(elements(all.kv_num_blocks), (Ints{1, 1, 1, 1}));
  EXPECT_EQ(elements(all.kv_indices), (Ints{0, 1, 2, 0, 1, 2, 1, 0, 2, 1, 0, 2}));
  EXPECT_EQ(elements(all.full_kv_num_blocks), (Ints{0, 0, 1, 1}));
  EXPECT_EQ(elements(all.full_kv_indices), (Ints{0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2}));
  EXPECT_EQ(elements(all.q_num_blocks), (Ints{2, 2, 0}));
  EXPECT_EQ(elements(all.q_indices), (Ints{0, 1, 2, 3, 2, 3, 0, 1, 0, 1, 2, 3}));
  EXPECT_EQ(elements(all.full_q_num_blocks), (Ints{2, 0, 0}));
  EXPECT_EQ(elements(all.full_q_indices), (Ints{2, 3, 0, 1, 0, 1, 2, 3, 0, 1, 2, 3}));
}

TEST(BlockIndices, ComeBackInAnyDtypeAndLayout) {
  const MaskMod mod = MaskMod::parse("abs(q - kv) < 20 + 15 * h + 7 * b");
  const BlockMaskOptions shape{.q_len = 90, .kv_len = 125, .q_block = 16, .kv_block = 8};
  BlockMaskOptions options = shape;
  options.batch = 2;
  options.heads = 3;
  const BlockIndices all = BlockMask::create(mod, options).to_indices();
  const test::BruteForce truth(mod, {2, 3, 90, 125});
  for (const DType dtype : {DType::i32, DType::i64, DType::u8}) {
    for (const test::Layout layout : test::kLayouts) {
      const auto copy = [&](const Tensor& tensor) {
        return test::guarded_copy(tensor, dtype, layout);
      };
      const BlockMask mask =
          BlockMask::from_indices({copy(all.kv_num_blocks), copy(all.kv_indices),
                                   copy(all.full_kv_num_blocks), copy(all.full_kv_indices)},
                                  mod, shape);
      EXPECT_EQ(mask.batch(), 2);
      EXPECT_EQ(mask.heads(), 3);
      EXPECT_TRUE(truth.agrees_with(mask));
    }
  }
}

TEST(BlockIndices, MayBeUnorderedWithJunkAndOfAnyWidth) {
  const BlockMask mask = BlockMask::from_indices(
      {.kv_num_blocks = tensor_of({3, 0}, {1, 1, 2}),
       .kv_indices = tensor_of({3, -1, 0, 99, -7, 3, 1, 1, 1, 1, 1, 1}, {1, 1, 2, 6}),
       .full_kv_num_blocks = tensor_of({1, 1}, {1, 1, 2}),
       .full_kv_indices = tensor_of({1, 2}, {1, 1, 2, 1}),
       .q_indices = tensor_of({-5}, {1})},
      {}, {.q_len = 256, .kv_len = 512});
  EXPECT_EQ(mask.batch(), std::nullopt);
  EXPECT_EQ(mask.heads(), std::nullopt);
  EXPECT_EQ(picture(mask, 5, 7), "+#.+ ..#.");
}

TEST(BlockIndices, AreRefusedIfInconsistent) {
  const Tensor two = tensor_of({2}, {1, 1, 1});
  const auto listing = [](Ints blocks) { return tensor_of(std::move(blocks), {1, 1, 1, 2}); };
  const Tensor good = listing({0, 1});
  const struct {
    BlockIndices indices;
    std::vector<std::string> words;
  } cases[] = {
      {{two, listing({0, 4})}, {"kv_indices[0, 0, 0]", "block 4", "4 blocks"}},
      {{two, listing({-2, 1})}, {"block -2"}},
      {{two, listing({3, 3})}, {"block 3", "twice"}},
      {{two, good, two, listing({2, 1})}, {"block 1", "twice"}},
      {{tensor_of({3}, {1, 1, 1}), good}, {"kv_num_blocks[0, 0, 0] is 3", "2 columns"}},
      {{tensor_of({-1}, {1, 1, 1}), good}, {"is -1"}},
      {{two}, {"kv_indices is missing"}},
      {{two, good, two}, {"full_kv_indices is missing"}},
      {{two, good.to(DType::f32)}, {"integers", "f32"}},
      {{two, good.select(0, 0)}, {"[1, 1, 2]"}},
      {{two.expand({1, 1, 2}), good}, {"[1, 1, 2]", "1 rows"}},
      {{two.expand({2, 1, 1}), good.expand({3, 1, 1, 2})}, {"[3, 1, 1, 2]", "2 batch entries"}},
      {{two.expand({1, 5, 1}), good}, {"[1, 5, 1]", "4 heads"}},
  };
  for (const auto& bad : cases) {
    EXPECT_TRUE(is_refused(bad.words, [&] {
      BlockMask::from_indices(bad.indices, {}, {.heads = 4, .q_len = 100, .kv_len = 500});
    }));
  }
}

}  // namespace
}  // namespace flexattn
