// What a schedule visits. Results are checked elsewhere; these are the promises about work.

#include "plan/schedule.h"

#include <gtest/gtest.h>

#include <numeric>

#include "flexattn/flexattn.h"
#include "plan/dense.h"
#include "plan/ragged.h"

namespace flexattn::plan {
namespace {

// Planning reads no element, so one will do for any sizes.
Tensor shaped(const Dims& sizes) { return Tensor::zeros(DType::bf16, {1}).expand(sizes); }

struct Planned {
  Problem problem;
  Listing listing;
  Schedule schedule;

  const Schedule& build(int threads = 2) {
    listing.build(problem);
    schedule.build(problem, listing, {.panel_rows = 24, .item_panels = 8, .threads = threads});
    return schedule;
  }

  const Schedule& dense(const Dims& q, const Dims& kv, const AttentionOptions& options,
                        int threads = 2) {
    describe_dense(shaped(q), shaped(kv), shaped(kv), options, problem);
    return build(threads);
  }
};

std::int64_t keys_read(const Schedule& schedule) {
  std::int64_t keys = 0;
  for (const WorkItem& item : schedule.items()) {
    keys += item.keys.size();
  }
  return keys;
}

TEST(Schedule, GivesEachRowToOneTurnAndTheLargestItemsFirst) {
  for (const int threads : {1, 2, 64}) {
    Planned planned;
    const Schedule& schedule =
        planned.dense({2, 6, 1000, 8}, {2, 2, 1000, 8}, {.mask_mod = masks::causal()}, threads);
    std::vector<int> visits(12000);
    for (std::int64_t turn = 0; turn < schedule.turns(); ++turn) {
      for (const WorkItem& item : schedule.turn(turn)) {
        for (std::int64_t head = item.heads.begin; head < item.heads.end; ++head) {
          for (std::int64_t token = item.tokens.begin; token < item.tokens.end; ++token) {
            ++visits[(item.request * 6 + head) * 1000 + token];
          }
        }
      }
    }
    EXPECT_EQ(std::ranges::count(visits, 1), 12000);
    EXPECT_TRUE(std::ranges::is_sorted(schedule.items(), std::greater(), &WorkItem::cost));
    EXPECT_GE(schedule.turns(), 2 * threads);
  }
}

TEST(Schedule, CostsFollowTheMask) {
  const Dims sizes = {1, 1, 8192, 8};
  Planned planned;
  const double all = planned.dense(sizes, sizes, {}).cost();
  EXPECT_NEAR(planned.dense(sizes, sizes, {.mask_mod = masks::causal()}).cost() / all, 0.5, 0.02);
  const auto window =
      BlockMask::create(masks::sliding_window(512), {.q_len = 8192, .kv_len = 8192});
  EXPECT_NEAR(planned.dense(sizes, sizes, {.block_mask = window}).cost() / all, 640.0 / 8192, 0.01);
}

TEST(Schedule, FewQueriesReadEachKeyOncePerKvHead) {
  for (const std::int64_t tokens : {1, 7, 64}) {
    for (const std::int64_t group : {1, 3, 16}) {
      Planned planned;
      const Schedule& schedule = planned.dense({1, 2 * group, tokens, 8}, {1, 2, 10000, 8}, {});
      EXPECT_EQ(keys_read(schedule), 2 * 10000);
      EXPECT_EQ(schedule.merges().size(), 2);
    }
  }
}

TEST(Schedule, AWindowedRequestCostsItsWindow) {
  const std::int64_t history = 1 << 20;
  const KeyValues pages{shaped({1, 1, 32, 8}), shaped({1, 1, 32, 8})};
  RaggedBatch batch{.q_starts = std::vector{0, 1},
                    .kv_lens = std::vector{history},
                    .page_table = Tensor::zeros(DType::i32, {1, history / 32}),
                    .window = 1000};
  Planned planned;
  describe_ragged(shaped({1, 4, 8}), pages, batch, {.mask_mod = masks::causal()}, planned.problem);
  EXPECT_EQ(keys_read(planned.build()), 1000);
  EXPECT_EQ(planned.problem.pages.size(), 32);

  // So does a long chunk whose positions the caller gives.
  std::vector<std::int64_t> positions(8192);
  std::iota(positions.begin(), positions.end(), history);
  batch.q_starts = std::vector{0, 8192};
  batch.positions = positions;
  describe_ragged(shaped({8192, 1, 8}), pages, batch, {.mask_mod = masks::causal()},
                  planned.problem);
  EXPECT_LT(planned.build().cost(), 8192 * 1300);
}

TEST(Schedule, ASharedPrefixIsReadOnce) {
  const KeyValues pages{shaped({4, 1, 4096, 8}), shaped({4, 1, 4096, 8})};
  const RaggedBatch batch{.q_starts = std::vector{0, 1, 2, 3},
                          .kv_lens = std::vector{4106, 4106, 4106},
                          .page_table = Tensor(std::vector{0, 1, 0, 2, 0, 3}).view({3, 2}),
                          .share_prefixes = true};
  Planned planned;
  describe_ragged(shaped({3, 4, 8}), pages, batch, {}, planned.problem);
  EXPECT_EQ(keys_read(planned.build()), 4096 + 3 * 10);
}

}  // namespace
}  // namespace flexattn::plan
