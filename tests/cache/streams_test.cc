// Sequences without end: kept first tokens, late starts, and memory that is given back.

#include <gtest/gtest.h>

#include "core/math.h"
#include "support/errors.h"
#include "support/oracle.h"
#include "values.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

KvCacheOptions streaming(Int pages) {
  return {.groups = {{.layers = {0}, .pages = pages, .window = 6, .first_tokens = 3}},
          .kv_heads = 1,
          .qk_dim = 1,
          .dtype = DType::f32,
          .page_size = 2};
}

// Each new token's value is its distance from `start`. Returns the mean that the last query sees.
double append(KvCache& cache, SequenceId id, Int start, Int tokens,
              const Execution& execution = {}) {
  const Int first = cache.length(id) - start;
  cache.reserve(std::array{Append{id, tokens}});
  const Tensor v =
      tabulate(DType::f32, {tokens, 1, 1}, [&](const Dims& i) { return first + i[0]; });
  cache.write(0, v, v);
  const Tensor out = Tensor::empty(DType::f32, v.sizes());
  attention(Tensor::zeros(DType::f32, v.sizes()), cache.layer(0), out, cache.batch(0),
            {.score_mod = ScoreMod::parse("score + 0.01 * max(kv - q, 0)"),
             .mask_mod = masks::causal(),
             .execution = execution});
  return out.get({tokens - 1, 0, 0});
}

double mean_seen(Int last) {
  double sum = 0;
  Int count = 0;
  for (Int key = 0; key <= last; ++key) {
    const bool seen = key < 3 || last - key < 6;
    sum += seen ? static_cast<double>(key) : 0;
    count += seen ? 1 : 0;
  }
  return sum / static_cast<double>(count);
}

TEST(Streams, KeepTheirFirstTokensInAFewPagesFromAnyStart) {
  for (const Target& target : with_reference(cpu_targets())) {
    for (const Int start : {0, 5, 2'000'000'001}) {
      KvCache cache(streaming(7));
      const SequenceId id = cache.add(start);
      for (Int last = 0; last < 300; ++last) {
        ASSERT_NEAR(append(cache, id, start, 1, target.execution), mean_seen(last), 1e-4)
            << "token " << last << " from " << start << " on " << target.name;
        ASSERT_LE(cache.batch(0).page_table.size(1), 6);
      }
      EXPECT_EQ(cache.length(id), start + 300);
    }
  }
}

TEST(Streams, AreSavedForkedAndCutBackToTheirFirstTokens) {
  constexpr Int kStart = 1001;
  KvCache cache(streaming(200));
  const SequenceId id = cache.add(kStart);
  append(cache, id, kStart, 150);
  EXPECT_NEAR(append(cache, id, kStart, 100), mean_seen(249), 1e-4);
  std::vector<std::byte> bytes(cache.saved_bytes(id));
  cache.save(id, bytes);
  KvCache other(streaming(60));
  EXPECT_NEAR(append(other, other.restore(bytes), kStart, 1), mean_seen(250), 1e-4);
  EXPECT_NEAR(append(cache, cache.fork(id), kStart, 1), mean_seen(250), 1e-4);

  EXPECT_TRUE(is_refused({"left the window"}, [&] { cache.truncate(id, kStart + 20); }));
  EXPECT_TRUE(is_refused({"starts at position 1001"}, [&] { cache.truncate(id, 7); }));
  cache.truncate(id, kStart + 2);
  EXPECT_NEAR(append(cache, id, kStart, 20), mean_seen(21), 1e-4);
  EXPECT_TRUE(is_refused({"position", "-1"}, [&] { cache.add(-1); }));
}

TEST(Streams, ABatchThatLacksWhatItsTableLeavesOutIsRefused) {
  KvCache cache(streaming(40));
  const SequenceId id = cache.add(1);
  const Tensor q = Tensor::zeros(DType::f32, {1, 1, 1});
  const auto run = [&](const RaggedBatch& batch) {
    attention(q, cache.layer(0), Tensor::empty(DType::f32, q.sizes()), batch);
  };
  append(cache, id, 1, 1);
  RaggedBatch batch = cache.batch(0);
  batch.first_positions = {};  // The slot before its first holds what another wrote.
  EXPECT_TRUE(is_refused({"no sequence"}, [&] { run(batch); }));

  append(cache, id, 1, 30);
  append(cache, id, 1, 1);
  batch = cache.batch(0);
  batch.skipped_pages = {};
  EXPECT_TRUE(is_refused({"skipped_pages"}, [&] { run(batch); }));
  batch = cache.batch(0);
  batch.window = 20;
  EXPECT_TRUE(is_refused({"skipped_pages[0]", "are needed"}, [&] { run(batch); }));
}

TEST(Streams, TrimGivesBackTheFreePagesAlone) {
  KvCache cache({.groups = {{.layers = {0}, .pages = 64}},
                 .kv_heads = 3,
                 .qk_dim = 128,
                 .dtype = DType::f32});
  const std::array ids = {cache.add(), cache.add(), cache.add()};
  cache.reserve(std::array{Append{ids[0], 32}, Append{ids[1], 1900}, Append{ids[2], 32}});
  const Tensor rows = random_tensor(DType::f32, {1964, 3, 128}, 1);
  cache.write(0, rows, rows);
  const Int before = resident_bytes(cache.layer(0).k);
  cache.release(ids[1]);
  cache.trim();
  EXPECT_LT(resident_bytes(cache.layer(0).k), before / 8);
  const Tensor k = Tensor::empty(DType::f32, {32, 3, 128});
  for (const auto& [id, first] : {std::pair(ids[0], 0), std::pair(ids[2], 1932)}) {
    cache.read(id, 0, 0, k);
    EXPECT_TRUE(same_bits(k, rows.slice(0, first, first + 32)));
  }
}

}  // namespace
}  // namespace flexattn::test
