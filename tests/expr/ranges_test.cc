#include "expr/ranges.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <tuple>
#include <vector>

#include "core/access.h"
#include "core/check.h"
#include "core/scalar.h"
#include "expr/evaluate.h"
#include "expr/snapshot.h"
#include "flexattn/mods.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/guarded.h"
#include "support/indices.h"
#include "support/operations.h"
#include "support/random.h"
#include "support/random_mod.h"

namespace flexattn::expr {
namespace {

using test::Random;

constexpr std::int64_t kLeast = std::numeric_limits<std::int64_t>::min();
constexpr std::int64_t kGreatest = std::numeric_limits<std::int64_t>::max();
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <class Mod>
const Graph& graph_of(const Mod& mod) {
  return *detail::Access::graph(mod);
}

std::vector<Range> ranges_of(const Graph& graph, std::span<const Table> tables, const Box& box,
                             std::int64_t scan_limit = kGreatest) {
  std::vector<Range> ranges(graph.nodes.size());
  analyze(graph, tables, box, scan_limit, ranges);
  return ranges;
}

// The range of the index in `sink[text]`.
Range index_range(const std::string& text, const Box& box, std::vector<Captured> captures = {}) {
  const Captured sink(Tensor::zeros(DType::boolean, {2}), "sink");
  captures.push_back(sink);
  const MaskMod mod = MaskMod::parse("sink[" + text + "]", captures);
  const Graph& graph = graph_of(mod);
  return ranges_of(graph, live_tables(graph), box)[graph.nodes[graph.result].args[0]];
}

Span random_span(Random& random, std::int64_t size, std::int64_t longest) {
  const std::int64_t begin = random.between(0, size - 1);
  return {begin, std::min(size, begin + random.between(1, longest))};
}

// Whether each node's range holds its value at every position of the box.
testing::AssertionResult is_sound(const Graph& graph, std::span<const Table> tables, const Box& box,
                                  std::int64_t scan_limit, double score) {
  const std::vector<Range> ranges = ranges_of(graph, tables, box, scan_limit);
  std::vector<Value> values(graph.nodes.size());
  std::string wrong;
  test::for_each_index(
      {box.b.size(), box.h.size(), box.q.size(), box.kv.size()}, [&](const Dims& i) {
        const Position at{box.b.begin + i[0], box.h.begin + i[1], box.q.begin + i[2],
                          box.kv.begin + i[3]};
        evaluate(graph, tables, at, score, values);
        for (std::size_t id = 0; id < values.size() && wrong.empty(); ++id) {
          const auto [integer, real] = values[id];
          const Range& range = ranges[id];
          const bool inside = !is_floating(graph.nodes[id].type)
                                  ? range.min <= integer && integer <= range.max
                              : std::isnan(real) ? range.maybe_nan
                                                 : range.low <= real && real <= range.high;
          if (!inside) {
            wrong = concat("node ", id, " (op ", static_cast<int>(graph.nodes[id].op), ") at q ",
                           at.q, ", kv ", at.kv, " is ", integer, " or ", real, ", outside [",
                           range.min, ", ", range.max, "] or [", range.low, ", ", range.high, "]");
          }
        }
      });
  return wrong.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << wrong;
}

// The tables ascend, so a box of positions is an interval of operands.
void expect_sound_on_pairs(const Captured& table, const std::vector<std::string>& texts) {
  const std::int64_t size = table.values().size(0);
  for (const std::string& text : texts) {
    // In the first the floats are exact. In the second they depend on the score, and are not.
    std::string inexact = text;
    inexact.replace(inexact.find("t[q]"), 4, "where(score < 0, t[0], t[q])");
    for (const std::string& use : {concat("where((", text, ") < t[b], score, 0)"), inexact}) {
      const ScoreMod mod = ScoreMod::parse(use, {table});
      const std::vector<Table> tables = live_tables(graph_of(mod));
      Random random(text.size());
      for (int round = 0; round < 1500; ++round) {
        const std::int64_t longest = random.pick({1, 2, 3, 8});
        const Box box{random_span(random, size, 1),
                      {0, 1},
                      random_span(random, size, longest),
                      random_span(random, size, longest)};
        ASSERT_TRUE(is_sound(graph_of(mod), tables, box, kGreatest, 1)) << use;
      }
    }
  }
}

TEST(Ranges, HoldEveryIntegerOperationAtItsEdges) {
  const Captured table(std::vector<std::int64_t>{kLeast,
                                                 kLeast + 1,
                                                 -(1LL << 40),
                                                 -3037000500,
                                                 -65,
                                                 -64,
                                                 -9,
                                                 -8,
                                                 -7,
                                                 -3,
                                                 -2,
                                                 -1,
                                                 0,
                                                 1,
                                                 2,
                                                 3,
                                                 4,
                                                 5,
                                                 7,
                                                 8,
                                                 31,
                                                 62,
                                                 63,
                                                 64,
                                                 65,
                                                 127,
                                                 128,
                                                 (1 << 24) + 1,
                                                 3037000500,
                                                 1LL << 62,
                                                 kGreatest - 1,
                                                 kGreatest},
                       "t");
  std::vector<std::string> texts = test::integer_calls("t[q]", "t[kv]");
  texts.insert(texts.end(),
               {"t[q] * t[q]", "t[q] / t[kv]", "t[t[q]]", "where(t[q] < t[kv], t[q], t[kv])"});
  expect_sound_on_pairs(table, texts);
}

TEST(Ranges, HoldEveryFloatOperationAtItsEdges) {
  const Captured table(
      std::vector<float>{-kInf, -3e38F,  -1e19F,  -200,       -3,    -2,     -1.5F,  -1,
                         -0.1F, -1e-30F, -1e-45F, -0.0F,      0,     1e-45F, 1e-30F, 0.1F,
                         0.3F,  0.5F,    1,       1.0000001F, 1.5F,  1.6F,   2,      3,
                         88,    89,      800,     16777216,   1e19F, 3e38F,  kInf,   kNan},
      "t");
  const Captured doubles(
      std::vector<double>{-kInf,  -1e308,      -1e39,  -1.7e9,      -3,     -1,    -0.1,
                          -1e-60, -5e-324,     -0.0,   0,           5e-324, 1e-60, 0.1,
                          0.2,    0.3,         1,      1 + 0x1p-52, 2,      709,   710,
                          1.7e9,  1.7e9 + 0.1, 0x1p53, 1e39,        1e308,  kInf,  kNan},
      "t");
  std::vector<std::string> texts = test::float_calls("t[q]", "t[kv]");
  texts.insert(texts.end(), {"t[q] * t[q]", "1 / (t[q] * t[kv])", "int(t[q])", "float32(t[q])",
                             "where(t[q] < t[kv], t[q], t[kv])", "asin(t[q])", "acos(t[q])",
                             "atanh(t[q])", "acosh(t[q])"});
  expect_sound_on_pairs(table, texts);
  expect_sound_on_pairs(doubles, texts);
}

TEST(Ranges, HoldRandomGraphs) {
  for (int seed = 0; seed < 600; ++seed) {
    Random random(seed);
    test::RandomMods mods(seed, {.faults = seed % 2 == 0});
    const MaskMod mask = mods.mask();
    const ScoreMod score = mods.score();
    for (const Graph* graph : {&graph_of(mask), &graph_of(score)}) {
      Snapshot snapshot;
      snapshot.take(*graph);
      const std::vector<Table> live = live_tables(*graph);
      for (int round = 0; round < 12; ++round) {
        const std::int64_t far = random.pick<std::int64_t>({0, 0, 0, -30, 1LL << 31, 1LL << 47});
        const Box box{random_span(random, 3, 2), random_span(random, 4, 2),
                      random_span(random, 70, 6).shifted(far), random_span(random, 70, 12)};
        ASSERT_TRUE(is_sound(*graph, round % 2 == 0 ? snapshot.tables() : live, box,
                             random.pick({0, 4, 1000}),
                             random.pick<double>({-2.5, 0, 1e30, kInf, kNan})))
            << "seed " << seed << ": "
            << (graph == &graph_of(mask) ? to_string(mask) : to_string(score));
      }
    }
  }
}

TEST(Ranges, AreTightOnUsualOperations) {
  const Box box{{0, 1}, {0, 8}, {130, 141}, {0, 256}};
  const struct {
    const char* text;
    std::int64_t min;
    std::int64_t max;
  } cases[] = {
      {"kv - q", -140, 125},
      {"abs(kv - q)", 0, 140},
      {"(kv - q) * (kv - q)", 0, 19600},
      {"(kv - q) ** 2", 0, 19600},
      {"(kv - q) // 50", -3, 2},
      {"q % 50", 30, 40},
      {"kv % 50", 0, 49},
      {"q % -50", -20, -10},
      {"min(q, kv)", 0, 140},
      {"max(q, kv)", 130, 255},
      {"where(q > 100, h, kv)", 0, 7},
      {"q >> 2", 32, 35},
      {"1 << h", 1, 128},
      {"kv & 15", 0, 15},
      {"h | 8", 8, 15},
      {"h ^ 16", 16, 23},
      {"int(sqrt(kv))", 0, 15},
      {"int(log2(kv + 1))", 0, 8},
      {"int(floor(q / 10))", 13, 14},
      {"q * 100000000000000000", kLeast, kGreatest},
  };
  for (const auto& [text, min, max] : cases) {
    const Range range = index_range(text, box);
    EXPECT_EQ(range.min, min) << text;
    EXPECT_EQ(range.max, max) << text;
  }
}

TEST(Ranges, AreExactAtOnePosition) {
  for (const char* text : {"(q * 6364136223846793005 + kv) >> 33", "int(1000 * sin(q * kv))",
                           "int(exp(q / 7) % 3.5 * 100)", "(q ^ -kv) % (kv - 9)"}) {
    const Range range = index_range(text, {{0, 1}, {0, 1}, {41, 42}, {5, 6}});
    EXPECT_EQ(range.min, range.max) << text;
  }
}

TEST(Ranges, RuleOutFaultsOnlyForReadsInBounds) {
  const std::vector<Captured> captures{Captured(Tensor::zeros(DType::i32, {1000}), "doc"),
                                       Captured(Tensor::zeros(DType::f32, {12, 1999}), "table")};
  for (const char* text : {"where(doc[q] == doc[kv], score, 0)", "score + table[h, kv - q + 999]",
                           "score + table[h, kv - q]", "score + q // (1000 - kv)"}) {
    const ScoreMod mod = ScoreMod::parse(text, captures);
    const Graph& graph = graph_of(mod);
    const auto fault = [&](std::int64_t length) {
      return ranges_of(graph, live_tables(graph), {{0, 2}, {0, 12}, {0, length}, {0, length}},
                       0)[graph.fault];
    };
    EXPECT_TRUE(fault(1000).never()) << text;
    EXPECT_FALSE(fault(2000).never()) << text;
  }
}

TEST(Ranges, ScanOnlyTablesThatDecideSomethingAndAreSmallEnough) {
  const Box box{{0, 1}, {0, 1}, {0, 100}, {0, 100}};
  const ScoreMod mod = ScoreMod::parse("score + bias[q] + ids[kv]",
                                       {Captured(Tensor::zeros(DType::f32, {100}), "bias"),
                                        Captured(Tensor::zeros(DType::i16, {100}), "ids")});
  const Graph& graph = graph_of(mod);
  std::vector<Table> tables = live_tables(graph);
  NodeId ids = 0;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    if (node.op == Op::read && node.type == Type::float32) {
      tables[node.table].data = nullptr;
    } else if (node.op == Op::read) {
      ids = id;
    }
  }
  EXPECT_EQ(ranges_of(graph, tables, box, 100)[ids].max, 0);
  EXPECT_EQ(ranges_of(graph, tables, box, 99)[ids].max, 32767);
}

TEST(Ranges, ReadATableWithoutElementsAsZero) {
  const Range range = index_range("t[q, kv]", {{0, 1}, {0, 1}, {0, 9}, {0, 9}},
                                  {Captured(Tensor::zeros(DType::i32, {3, 0}), "t")});
  EXPECT_EQ(range.min, 0);
  EXPECT_EQ(range.max, 0);
}

MaskMod reader_of(const Tensor& values) {
  const Captured table(values, "t");
  return MaskMod::parse(values.rank() == 1 ? "t[kv] != 0" : "t[b, kv] != 0", {table});
}

TEST(Snapshot, CopiesAndSummarizesEveryDtypeAndLayoutExactly) {
  Random random(1);
  const Tensor walk = Tensor::empty(DType::i32, {5, 1500});
  std::int64_t level = 0;
  test::for_each_index(walk.sizes(), [&](const Dims& index) {
    level += random.one_in(6) ? random.between(-3, 3) : 0;
    walk.set(index, static_cast<double>(level));
  });
  Snapshot snapshot;
  for (const DType dtype :
       {DType::f32, DType::bf16, DType::f16, DType::f64, DType::boolean, DType::i8, DType::i16,
        DType::i32, DType::i64, DType::u8, DType::u16, DType::u32, DType::fp8_e4m3}) {
    for (const test::Layout layout : {test::Layout::row_major, test::Layout::transposed,
                                      test::Layout::padded, test::Layout::reversed}) {
      const Tensor expected = walk.to(dtype);
      const Tensor values = test::guarded_copy(walk, dtype, layout);
      const MaskMod mod = reader_of(values);
      snapshot.take(graph_of(mod));
      test::poison(values);
      const Table& table = snapshot.tables()[0];
      ASSERT_EQ(table.dtype, dtype == DType::boolean || dtype == DType::f64 ? dtype
                             : is_float(dtype)                              ? DType::f32
                                                                            : DType::i32);
      ASSERT_EQ(table.strides, (Dims{1500, 1}));
      for (int round = 0; round < 40; ++round) {
        const Span box[] = {random_span(random, 5, 3),
                            random_span(random, 1500, random.pick({1, 40, 1500}))};
        double low = kInf;
        double high = -kInf;
        test::for_each_index({box[0].size(), box[1].size()}, [&](const Dims& i) {
          const double value = expected.get({box[0].begin + i[0], box[1].begin + i[1]});
          low = std::min(low, value);
          high = std::max(high, value);
        });
        const Extent extent = extent_of(table, box, 0).value();
        ASSERT_EQ(is_float(dtype) ? float_of_key(extent.min) : extent.min, low) << to_string(dtype);
        ASSERT_EQ(is_float(dtype) ? float_of_key(extent.max) : extent.max, high)
            << to_string(dtype);
      }
    }
  }
}

TEST(Snapshot, KeepsWideIntegersAndBroadcasts) {
  const Tensor row(std::vector<std::int64_t>{1, 1LL << 31, 3});
  const MaskMod mod = reader_of(row.expand({1LL << 40, 3}));
  Snapshot snapshot;
  snapshot.take(graph_of(mod));
  const Table& table = snapshot.tables()[0];
  EXPECT_NE(table.data, row.data());
  EXPECT_EQ(table.strides, (Dims{0, 1}));
  EXPECT_EQ(load_int(table.data, table.dtype, 1), 1LL << 31);
  EXPECT_LT(snapshot.bytes(), 1000U);
}

TEST(Snapshot, CopiesStridedTablesThatKeepTheirDtype) {
  constexpr std::int64_t kLong = (1 << 22) + 1;  // Too long to be widened to i32.
  for (const auto& [dtype, size, value] :
       {std::tuple(DType::i8, kLong, -7.0), std::tuple(DType::i16, kLong, -700.0),
        std::tuple(DType::i64, std::int64_t{9}, 0x1p40)}) {
    const Tensor values = test::sparse_zeros(dtype, {2 * size}).slice(0, 0, 2 * size, 2);
    values.set({size - 2}, value);
    const MaskMod mod = reader_of(values);
    Snapshot snapshot;
    snapshot.take(graph_of(mod));
    const Table& table = snapshot.tables()[0];
    EXPECT_EQ(table.dtype, dtype);
    EXPECT_EQ(load_double(table.data, dtype, size - 2), value);
    EXPECT_EQ(load_double(table.data, dtype, size - 1), 0);
  }
}

TEST(Snapshot, CopiesOverlappingElementsOnce) {
  constexpr std::int64_t kLength = 100000;
  const Tensor row = Tensor::zeros(DType::i16, {2 * kLength - 1});
  row.set({kLength + 4}, 7);
  const Tensor toeplitz(row.data_as<std::int16_t>() + kLength - 1, {kLength, kLength},
                        {.strides = {-1, 1}});
  const MaskMod mod = reader_of(toeplitz);
  Snapshot snapshot;
  snapshot.take(graph_of(mod));
  test::poison(row);
  EXPECT_LT(snapshot.bytes(), std::size_t{5} * kLength);
  const Table& table = snapshot.tables()[0];
  EXPECT_EQ(extent_of(table, std::array{Span{20, 21}, Span{25, 26}}, 1), (Extent{7, 7}));
  EXPECT_EQ(extent_of(table, std::array{Span{kLength - 1, kLength}, Span{0, 9}}, 9),
            (Extent{0, 0}));
}

TEST(Snapshot, ForOneCallSummarizesOnlyWhatIsReadManyTimes) {
  const Tensor values = Tensor::zeros(DType::i64, {100000});
  values.set({12345}, 1);
  const MaskMod mod = reader_of(values);
  Snapshot snapshot;
  snapshot.view(graph_of(mod), 1e5);
  EXPECT_EQ(snapshot.tables()[0].data, values.data());
  EXPECT_LT(snapshot.bytes(), 1000U);

  snapshot.view(graph_of(mod), 1e7);
  const Table& table = snapshot.tables()[0];
  EXPECT_EQ(table.data, values.data());
  EXPECT_EQ(extent_of(table, std::array{Span{3, 12345}}, 0), (Extent{0, 0}));
  EXPECT_EQ(extent_of(table, std::array{Span{3, 99999}}, 0), (Extent{0, 1}));
}

TEST(Snapshot, RefusesTablesOffTheHost) {
  const std::int32_t value = 0;
  const MaskMod mod = reader_of(Tensor(&value, {1}, {.device = {DeviceType::cuda, 0}}));
  EXPECT_TRUE(test::fails_with(ErrorCode::unsupported, {"'t'", "cuda:0"},
                               [&] { Snapshot().take(graph_of(mod)); }));
}

TEST(Snapshot, AllocatesNothingWhenWarmAndNorDoesAnalysis) {
  const MaskMod large = reader_of(Tensor::zeros(DType::i64, {4, 5000}));
  const MaskMod small = reader_of(Tensor::zeros(DType::f16, {300}));
  Snapshot snapshot;
  snapshot.take(graph_of(large));
  std::vector<Range> ranges(kMaxNodes);
  EXPECT_EQ(test::count_allocations([&] {
              for (const MaskMod* mod : {&small, &large}) {
                snapshot.take(graph_of(*mod));
                analyze(graph_of(*mod), snapshot.tables(), {{0, 4}, {0, 1}, {0, 9}, {0, 300}}, 0,
                        ranges);
              }
            }),
            0);
}

}  // namespace
}  // namespace flexattn::expr
