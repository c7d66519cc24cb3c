// Block classes against brute force.

#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "expr/snapshot.h"
#include "flexattn/block_mask.h"
#include "flexattn/masks.h"
#include "mask/bound_row.h"
#include "mask/brute_force.h"
#include "mask/scanner.h"
#include "mask/verdict.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/guarded.h"
#include "support/pools.h"
#include "support/random.h"
#include "support/random_mod.h"

namespace flexattn {
namespace {

using test::BruteForce;
using test::Random;

constexpr std::pair<int, int> kBlockSizes[] = {{16, 16},   {64, 64},    {128, 128}, {256, 256},
                                               {128, 256}, {256, 128},  {7, 13},    {1, 100},
                                               {33, 1},    {1000, 1000}};

BlockMask create(const MaskMod& mod, const Dims& sizes, std::pair<int, int> block,
                 const Execution& execution = {.threads = 1}) {
  return BlockMask::create(mod, {.batch = sizes[0],
                                 .heads = sizes[1],
                                 .q_len = sizes[2],
                                 .kv_len = sizes[3],
                                 .q_block = block.first,
                                 .kv_block = block.second,
                                 .execution = execution});
}

// bound_row may call any block partial, but what it decides must be right.
void expect_bounds_hold(const MaskMod& mod, const BruteForce& truth, Random& random) {
  const expr::Graph& graph = *detail::Access::graph(mod);
  expr::Snapshot snapshot;
  snapshot.take(graph);
  std::vector<expr::Range> scratch(graph.nodes.size());
  mask::RunRows rows;
  for (int round = 0; round < 20; ++round) {
    const auto span = [&](int dim, std::int64_t longest) {
      const std::int64_t begin = random.between(0, truth.sizes()[dim] - 1);
      return Span{begin, std::min(truth.sizes()[dim], begin + random.between(1, longest))};
    };
    const expr::Box box{span(0, 2), span(1, 2), span(2, 64), span(3, 1000)};
    const std::int64_t block = random.pick({1, 5, 16, 128});
    mask::bound_row(graph, snapshot.tables(), box, block, scratch, rows);
    std::vector<BlockKind> kinds(ceil_div(box.kv.size(), block), BlockKind::empty);
    for (const mask::Run& run : rows.row(round)) {
      ASSERT_LE(run.end, std::ssize(kinds));
      std::fill(kinds.begin() + run.begin, kinds.begin() + run.end,
                run.full ? BlockKind::full : BlockKind::partial);
    }
    for (std::int64_t i = 0; i < std::ssize(kinds); ++i) {
      const Span keys = mask::positions_of({i, i + 1}, block, box.kv.size()).shifted(box.kv.begin);
      if (kinds[i] != BlockKind::partial) {
        ASSERT_EQ(kinds[i], truth.kind({box.b, box.h, box.q, keys}));
      }
    }
  }
}

// Returns whether the mod is free of faults.
bool expect_exact(const MaskMod& mod, const Dims& sizes, Random& random) {
  SCOPED_TRACE(to_string(mod));
  const BruteForce truth(mod, sizes);
  for (const auto& block : kBlockSizes) {
    if (truth.faults()) {
      EXPECT_TRUE(test::fails_with(ErrorCode::mod_fault, {}, [&] { create(mod, sizes, block); }));
    } else {
      EXPECT_TRUE(truth.agrees_with(create(mod, sizes, block)));
    }
  }
  expect_bounds_hold(mod, truth, random);
  return !truth.faults();
}

MaskMod random_mask(int seed, const Dims& sizes, bool faults) {
  return test::RandomMods(seed, {sizes[0], sizes[1], sizes[2], sizes[3], faults}).mask();
}

Tensor random_ids(Random& random, const Dims& sizes, bool ascending) {
  const Tensor ids = test::poisoned(DType::i64, sizes);
  std::int64_t id = 0;
  test::for_each_index(sizes, [&](const Dims& index) {
    if (random.one_in(170)) {
      id = ascending ? id + 1 : random.between(-2, 2);
    }
    ids.set(index, static_cast<double>(id));
  });
  return ids;
}

TEST(Classes, OfReadyMadeMasksAreExact) {
  Random random(1);
  constexpr std::int64_t kQueries = 389;
  constexpr std::int64_t kKeys = 525;
  const Tensor lengths(std::vector<std::int32_t>{256, 301});
  // Solid areas, with a few single positions flipped.
  const Tensor visible =
      test::poisoned(DType::boolean, {kQueries, kKeys}, test::Layout::transposed);
  test::for_each_index(visible.sizes(), [&](const Dims& at) {
    visible.set(at, (at[0] / 256 == at[1] / 256) != random.one_in(30000) ? 1 : 0);
  });
  for (const MaskMod& mod :
       {masks::causal(), masks::sliding_window(257), masks::window(130, 300), masks::prefix_lm(200),
        masks::document(random_ids(random, {kKeys}, true)),
        masks::document(random_ids(random, {kKeys}, false)) & masks::causal(), masks::chunked(192),
        masks::dilated(300), ~masks::dilated(2) | masks::window(0, 0),
        masks::neighborhood_2d({21, 25, 5, 7}), masks::dense(visible)}) {
    EXPECT_TRUE(expect_exact(mod, {1, 1, kQueries, kKeys}, random));
  }
  for (const MaskMod& mod : {masks::prefix_lm(lengths), masks::padding(lengths),
                             masks::document(random_ids(random, {2, kKeys}, true))}) {
    EXPECT_TRUE(expect_exact(mod, {2, 1, kQueries, kKeys}, random));
  }
}

TEST(Classes, AreExactWhereRangeAnalysisDecidesLittle) {
  Random random(2);
  const std::vector<Captured> captures{
      Captured(std::vector<std::int32_t>{140, 150}, "base"),
      Captured(test::guarded_copy(random_ids(random, {2, 30, 20}, false), DType::boolean), "tree")};
  for (const char* text :
       {"((q * 2654435761 + kv) * 6364136223846793005 >> 33) % 9001 == h",
        "(q ^ kv) + 2 * (q & kv) == q + kv", "(q * kv % 2 == 1) & (q % 2 == 0)",
        "sin(q / 3) * cos(kv / 5) < 0.9999", "(q == 77) & (kv * kv % 1009 == 4 * b)",
        "(kv < base[b]) | (q < base[b]) | tree[b, q - base[b], kv - base[b]]"}) {
    EXPECT_TRUE(expect_exact(MaskMod::parse(text, captures), {2, 2, 170, 160}, random));
  }
}

TEST(Classes, OfLabelsInAnyOrderAreFoundByRangeAnalysis) {
  constexpr std::int64_t kLength = 1024;
  const auto labels = [](std::int64_t first, const char* name) {
    std::vector<std::int64_t> values;
    for (std::int64_t b = 0; b < 2; ++b) {
      for (std::int64_t at = first; at < kLength; ++at) {
        values.push_back((at / 20 * (17 + 6 * b) + b) % 53 << 40);
      }
    }
    return Captured(Tensor(std::move(values)).view({2, kLength - first}), name);
  };
  for (const auto& [text, first] :
       {std::pair("doc[b, q] == doc[b, kv]", 0), std::pair("~(late[b, q] != doc[b, kv])", 300)}) {
    const MaskMod mod = MaskMod::parse(text, {labels(0, "doc"), labels(300, "late")});
    const expr::Graph& graph = *detail::Access::graph(mod);
    expr::Snapshot snapshot;
    snapshot.take(graph);
    std::vector<expr::Range> ranges(graph.nodes.size());
    for (std::int64_t b = 0; b < 2; ++b) {
      for (std::int64_t q = 0; q + first + 64 <= kLength; q += 64) {
        for (std::int64_t kv = 0; kv < kLength; kv += 64) {
          const bool meet = (q + first) / 20 <= (kv + 63) / 20 && kv / 20 <= (q + first + 63) / 20;
          const expr::Box box{{b, b + 1}, {0, 1}, {q, q + 64}, {kv, kv + 64}};
          ASSERT_EQ(mask::judge(graph, snapshot.tables(), box, ranges).may_show, meet)
              << text << " at " << q << ", " << kv;
        }
      }
    }
  }
}

TEST(Classes, OfRandomMasksAreExact) {
  int sound = 0;
  for (int seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Dims sizes = seed % 8 == 0
                           ? Dims{1, 1, random.between(257, 300), random.between(257, 400)}
                           : Dims{2, 2, random.between(1, 40), random.between(1, 150)};
    sound += expect_exact(random_mask(seed, sizes, seed % 3 == 0), sizes, random) ? 1 : 0;
  }
  EXPECT_GT(sound, 60);
}

TEST(Classes, FindAFaultAtOnePositionOfAnyKindOfBlock) {
  const Captured table(Tensor::zeros(DType::i32, {10}), "t");
  Random random(3);
  for (const char* text : {"t[where((q == 201) & (kv == 77), 10, 0)] == 0",
                           "t[where((q == 201) & (kv == 77), -11, 0)] != 0",
                           "(q + kv + t[where((q == 201) & (kv == 77), 10, 0)]) % 2 == 0",
                           "kv // (q * 1000 + kv - 201077) < 1"}) {
    EXPECT_FALSE(expect_exact(MaskMod::parse(text, {table}), {1, 1, 260, 140}, random));
  }
}

TEST(Classes, DoNotDependOnThreads) {
  const MaskMod mod = MaskMod::parse("(q >= kv + 9 * b) & ((q - kv) % 50 < 10 * h)");
  const Dims sizes{2, 3, 203, 150};
  const BruteForce truth(mod, sizes);
  test::SpawningPool pool(5);
  EXPECT_TRUE(truth.agrees_with(create(mod, sizes, {3, 4}, {.pool = &pool})));
  EXPECT_TRUE(truth.agrees_with(create(mod, sizes, {3, 4}, {.threads = 2})));
}

TEST(Scanner, AgreesWithEvaluateInEveryLane) {
  for (int seed = 0; seed < 400; ++seed) {
    Random random(seed);
    const Dims sizes{2, 2, 5, 40};
    const MaskMod mod = random_mask(seed, sizes, false);
    const expr::Graph& graph = *detail::Access::graph(mod);
    const std::vector<expr::Table> tables = expr::live_tables(graph);
    const BruteForce truth(mod, sizes);
    mask::Scanner scanner(graph, tables);
    for (std::int64_t kv = 0; kv < 37; ++kv) {
      const expr::Box box{{1, 2},
                          {kv % 2, kv % 2 + 1},
                          {kv % 3, kv % 3 + random.between(1, 2)},
                          {kv, kv + random.between(1, 3)}};
      mask::Seen seen;
      scanner.scan(box, true, seen);
      ASSERT_EQ(seen.visible, truth.kind(box) != BlockKind::empty) << to_string(mod);
      ASSERT_EQ(seen.hidden, truth.kind(box) != BlockKind::full) << to_string(mod);
    }
  }
}

TEST(BoundRow, DecidesAWindowAmongABillionBlocksWithoutAllocating) {
  const MaskMod mod = masks::sliding_window(1024);
  const expr::Graph& graph = *detail::Access::graph(mod);
  std::vector<expr::Range> scratch(graph.nodes.size());
  mask::RunRows rows;
  rows.reserve(2, 3);
  EXPECT_EQ(test::count_allocations([&] {
              mask::bound_row(graph, {}, {{0, 4}, {0, 8}, {12800, 12928}, {128, 1LL << 37}}, 128,
                              scratch, rows);
              mask::bound_row(graph, {}, {{0, 4}, {0, 8}, {0, 1}, {0, 0}}, 128, scratch, rows);
            }),
            0);
  EXPECT_TRUE(std::ranges::equal(
      rows.row(0), std::vector<mask::Run>{{91, 92, false}, {92, 99, true}, {99, 100, false}}));
  EXPECT_TRUE(rows.row(1).empty());
}

}  // namespace
}  // namespace flexattn
