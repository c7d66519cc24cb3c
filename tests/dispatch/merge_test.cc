#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "core/check.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/indices.h"
#include "support/oracle.h"
#include "support/pools.h"
#include "support/random.h"

namespace flexattn::test {
namespace {

using Parts = std::vector<AttentionState>;

Dims rows_of(const Dims& sizes) { return std::span(sizes.begin(), sizes.end() - 1); }

AttentionState random_state(const Dims& sizes, std::uint64_t seed) {
  return {random_tensor(DType::f32, sizes, 2 * seed),
          random_tensor(DType::f32, rows_of(sizes), 2 * seed + 1, 3)};
}

AttentionState merged(const Parts& parts, const Dims& sizes, MergeOptions options = {},
                      DType dtype = DType::f32, Layout layout = Layout::row_major) {
  const Tensor out = poisoned(dtype, sizes, layout);
  options.lse = poisoned(DType::f32, rows_of(sizes), layout);
  merge_states(parts, out, options);
  return {out, options.lse};
}

// The definition, in float64.
void expect_merge(const Parts& parts, const Tensor& sinks, const AttentionState& result) {
  const DType dtype = result.out.dtype();
  const double roundoff = dtype == DType::f32 ? 0 : dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
  for_each_index(result.lse.sizes(), [&](const Dims& row) {
    double total = sinks.defined() ? std::exp(sinks.get({row[1]})) : 0;
    for (const AttentionState& part : parts) {
      total += std::exp(part.lse.get(row));
    }
    const double lse = result.lse.get(row);
    ASSERT_TRUE(lse == std::log(total) || std::abs(lse - std::log(total)) < 2e-6) << lse;
    for (std::int64_t column = 0; column < result.out.size(-1); ++column) {
      Dims index = row;
      index.push_back(column);
      double value = 0;
      for (const AttentionState& part : parts) {
        const double weight = std::exp(part.lse.get(row));
        value += weight > 0 ? weight / total * part.out.get(index) : 0;
      }
      ASSERT_NEAR(result.out.get(index), value, 2e-6 + roundoff * std::abs(value));
    }
  });
}

TEST(Merge, MatchesTheDefinitionInBothFormsWithAnyStrides) {
  for (std::uint64_t seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    Random random(seed);
    Dims sizes = {random.between(0, 3), random.between(1, 3)};
    if (random.one_in(2)) {
      sizes.push_back(random.between(1, 3));
    }
    sizes.push_back(random.pick({0, 1, 7, 64, 512, 577}));
    Parts parts(random.between(0, 5));
    for (AttentionState& part : parts) {
      part = random_state(sizes, random.next());
      for (std::int64_t outer = 0; outer < sizes[0]; ++outer) {
        if (random.one_in(3)) {
          fill(part.lse.select(0, outer), -kInf);
          poison(part.out.select(0, outer));
        }
      }
      part.out = guarded_copy(part.out, DType::f32, random.pick(kLayouts));
      part.lse = guarded_copy(part.lse, DType::f32, random.pick(kLayouts));
    }
    const Tensor sinks =
        random.one_in(2) ? random_tensor(kDTypes[seed / 3 % 3], {sizes[1]}, seed) : Tensor();
    expect_merge(parts, sinks,
                 merged(parts, sizes, {.sinks = sinks}, kDTypes[seed % 3], random.pick(kLayouts)));
  }
}

TEST(Merge, CountsTheSinkOnceOverSplitKeys) {
  on_every_target([](DType dtype, const Execution& execution) {
    Problem whole(dtype, {.batch = 2, .heads = 4, .kv_heads = 2, .q_len = 3, .kv_len = 50});
    whole.out_dtype = DType::f32;
    Parts parts;
    for (const auto& [begin, end] : {std::pair{0, 20}, {20, 20}, {20, 50}}) {
      Problem part = whole;
      part.k = whole.k.slice(2, begin, end);
      part.v = whole.v.slice(2, begin, end);
      const Outputs outputs = run(part, execution);
      parts.push_back({outputs.out, outputs.lse});
    }
    whole.options.sinks = std::vector<float>{4, -1, 0, 7};
    const AttentionState state = merged(parts, whole.q.sizes(), {.sinks = whole.options.sinks});
    EXPECT_TRUE(Oracle(whole).accepts({state.out, state.lse, run(whole, execution).max_scores}));
  });
}

TEST(Merge, KeepsNanInItsRow) {
  const Dims sizes = {3, 1, 4};
  for (const int spoiled : {0, 1}) {
    const Parts parts = {random_state(sizes, 1), random_state(sizes, 2)};
    const AttentionState clean = merged(parts, sizes);
    parts[spoiled].lse.set({0, 0}, kNan);
    parts[1 - spoiled].lse.set({0, 0}, -kInf);
    fill(parts[spoiled].out.select(0, 1), kNan);
    const AttentionState state = merged(parts, sizes);
    EXPECT_TRUE(is_all(state.out.slice(0, 0, 2), kNan));
    EXPECT_TRUE(is_all(state.lse.select(0, 0), kNan));
    EXPECT_TRUE(same_bits(state.out.select(0, 2), clean.out.select(0, 2)));
    EXPECT_TRUE(same_bits(state.lse.slice(0, 1, 3), clean.lse.slice(0, 1, 3)));
  }
}

TEST(Merge, TakesLogitsFarFromZero) {
  const Dims sizes = {1, 1, 4};
  for (const double lse : {-3e38, -1e4, 1e4, 3e38}) {
    const Parts parts = {random_state(sizes, 1), random_state(sizes, 2)};
    for (const int index : {0, 1}) {
      fill(parts[index].out, index);
      fill(parts[index].lse, lse);
    }
    const AttentionState state = merged(parts, sizes);
    EXPECT_TRUE(is_all(state.out, 0.5));
    EXPECT_TRUE(is_all(state.lse, lse + std::log(2), 1e-7 * std::abs(lse)));
  }
}

TEST(Merge, RoundsToNearestEven) {
  // Every tie of both formats, and its neighbours.
  std::vector<float> values;
  for (std::uint32_t high = 1; high < 0x7F800; ++high) {
    for (const std::uint32_t bits : {(high << 12) - 1, high << 12, (high << 12) + 1}) {
      values.push_back(std::bit_cast<float>(bits | (high % 3 == 0 ? 0x80000000 : 0)));
    }
  }
  values.push_back(-std::numeric_limits<float>::infinity());
  const Dims sizes = {1, 1, std::ssize(values)};
  const Parts parts = {{Tensor(values).view(sizes), Tensor::zeros(DType::f32, {1, 1})}};
  const Parts nan = {{poisoned(DType::f32, {1, 1, 40}), parts[0].lse}};
  for (const DType dtype : {DType::bf16, DType::f16}) {
    EXPECT_TRUE(same_bits(merged(parts, sizes, {}, dtype).out, parts[0].out.to(dtype)));
    EXPECT_TRUE(is_all(merged(nan, {1, 1, 40}, {}, dtype).out, kNan));
  }
}

TEST(Merge, GivesTheSameBitsInPlaceAndOnAnyThreadsWithoutAllocating) {
  const Dims sizes = {2, 3, 20, 600};
  const auto make_parts = [&] {
    return Parts{random_state(sizes, 1), random_state(sizes, 2), random_state(sizes, 3)};
  };
  const AttentionState expected = merged(make_parts(), sizes, {.execution = {.threads = 2}});
  SerialPool pool(3);
  const Execution executions[] = {{.threads = 1}, {.threads = 2}, {.pool = &pool}};
  for (const int index : {0, 1, 2}) {
    const Parts parts = make_parts();
    const AttentionState& state = parts[index];
    const MergeOptions options{.lse = state.lse, .execution = executions[index]};
    EXPECT_EQ(count_allocations([&] { merge_states(parts, state.out, options); }), 0);
    EXPECT_TRUE(same_bits(state.out, expected.out));
    EXPECT_TRUE(same_bits(state.lse, expected.lse));
  }
  EXPECT_EQ(pool.most_tasks(), 3);
}

TEST(Merge, RefusesBadInputBeforeWriting) {
  const Dims sizes = {2, 2, 8};
  const AttentionState good = random_state(sizes, 1);
  const Tensor out = poisoned(DType::f32, sizes);
  const Tensor lse = poisoned(DType::f32, {2, 2});
  const auto refused = [&](const std::vector<std::string>& words, const AttentionState& part,
                           const Tensor& output, const MergeOptions& options = {}) {
    EXPECT_TRUE(is_refused(words, [&] { merge_states(Parts{good, part}, output, options); }));
    EXPECT_TRUE(is_poisoned(out) && is_poisoned(lse)) << words[0];
  };
  refused({"out", "not defined"}, good, {});
  refused({"out", "[2, 8]"}, good, out.select(0, 0));
  refused({"out", "f64"}, good, Tensor::zeros(DType::f64, sizes));
  refused({"out", "const"}, good, Tensor(out.data(), DType::f32, sizes));
  refused({"out", "elements overlap"}, good, out.select(0, 0).expand(sizes));
  refused({"parts[1].out", "[2, 2, 8]", "[2, 2, 7]"}, random_state({2, 2, 7}, 2), out);
  refused({"parts[1].out", "bf16"}, {good.out.to(DType::bf16), good.lse}, out);
  refused({"parts[1].lse", "not defined"}, {.out = good.out}, out);
  refused({"parts[1].lse", "host"},
          {good.out, Tensor(lse.data(), DType::f32, {2, 2}, {.device = {DeviceType::cuda, 0}})},
          out);
  refused({"lse", "[2, 2]", "[2]"}, good, out, {.lse = lse.select(0, 0)});
  refused({"sinks", "[2]", "[3]"}, good, out, {.sinks = std::vector<float>(3)});
  refused({"sinks", "i32"}, good, out, {.sinks = integers({1, 2})});
  refused({"lse overlaps sinks"}, good, out, {.sinks = lse.select(0, 0), .lse = lse});
  refused({"out overlaps lse"}, good, out, {.lse = out.select(2, 0)});
  refused({"out overlaps parts[1].out"}, {out.transpose(0, 1), good.lse}, out);
  refused({"out overlaps parts[1].out"}, {out, good.lse},
          Tensor(out.mutable_data(), DType::bf16, sizes));
  refused({"out overlaps parts[1].lse"}, {good.out, out.select(2, 0)}, out);
  refused({"lse overlaps parts[1].lse"}, {good.out, lse.transpose(0, 1)}, out, {.lse = lse});
  refused({"thread count", "-1"}, good, out, {.execution = {.threads = -1}});
}

}  // namespace
}  // namespace flexattn::test
