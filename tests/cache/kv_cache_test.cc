#include "flexattn/kv_cache.h"

#include <gtest/gtest.h>

#include "flexattn/attention.h"
#include "flexattn/masks.h"
#include "model.h"
#include "support/allocations.h"
#include "support/errors.h"

namespace flexattn::test {
namespace {

using Step = std::vector<Append>;
using Indices = std::vector<std::int64_t>;

KvCacheOptions small_options() {
  return {.groups = {{.layers = {1}, .pages = 8}, {.layers = {0, 2}, .pages = 4, .window = 5}},
          .kv_heads = 2,
          .qk_dim = 8,
          .dtype = DType::f32,
          .page_size = 4};
}

TEST(KvCache, LargePagesLieALineApartAndStillMatchAPlainCopy) {
  const KvCacheOptions options{.groups = {{.layers = {0}, .pages = 16}},
                               .kv_heads = 16,
                               .qk_dim = 256,
                               .v_dim = 1,
                               .dtype = DType::f32,
                               .page_size = 4};
  EXPECT_EQ(KvCache(options).layer(0).k.stride(0), 16 * 4 * 256 + 16);
  Model model(options, 0);
  for (int operation = 0; operation < 100 && !HasFailure(); ++operation) {
    model.operate();
  }
}

TEST(KvCache, RandomOperationsMatchAPlainCopy) {
  std::map<ErrorCode, int> failures;
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto page_size = random.pick<std::int64_t>({1, 2, 3, 4, 8});
    KvCacheOptions options{
        .groups = {{.layers = {2}, .pages = random.between(30, 120) / page_size},
                   {.layers = {3, 0},
                    .pages = 64 / page_size,
                    .window = random.between(6, 20),
                    .first_tokens = seed % 4 * 2},
                   {.layers = {1}, .pages = 56 / page_size, .window = 1 + seed % 7}},
        .kv_heads = 2,
        .qk_dim = 5,
        .v_dim = 3,
        .latent = seed % 2 == 1,
        .dtype = kStorages[seed % 5],
        .page_size = page_size};
    // Misaligned, of exactly the size asked for, and full of NaN.
    std::vector<std::byte> memory(KvCache::bytes_needed(options) + 1, std::byte{0xFF});
    if (seed % 3 == 0) {
      options.memory = std::span(memory).subspan(1);
    }
    Model model(options, seed);
    for (int operation = 0; operation < 600; ++operation) {
      model.operate();
      ASSERT_FALSE(HasFailure()) << "at operation " << operation;
    }
    model.release_all();
    EXPECT_GT(model.unwritten_reads(), 10);
    EXPECT_GT(model.stale_runs(), 100);
    for (const ErrorCode code :
         {ErrorCode::cache_full, ErrorCode::invalid_argument, ErrorCode::out_of_memory}) {
      failures[code] += model.failures(code);
    }
  }
  for (const auto& [code, count] : failures) {
    EXPECT_GT(count, 100) << "too few calls failed with code " << static_cast<int>(code);
  }
}

// One request's new tokens, by the reference on a dense f32 copy of what the cache holds.
Tensor dense_attention(const KvCache& cache, SequenceId sequence, int layer, const Tensor& q) {
  const KvCacheOptions& options = cache.options();
  const int group = cache.group_of(layer);
  const std::int64_t first = cache.first_held(sequence, group);
  const std::int64_t length = cache.length(sequence);
  const Tensor k = Tensor::empty(DType::f32, {length - first, options.kv_heads, options.qk_dim});
  const Tensor v = Tensor::empty(DType::f32, {length - first, options.kv_heads, *options.v_dim});
  cache.read(sequence, layer, first, k, v);
  Tensor out = Tensor::empty(DType::f32, {q.size(0), q.size(1), *options.v_dim});
  attention(as_dense(q), as_dense(k), as_dense(v), as_dense(out),
            {.mask_mod = masks::sliding_window(options.groups[group].window.value_or(length)),
             .q_offset = length - q.size(0),
             .kv_offset = first,
             .execution = {.backend = Backend::reference}});
  return out;
}

TEST(KvCache, AttentionOverItMatchesTheReferenceOnDenseCopies) {
  for (int seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    KvCacheOptions options{
        .groups = {{.layers = {0}, .pages = 200}, {.layers = {1}, .pages = 100, .window = 21}},
        .kv_heads = 2,
        .qk_dim = 24,
        .v_dim = 16,
        .latent = seed % 2 == 1,
        .dtype = kStorages[seed % 5],
        .page_size = random.pick<std::int64_t>({5, 16})};
    // Slots that were never written hold NaN.
    std::vector<std::byte> memory(KvCache::bytes_needed(options), std::byte{0xFF});
    options.memory = memory;
    KvCache cache(options);
    Step step = {{cache.add()}, {cache.add()}};
    for (int round = 0; round < 6; ++round) {
      if (round == 2) {
        step.push_back({cache.fork(step[0].sequence)});
      }
      std::int64_t tokens = 0;
      for (Append& append : step) {
        tokens += append.tokens = random.pick<std::int64_t>({1, 1, 4, 70});
      }
      cache.reserve(step);
      for (int layer = 0; layer < 2; ++layer) {
        cache.write(layer, random_floats({tokens, 2, 24}, random),
                    options.latent ? Tensor() : random_floats({tokens, 2, 16}, random));
        const Tensor q = random_floats({tokens, 4, 24}, random);
        const Tensor out = Tensor::empty(DType::f32, {tokens, 4, 16});
        attention(q, cache.layer(layer), out, cache.batch(layer), {.mask_mod = masks::causal()});
        const float* actual = out.data_as<float>();
        std::int64_t begin = 0;
        for (const auto& [sequence, count] : step) {
          const Tensor expected =
              dense_attention(cache, sequence, layer, q.slice(0, begin, begin + count));
          for (const float value : std::span(expected.data_as<float>(), expected.numel())) {
            ASSERT_NEAR(*actual++, value, 2e-5) << "round " << round << ", layer " << layer;
          }
          begin += count;
        }
      }
    }
  }
}

TEST(KvCache, AFullPoolTakesAStepThatFreesAsMuchAsItNeeds) {
  KvCache cache(small_options());
  const SequenceId a = cache.add();
  const SequenceId b = cache.add();
  cache.reserve(Step{{a, 16}});
  EXPECT_EQ(cache.pages_free(1), 0);
  EXPECT_TRUE(fails_with(ErrorCode::cache_full, {"group 1 needs 1 more pages, but has 0 free"},
                         [&] { cache.reserve(Step{{b, 1}}); }));
  EXPECT_EQ(cache.pages_free(0), 4);
  EXPECT_EQ(cache.slots(0).numel(), 16);

  // The token at 16 sees keys 12 to 16, which frees three pages.
  EXPECT_EQ(cache.pages_needed(Step{{a, 1}}, 1), -2);
  cache.reserve(Step{{b, 8}, {a, 1}});
  EXPECT_EQ(cache.pages_free(1), 0);
  EXPECT_EQ(cache.first_held(a, 1), 12);
}

TEST(KvCache, RunningOutOfMemoryAnywhereInReserveKeepsTheCurrentStep) {
  for (int successes = 0;; ++successes) {
    KvCache cache(small_options());
    const Step first = {{cache.add(), 1}};
    const Step second = {
        {cache.add(), 1}, {cache.add(), 1}, {cache.add(), 1}, {first[0].sequence, 3}};
    cache.reserve(first);
    const RaggedBatch before = cache.batch(1);
    try {
      const FailingAllocations failing(successes);
      cache.reserve(second);
      EXPECT_GT(successes, 10);
      break;
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), ErrorCode::out_of_memory);
    }
    EXPECT_EQ(cache.length(first[0].sequence), 1);
    EXPECT_EQ(cache.pages_free(0), 7);
    EXPECT_TRUE(same_bits(cache.batch(1).page_table, before.page_table));
    EXPECT_TRUE(same_bits(cache.batch(1).q_starts, Indices{0, 1}));
  }
}

TEST(KvCache, AWarmCacheAllocatesNothing) {
  KvCacheOptions options = small_options();
  options.dtype = DType::i8;
  KvCache cache(options);
  const Tensor k = Tensor::zeros(DType::bf16, {3, 2, 8});
  const std::array<std::int64_t, 1> accepted = {1};
  const auto serve = [&] {
    const std::array<Append, 2> step = {{{cache.add(), 2}, {cache.add(), 1}}};
    for (int i = 0; i < 7; ++i) {
      cache.pages_needed(step, 0);
      cache.reserve(step);
      for (int layer = 0; layer < cache.layers(); ++layer) {
        cache.write(layer, k, k);
        cache.batch(cache.group_of(layer));
      }
      cache.keep(step[0].sequence, i, accepted);
      cache.release(cache.fork(step[1].sequence));
      cache.truncate(step[1].sequence, 1);
    }
    cache.release(step[1].sequence);
    cache.release(step[0].sequence);
  };
  serve();
  EXPECT_EQ(count_allocations(serve), 0);
}

TEST(KvCache, ItsOwnMemoryIsUntouchedUntilWritten) {
  KvCache cache({.groups = {{.layers = {0}, .pages = 1024}}, .kv_heads = 8, .qk_dim = 128});
  const Tensor& k = cache.layer(0).k;
  cache.reserve(Step{{cache.add(), 1}});
  EXPECT_EQ(resident_bytes(k), 0);
  const Tensor token = Tensor::zeros(DType::bf16, {1, 8, 128});
  cache.write(0, token, token);
  EXPECT_GT(resident_bytes(k), 0);
  EXPECT_LE(resident_bytes(k), 2 << 20);
}

TEST(KvCache, BadOptionsAreRefused) {
  const auto refused = [](const std::string& words, void (*change)(KvCacheOptions&),
                          ErrorCode code = ErrorCode::invalid_argument) {
    KvCacheOptions options = small_options();
    change(options);
    EXPECT_TRUE(fails_with(code, {words}, [&] { const KvCache cache(options); }));
  };
  refused("at least one group", [](auto& o) { o.groups.clear(); });
  refused("layer 0 is named twice", [](auto& o) { o.groups[0].layers = {0}; });
  refused("one is layer 3", [](auto& o) { o.groups[0].layers = {3}; });
  refused("number of pages must be positive", [](auto& o) { o.groups[0].pages = 0; });
  refused("window must be positive", [](auto& o) { o.groups[1].window = 0; });
  refused("page_size must be positive, but is -1", [](auto& o) { o.page_size = -1; });
  refused("not i32", [](auto& o) { o.dtype = DType::i32; });
  refused("v_dim is 9", [](auto& o) {
    o.latent = true;
    o.v_dim = 9;
  });
  refused("its memory has 100", [](auto& o) {
    static std::array<std::byte, 100> memory;
    o.memory = memory;
  });
  refused(
      "2^48", [](auto& o) { o.kv_heads = o.qk_dim = o.page_size = 1 << 30; },
      ErrorCode::limit_exceeded);
}

TEST(KvCache, BadCallsAreRefused) {
  KvCache cache(small_options());
  KvCache other(small_options());
  const Tensor k = Tensor::zeros(DType::f32, {1, 2, 8});
  const auto refused = [](const std::string& words, const std::function<void()>& call) {
    EXPECT_TRUE(is_refused({words}, call));
  };
  const SequenceId stale = cache.add();
  cache.release(stale);
  const SequenceId a = cache.add();
  for (const SequenceId id : {stale, other.add(), SequenceId{}, SequenceId{12345}}) {
    refused("unknown", [&] { cache.release(id); });
    refused("unknown", [&] { cache.fork(id); });
    refused("unknown", [&] { cache.reserve(Step{{a, 1}, {id, 1}}); });
  }
  refused("no current step", [&] { cache.write(0, k, k); });
  refused("twice", [&] { cache.reserve(Step{{a, 1}, {a, 1}}); });
  refused("-1 new tokens", [&] { cache.reserve(Step{{a, -1}}); });
  EXPECT_TRUE(fails_with(ErrorCode::limit_exceeded, {"limit"},
                         [&] { cache.reserve(Step{{a, INT64_MAX}}); }));

  cache.reserve(Step{{a, 12}});
  refused("[12, 2, 8]", [&] { cache.write(0, k, k); });
  cache.reserve(Step{{a, 1}});
  refused("no layer 3", [&] { cache.write(3, k, k); });
  refused("no group 2", [&] { cache.batch(2); });
  refused("first 14 tokens", [&] { cache.truncate(a, 14); });
  refused("token 7 of", [&] { cache.truncate(a, 11); });
  refused("those before 8 have left the window of group 1", [&] { cache.fork(a, 11); });
  refused("freed", [&] { cache.read(a, 0, 7, k); });
  refused("cannot read 1 tokens from 13", [&] { cache.read(a, 1, 13, k); });
  refused("ascend", [&] { cache.keep(a, 10, Indices{1, 1}); });
  refused("accepted[0] is 3", [&] { cache.keep(a, 10, Indices{3}); });
  refused("start at 14", [&] { cache.keep(a, 14, {}); });
  EXPECT_EQ(cache.batch(0).kv_lens.get({0}), 13);

  cache.fork(a);
  refused("no current step", [&] { cache.batch(0); });
  other = std::move(cache);
  EXPECT_EQ(other.length(a), 13);
}

}  // namespace
}  // namespace flexattn::test
