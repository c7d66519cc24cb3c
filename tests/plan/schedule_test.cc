// What a schedule visits. Results are checked elsewhere; these are the promises about work.

#include "plan/schedule.h"

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <numeric>

#include "bench/makespan.h"
#include "flexattn/flexattn.h"
#include "plan/dense.h"
#include "plan/ragged.h"

namespace flexattn::plan {
namespace {

// Planning reads no element, so one will do for any sizes.
Tensor shaped(const Dims& sizes) { return Tensor::zeros(DType::bf16, {1}).expand(sizes); }

constexpr Tiling kAvx2{.panel_rows = 24, .item_panels = 11, .vector_rows = 8, .cuts_panels = true};
constexpr Tiling kAvx512{
    .panel_rows = 48, .item_panels = 6, .vector_rows = 16, .cuts_panels = true};

struct Planned {
  Problem problem;
  Listing listing;
  Schedule schedule;

  const Schedule& build(int threads = 2, Tiling tiling = kAvx2) {
    tiling.threads = threads;
    listing.build(problem);
    schedule.build(problem, listing, tiling);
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
    keys += item.slice.begin == 0 ? item.keys.size() : 0;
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
    EXPECT_GE(schedule.turns(), 2 * threads - 1);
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
      const Schedule& schedule = planned.dense({1, 2 * group, tokens, 8}, {1, 2, 10000, 8}, {}, 1);
      EXPECT_EQ(keys_read(schedule), 2 * 10000);
      EXPECT_EQ(schedule.trees().merges().size(), 2);
    }
  }
}

TEST(Schedule, JoinsTheHeadsOfKeysThatAlternate) {
  Tiling tiling = kAvx2;
  tiling.decode_rows = 16;
  const auto joined = [&](std::int64_t group, bool token_major) {
    const Tensor kv = token_major ? Tensor::zeros(DType::bf16, {1, 100, 40, 8}).transpose(1, 2)
                                  : Tensor::zeros(DType::bf16, {1, 40, 100, 8});
    Planned planned;
    describe_dense(shaped({1, 40 * group, 1, 8}), kv, kv, {}, planned.problem);
    const Schedule& schedule = planned.build(1, tiling);
    return std::ssize(schedule.first_joined(schedule.items()));
  };
  EXPECT_EQ(joined(1, false), 1);
  EXPECT_EQ(joined(1, true), kMostJoinedItems);
  EXPECT_EQ(joined(7, true), kMostJoinedRows / 7);
  EXPECT_EQ(joined(17, true), 1);
}

TEST(Schedule, JoinsTheHeadsOfSmallPages) {
  Tiling tiling = kAvx2;
  tiling.decode_rows = 16;
  const auto joined = [&](const Tensor& pages) {
    const RaggedBatch batch{.q_starts = std::vector{0, 1},
                            .kv_lens = std::vector{20},
                            .page_table = Tensor(std::vector{0}).view({1, 1})};
    Planned planned;
    describe_ragged(shaped({1, 6, 8}), {pages, pages}, batch, {}, planned.problem);
    const Schedule& schedule = planned.build(1, tiling);
    return std::ssize(schedule.first_joined(schedule.items()));
  };
  EXPECT_EQ(joined(Tensor::zeros(DType::bf16, {2, 3, 32, 8})), 3);
  EXPECT_EQ(joined(Tensor::zeros(DType::bf16, {2, 3, 128, 8})), 1);
  EXPECT_EQ(joined(Tensor::zeros(DType::bf16, {3, 2, 32, 8}).transpose(0, 1)), 1);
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
  EXPECT_EQ(keys_read(planned.build(1)), 4096 + 3 * 10);
}

TEST(Schedule, PartsCoverTheKeysWhateverTheThreads) {
  for (const std::int64_t keys : {769, 5003, 9217, 18433, 131071, 131073, 3000001}) {
    for (const auto& [heads, kv_heads] : {std::pair(1, 1), {8, 1}, {12, 3}, {40, 1}, {700, 1}}) {
      std::vector<std::map<std::int32_t, Span>> splits;
      for (const int threads : {1, 192}) {
        Planned planned;
        const Schedule& schedule =
            planned.dense({1, heads, 1, 8}, {1, kv_heads, keys, 8}, {}, threads);
        EXPECT_EQ(keys_read(schedule), kv_heads * keys);
        EXPECT_LE(schedule.trees().slots(), kv_heads * 8192);
        std::map<std::int32_t, Span>& parts = splits.emplace_back();
        for (const WorkItem& item : schedule.items()) {
          EXPECT_EQ(item.origin, item.keys.begin);
          parts[item.part] = item.keys;
        }
        std::int64_t end = 0;
        for (const auto& [part, span] : parts) {
          EXPECT_EQ(span.begin, std::exchange(end, span.end));
        }
        EXPECT_EQ(end, keys);
      }
      EXPECT_TRUE(splits[0] == splits[1]);
    }
  }
}

// Runs the turns backwards, with each slot holding the parts that were added into it.
TEST(Schedule, MergesAddEachPartOnceAndInOrder) {
  for (const std::int64_t keys : {1000, 9000, 12000, 131072, 500000}) {
    for (const int threads : {1, 2, 7, 192}) {
      Planned planned;
      const Schedule& schedule = planned.dense({2, 4, 1, 8}, {2, 1, keys, 8}, {}, threads);
      const MergeTrees& trees = schedule.trees();
      std::map<std::int64_t, Span> slots;
      const auto slot = [&](std::int32_t merge, std::int32_t part) {
        return trees.part_slots()[trees.merges()[merge].first_part + part];
      };
      std::vector<std::int64_t> written(trees.nodes().size());
      int roots = 0;
      const auto arrive = [&](std::int64_t index, std::int64_t rows) {
        const MergeNode& node = trees.nodes()[index];
        written[index] += rows;
        if (written[index] < trees.rows_awaited(node)) {
          return false;
        }
        Span& total = slots.at(slot(node.merge, node.part));
        for (int child = 1; child < node.children; ++child) {
          const std::int64_t at = slot(node.merge, node.part + child * node.step);
          EXPECT_EQ(std::exchange(total.end, slots.at(at).end), slots.at(at).begin);
          slots.erase(at);
        }
        roots += node.parent < 0 && total == Span{0, keys} ? 1 : 0;
        return true;
      };
      for (std::int64_t turn = schedule.turns() - 1; turn >= 0; --turn) {
        for (const WorkItem& item : schedule.turn(turn)) {
          EXPECT_TRUE(slots.emplace(slot(item.merge, item.part), item.keys).second);
          trees.climb(item, arrive);
        }
      }
      EXPECT_EQ(roots, 2);
    }
  }
}

TEST(Makespan, FollowsTheTurnsAndTheMerges) {
  Planned planned;
  const Schedule& schedule = planned.dense({1, 1, 1, 8}, {1, 1, 6144, 8}, {}, 8);
  const bench::Costs costs{.items = {9, 1, 1, 1, 2, 2, 2, 2}, .nodes = {10, 20, 100}};
  ASSERT_EQ(schedule.turns(), 8);
  ASSERT_EQ(schedule.trees().nodes().size(), 3);
  EXPECT_EQ(bench::makespan(schedule, {1}, costs), costs.total());
  EXPECT_EQ(bench::makespan(schedule, {8}, costs), 2 + 20 + 100);
  // One thread does the first item and its node. The other does all the rest.
  EXPECT_EQ(bench::makespan(schedule, {2}, costs), 3 + 8 + 20 + 100);
}

// The keys that a query really sees. The planner knows only the mask's blocks.
using Sight = std::function<Span(std::int64_t request, std::int64_t token)>;

// Counts what the kernels do, in multiply-adds of a row with a key, without the planner's estimate.
bench::Costs count_costs(const Planned& planned, const Tiling& tiling, const Sight& sight) {
  constexpr double kStageKey = 6;
  constexpr double kStreamKey = 3;
  constexpr double kRow = 24;
  constexpr double kColdStart = 300;
  constexpr double kMergeRow = 3;
  const Schedule& schedule = planned.schedule;
  bench::Costs costs;
  for (const WorkItem& item : schedule.items()) {
    double cost = kRow * static_cast<double>(item.rows());
    if (has_many_queries(planned.problem.requests[item.request])) {
      Span staged{kMaxPosition, 0};
      for (auto token = item.tokens.begin; token < item.tokens.end; token += tiling.panel_rows) {
        const std::int64_t rows = std::min(tiling.panel_rows, item.tokens.end - token);
        const Span keys = hull(sight(item.request, token), sight(item.request, token + rows - 1));
        // A panel of one vector waits for its loads.
        const std::int64_t lanes =
            std::max(round_up(rows, tiling.vector_rows), tiling.vector_rows * 3 / 2);
        cost += static_cast<double>(item.heads.size() * lanes * round_up(keys.size(), 8));
        staged = hull(staged, keys);
      }
      cost += kStageKey * static_cast<double>(staged.size());
    } else {
      cost +=
          (kStreamKey + static_cast<double>(item.rows())) * static_cast<double>(item.keys.size());
    }
    costs.items.push_back(cost);
  }
  for (std::int64_t turn = 0; turn < schedule.turns(); ++turn) {
    costs.items[schedule.turn(turn).data() - schedule.items().data()] += kColdStart;
  }
  for (const MergeNode& node : schedule.trees().nodes()) {
    costs.nodes.push_back(kMergeRow * static_cast<double>(schedule.trees().rows_awaited(node)));
  }
  return costs;
}

// Balance alone could be had by wasting work, so that has a limit too.
void expect_balance(Planned& planned, const Sight& sight) {
  for (const Tiling& tiling : {kAvx2, kAvx512}) {
    planned.build(1, tiling);
    const double alone = count_costs(planned, tiling, sight).total();
    for (const int threads : {48, 64, 96, 128, 192}) {
      SCOPED_TRACE(testing::Message() << threads << " threads, panels of " << tiling.panel_rows);
      const Schedule& schedule = planned.build(threads, tiling);
      const bench::Costs costs = count_costs(planned, tiling, sight);
      EXPECT_GE(costs.total() / (threads * bench::makespan(schedule, {threads}, costs)), 0.9);
      EXPECT_LE(costs.total() / alone, 1.3);
    }
  }
}

// Enough work is 512 keys for each of 64 threads on the decode kernel. Otherwise it is a vector of
// rows with 2048 keys.
TEST(Schedule, AnyRequestWithEnoughWorkFillsTheMachine) {
  constexpr int kThreads = 64;
  int checked = 0;
  for (Tiling tiling : {kAvx2, kAvx512}) {
    tiling.decode_rows = 8;
    for (const std::int64_t batch : {1, 3}) {
      for (const std::int64_t kv_heads : {1, 2, 3, 8, 12}) {
        for (const std::int64_t group : {1, 4, 7, 16, 128}) {
          for (const std::int64_t tokens : {1, 2, 5, 48, 64, 65, 200}) {
            for (const std::int64_t keys : {700, 2048, 5000, 40000, 300000}) {
              const std::int64_t rows = group * tokens;
              const std::int64_t pieces =
                  batch * kv_heads *
                  (rows <= 8 ? keys / 512 : std::max<std::int64_t>(rows / 16, 1) * (keys / 2048));
              Planned planned;
              const Tensor kv = shaped({batch, kv_heads, keys, 128});
              describe_dense(shaped({batch, kv_heads * group, tokens, 128}), kv, kv, {},
                             planned.problem);
              const Schedule& schedule = planned.build(kThreads, tiling);
              const auto wanted = static_cast<double>(std::min<std::int64_t>(pieces, kThreads));
              SCOPED_TRACE(to_string(planned.problem));
              EXPECT_GE(schedule.turns(), 0.8 * wanted);
              bench::Costs costs{{}, std::vector<double>(schedule.trees().nodes().size())};
              for (const WorkItem& item : schedule.items()) {
                costs.items.push_back(item.pairs);
              }
              EXPECT_GE(costs.total() / bench::makespan(schedule, {kThreads}, costs), 0.5 * wanted);
              checked += pieces >= kThreads ? 1 : 0;
            }
          }
        }
      }
    }
  }
  EXPECT_GT(checked, 1000);
}

TEST(Balance, CausalPrefill) {
  for (const std::int64_t length : {2047, 2048, 2049}) {
    Planned planned;
    planned.dense({1, 32, length, 128}, {1, 8, length, 128}, {.mask_mod = masks::causal()});
    expect_balance(planned, [](std::int64_t, std::int64_t token) { return Span{0, token + 1}; });
  }
}

TEST(Balance, Documents) {
  for (const std::int64_t length : {4095, 4096, 4097}) {
    std::vector<std::int64_t> starts;
    for (const std::int64_t size : {700, 90, 1311, 256, 33, 1024, 682, 700}) {
      starts.insert(starts.end(), size, std::ssize(starts));
    }
    const Captured start(starts);
    const MaskMod mask(
        [&](auto, auto, auto q, auto kv) { return q >= kv && start(q) == start(kv); });
    Planned planned;
    planned.dense({1, 8, length, 64}, {1, 8, length, 64},
                  {.block_mask = BlockMask::create(mask, {.q_len = length, .kv_len = length})});
    expect_balance(
        planned, [&](std::int64_t, std::int64_t token) { return Span{starts[token], token + 1}; });
  }
}

TEST(Balance, DecodesBesideAChunk) {
  for (const int chunk : {511, 512, 513}) {
    std::vector<int> q_starts(16);
    std::iota(q_starts.begin(), q_starts.end(), 0);
    q_starts.push_back(15 + chunk);
    std::vector<int> kv_lens;
    for (int keys = 400; keys <= 6000; keys += 400) {
      kv_lens.push_back(keys);
    }
    kv_lens.push_back(1536 + chunk);
    const Tensor page = shaped({1, 8, 32, 128});
    Planned planned;
    describe_ragged(shaped({15 + chunk, 32, 128}), {page, page},
                    {.q_starts = std::move(q_starts),
                     .kv_lens = std::move(kv_lens),
                     .page_table = Tensor::zeros(DType::i32, {16, 188})},
                    {.mask_mod = masks::causal()}, planned.problem);
    expect_balance(planned, [](std::int64_t, std::int64_t token) { return Span{0, 1537 + token}; });
  }
}

TEST(Balance, OneLongDecode) {
  for (const std::int64_t keys : {120000, 131071, 131072, 131073, 200000, 1000000}) {
    Planned planned;
    planned.dense({1, 8, 1, 128}, {1, 1, keys, 128}, {});
    expect_balance(planned, {});
  }
}

}  // namespace
}  // namespace flexattn::plan
