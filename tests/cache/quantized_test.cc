// Caches of every stored type: keys with offsets, and sequences that are saved and restored.

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/scalar.h"
#include "flexattn/kv_cache.h"
#include "support/errors.h"
#include "support/oracle.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

constexpr std::array kQuantized = {DType::i8, DType::fp8_e4m3, DType::q8_0, DType::q4_0};
constexpr Int kDim = 64;

KvCacheOptions options_for(DType dtype) {
  return {.groups = {{.layers = {0}, .pages = 64}},
          .kv_heads = 2,
          .qk_dim = kDim,
          .dtype = dtype,
          .page_size = 16};
}

// [tokens, kv_heads, kDim], unit normal, and `offset` more or less in a few channels.
Tensor tokens(Int count, std::uint64_t seed, double offset = 0) {
  const Tensor normal = random_tensor(DType::f32, {count, 2, kDim}, seed);
  return tabulate(DType::f32, normal.sizes(), [&](const Dims& at) {
    return normal.get(at) + (at[2] % 16 == 3 + at[1] ? (at[2] < 32 ? offset : -0.8 * offset) : 0);
  });
}

void append(KvCache& cache, SequenceId id, const Tensor& k, const Tensor& v, Int chunk = 1000) {
  for (Int at = 0; at < k.size(0); at += chunk) {
    const Int end = std::min(at + chunk, k.size(0));
    const Append step[] = {{id, end - at}};
    cache.reserve(step);
    for (int layer = 0; layer < cache.layers(); ++layer) {
      cache.write(layer, k.slice(0, at, end),
                  cache.options().latent ? Tensor() : v.slice(0, at, end));
    }
  }
}

KeyValues read(const KvCache& cache, SequenceId id, int layer = 0) {
  const Int begin = cache.first_held(id, cache.group_of(layer));
  const auto rows = [&](const Tensor& pages) {
    return Tensor::empty(DType::f32, {cache.length(id) - begin, 2, pages.size(3)});
  };
  KeyValues kv{rows(cache.layer(layer).k), rows(cache.layer(layer).v)};
  cache.read(id, layer, begin, kv.k, kv.v);
  return kv;
}

double rms_error(const Tensor& actual, const Tensor& expected) {
  const Tensor a = actual.to(DType::f64);
  const Tensor b = expected.to(DType::f64);
  double sum = 0;
  for (Int i = 0; i < a.numel(); ++i) {
    sum += std::pow(a.data_as<double>()[i] - b.data_as<double>()[i], 2);
  }
  return std::sqrt(sum / static_cast<double>(a.numel()));
}

double stored_error(const KvCacheOptions& options, const Tensor& k, Int chunk) {
  KvCache cache(options);
  const SequenceId id = cache.add();
  append(cache, id, k, k, chunk);
  return rms_error(read(cache, id).k, k);
}

// The last step's tokens are the queries of one sequence.
void expect_attention_over_what_it_holds(const KvCache& cache, SequenceId id, DType dtype,
                                         Int q_len, const AttentionOptions& options) {
  const KeyValues held = read(cache, id);
  Problem wide(DType::f32, {1, 4, 2, q_len, cache.length(id), kDim, held.v.size(2)}, options);
  const Tensor q = wide.q.to(dtype);
  wide.q.copy_from(q);
  wide.k = as_dense(held.k);
  wide.v = as_dense(held.v);
  wide.options.q_offset = cache.length(id) - q_len;
  wide.score_size.for_any_input = true;
  const Oracle oracle(wide, dtype, cache.layer(0).k.dtype(), cache.layer(0).v.dtype());
  for (const Target& target : with_reference(cpu_targets())) {
    const Outputs outputs(wide);
    AttentionOptions own = options;
    own.lse = as_ragged(outputs.lse);
    own.max_scores = as_ragged(outputs.max_scores);
    own.execution = target.execution;
    attention(as_ragged(q), cache.layer(0), as_ragged(outputs.out), cache.batch(0), own);
    EXPECT_TRUE(oracle.accepts(outputs)) << concat(target.name, ", ", dtype, " over ",
                                                   cache.options().dtype, ", ", q_len, " queries");
  }
}

TEST(Offsets, DoNotSpoilTheKeys) {
  for (const DType dtype : kQuantized) {
    KvCacheOptions options = options_for(dtype);
    const double plain = stored_error(options, tokens(100, 1), 100);
    for (const Int chunk : {100, 7, 1}) {
      EXPECT_LT(stored_error(options, tokens(100, 1, 100), chunk), 1.3 * plain)
          << concat(dtype, " by ", chunk);
    }
    options.center_keys = false;
    EXPECT_GT(stored_error(options, tokens(100, 1, 100), 100), 10 * plain) << to_string(dtype);
  }
}

TEST(Offsets, AnOddFirstKeyMisleadsNoLaterOne) {
  for (const DType dtype : kQuantized) {
    const double plain = stored_error(options_for(dtype), tokens(100, 1), 100);
    for (const double offset : {0, 100}) {
      for (const Int chunk : {100, 1}) {
        KvCache cache(options_for(dtype));
        const SequenceId id = cache.add();
        const Tensor k = tokens(100, 1, offset);
        k.slice(0, 0, 1).copy_from(tokens(1, 2));
        k.set({0, 0, 9}, 500);
        append(cache, id, k, k, chunk);
        EXPECT_LT(rms_error(read(cache, id).k.slice(0, 1, 100), k.slice(0, 1, 100)), 1.3 * plain)
            << concat(dtype, " by ", chunk, ", offset ", offset);
      }
    }
  }
}

TEST(Offsets, OrdinaryKeysAreStoredAsTheyCome) {
  for (const Int chunk : {1, 5, 16}) {
    KvCache cache(options_for(DType::q8_0));
    const SequenceId id = cache.add();
    const Tensor k = tokens(320, 3);
    append(cache, id, k, k, chunk);
    const Tensor raw = cache.layer(0).k.slice(0, 0, 20).transpose(1, 2).to(DType::f32);
    EXPECT_TRUE(same_bits(raw.view(k.sizes()), k.to(DType::q8_0).to(DType::f32))) << chunk;
  }
}

// Mods, sinks and the lse see the whole scores, with keys that have different offsets or none.
TEST(Offsets, AttentionPutsThemBack) {
  const AttentionOptions options{
      .score_mod = ScoreMod::parse("90 * tanh(score / 90) + (kv - q) / 16"),
      .mask_mod = MaskMod::parse("q >= kv"),
      .sinks = random_tensor(DType::f32, {4}, 9, 10)};
  for (const DType dtype : kQuantized) {
    for (const bool latent : {false, true}) {
      KvCacheOptions made = options_for(dtype);
      made.latent = latent;
      made.v_dim = 32;
      made.v_dtype = latent ? dtype : DType::q8_0;
      KvCache cache(made);
      const SequenceId id = cache.add();
      std::uint64_t seed = 0;
      for (const auto& [count, offset] :
           {std::pair<Int, double>(9, 0), {70, 30}, {1, 30}, {70, -25}, {3, 0}}) {
        ++seed;
        append(cache, id, tokens(count, seed, offset), tokens(count, seed + 50).slice(2, 0, 32));
        expect_attention_over_what_it_holds(cache, id, kDTypes[(seed + 1) % 2], count, options);
        expect_attention_over_what_it_holds(cache, id, DType::bf16, count, {});
      }
    }
  }
}

TEST(Offsets, FollowForksKeptBranchesAndSlicesOfHeads) {
  KvCache cache(options_for(DType::i8));
  const SequenceId parent = cache.add();
  const Tensor k = tokens(40, 1, 100);
  append(cache, parent, k, k);
  const SequenceId child = cache.fork(parent, 21);
  cache.release(parent);
  // A new sequence takes the parent's place, with other offsets.
  const SequenceId other = cache.add();
  append(cache, other, tokens(20, 2, -70), tokens(20, 2));
  const Tensor more = tokens(20, 3, 100);
  append(cache, child, more, more);
  const Int accepted[] = {2, 18};
  cache.keep(child, 21, accepted);
  const Tensor held = read(cache, child).k;
  EXPECT_LT(rms_error(held.slice(0, 0, 21), k.slice(0, 0, 21)), 0.01);
  EXPECT_LT(rms_error(held.slice(0, 21, 23), more.slice(0, 2, 19, 16)), 0.01);
  EXPECT_LT(rms_error(read(cache, other).k, tokens(20, 2, -70)), 0.01);

  const Append step[] = {{child, 1}};
  cache.reserve(step);
  const Tensor last = tokens(1, 4, 100);
  for (Int head = 0; head < 2; ++head) {
    KeyValues part = cache.layer(0);
    for (Tensor* tensor : {&part.k, &part.v, &part.k_scales, &part.v_scales}) {
      *tensor = tensor->slice(1, head, head + 1);
    }
    write_slots(part, cache.slots(0), last.slice(1, head, head + 1), last.slice(1, head, head + 1));
  }
  EXPECT_LT(rms_error(read(cache, child).k.slice(0, 23, 24), last), 0.01);
  expect_attention_over_what_it_holds(cache, child, DType::bf16, 1, {});
}

TEST(Offsets, AreNotHandedToTheNextSequence) {
  const auto stored_after = [](double earlier_offset) {
    KvCache cache(options_for(DType::i8));
    const SequenceId first = cache.add();
    append(cache, first, tokens(20, 1, earlier_offset), tokens(20, 1));
    cache.release(first);
    const SequenceId second = cache.add();
    append(cache, second, tokens(20, 2, 100), tokens(20, 2));
    return read(cache, second).k;
  };
  EXPECT_TRUE(same_bits(stored_after(0), stored_after(99)));
}

std::vector<std::byte> save(const KvCache& cache, SequenceId id) {
  std::vector<std::byte> bytes(cache.saved_bytes(id));
  cache.save(id, bytes);
  return bytes;
}

TEST(Offsets, AKeyDependsNeitherOnLaterOnesNorOnTheSteps) {
  for (const DType dtype : kQuantized) {
    const auto first_keys = [&](double last, Int chunk) {
      KvCache cache(options_for(dtype));
      const SequenceId id = cache.add();
      const Tensor k = tokens(49, 1, 100);
      k.set({48, 0, 1}, last);
      append(cache, id, k, k, chunk);
      return read(cache, id).k.slice(0, 0, 48);
    };
    for (const auto& [last, chunk] :
         {std::pair<double, Int>(kNan, 49), {1e4, 49}, {0.5, 7}, {0, 1}}) {
      EXPECT_TRUE(same_bits(first_keys(last, chunk), first_keys(0, 49)))
          << concat(dtype, " ", last);
    }
  }
}

TEST(Offsets, GoWithTheTokensThatTheyCameFrom) {
  const Tensor odd = tokens(3, 7);
  for (Int i = 0; i < 3; ++i) {
    odd.set({i, 0, 10 + i}, 50);
  }
  const Tensor start = tokens(2, 8);
  const Tensor rest = tokens(40, 9, 100);
  const auto saved_after = [&](const std::function<SequenceId(KvCache&, SequenceId)>& drop) {
    KvCache cache(options_for(DType::i8));
    SequenceId id = cache.add();
    append(cache, id, start, start);
    if (drop) {
      append(cache, id, odd, odd);
      id = drop(cache, id);
    }
    std::vector<std::byte> bytes = save(cache, id);
    append(cache, id, rest, rest);
    return std::pair(bytes, save(cache, id));
  };
  const auto expected = saved_after(nullptr);
  EXPECT_EQ(saved_after([](KvCache& cache, SequenceId id) {
              cache.cancel();
              return id;
            }),
            expected);
  EXPECT_EQ(saved_after([](KvCache& cache, SequenceId id) {
              cache.truncate(id, 2);
              return id;
            }),
            expected);
  EXPECT_EQ(saved_after([](KvCache& cache, SequenceId id) {
              cache.keep(id, 2, {});
              return id;
            }),
            expected);
  EXPECT_EQ(saved_after([](KvCache& cache, SequenceId id) { return cache.fork(id, 2); }), expected);

  // A fork keeps those that its parent drops, and a moved token its own.
  KvCache cache(options_for(DType::i8));
  const SequenceId parent = cache.add();
  append(cache, parent, odd, odd);
  const SequenceId child = cache.fork(parent);
  const Int accepted[] = {2};
  cache.keep(parent, 0, accepted);
  append(cache, parent, rest, rest);
  EXPECT_LT(rms_error(read(cache, parent).k.slice(0, 0, 1), odd.slice(0, 2, 3)), 0.01);
  cache.truncate(parent, 0);
  append(cache, parent, rest, rest);
  EXPECT_LT(rms_error(read(cache, child).k, odd), 0.01);
  EXPECT_LT(rms_error(read(cache, parent).k, rest), 0.01);
}

TEST(Offsets, ACallThatWouldMissThemIsRefused) {
  KvCache cache(options_for(DType::q8_0));
  const SequenceId parent = cache.add();
  append(cache, parent, tokens(16, 1), tokens(16, 2));
  append(cache, cache.fork(parent), tokens(16, 3, 100), tokens(16, 4));
  const KeyValues& pages = cache.layer(0);
  const Tensor q = tokens(16, 5);
  const Tensor out = tokens(16, 6);
  RaggedBatch batch = cache.batch(0);
  const auto page = [&](Int column) { return static_cast<Int>(batch.page_table.get({0, column})); };
  batch.page_table = integers({page(1), page(0)}).view({1, 2});
  EXPECT_TRUE(is_refused({"keep the order"}, [&] { attention(q, pages, out, batch); }));
  EXPECT_TRUE(is_refused({"center_keys"}, [&] {
    attention(as_dense(q), pages.k.slice(0, 0, 1), pages.v.slice(0, 0, 1), as_dense(out));
  }));
}

TEST(Saving, ANewCacheReadsARestoredSequenceWithItsOffsets) {
  for (const DType dtype : kQuantized) {
    KvCache cache(options_for(dtype));
    const SequenceId id = cache.add();
    append(cache, id, tokens(20, 1, 100), tokens(20, 2));
    KvCache other(options_for(dtype));
    EXPECT_TRUE(same_bits(read(other, other.restore(save(cache, id))).k, read(cache, id).k));
  }
}

KvCacheOptions with_a_window(DType dtype) {
  KvCacheOptions options = options_for(dtype);
  options.groups = {{.layers = {0, 2}, .pages = 12}, {.layers = {1}, .pages = 12, .window = 20}};
  options.v_dtype = DType::q4_0;
  return options;
}

TEST(Saving, ARestoredSequenceHasTheSameBitsAndGoesOnAlike) {
  for (const DType dtype : {DType::bf16, DType::i8, DType::fp8_e4m3, DType::q8_0}) {
    for (const Int length : {0, 16, 75}) {
      KvCache cache(with_a_window(dtype));
      const SequenceId id = cache.add();
      append(cache, id, tokens(length, 1, 100), tokens(length, 2), 10);
      KvCache other(with_a_window(dtype));
      append(other, other.add(), tokens(33, 3, -50), tokens(33, 4));
      const std::vector<std::byte> bytes = save(cache, id);
      const SequenceId back = other.restore(bytes);
      EXPECT_EQ(save(other, back), bytes);
      append(cache, id, tokens(9, 5, 100), tokens(9, 6));
      append(other, back, tokens(9, 5, 100), tokens(9, 6));
      for (int layer = 0; layer < 3; ++layer) {
        EXPECT_TRUE(same_bits(read(other, back, layer).k, read(cache, id, layer).k));
        EXPECT_TRUE(same_bits(read(other, back, layer).v, read(cache, id, layer).v));
      }
      expect_attention_over_what_it_holds(other, back, DType::bf16, 9, {});
    }
  }
}

TEST(Saving, BadBytesAndAFullCacheChangeNothing) {
  KvCache cache(with_a_window(DType::i8));
  const SequenceId id = cache.add();
  append(cache, id, tokens(100, 1, 100), tokens(100, 2), 10);
  const std::vector<std::byte> bytes = save(cache, id);
  const Int free = cache.pages_free(0);
  EXPECT_TRUE(fails_with(ErrorCode::cache_full, {"group 0"}, [&] { cache.restore(bytes); }));
  EXPECT_TRUE(is_refused({"not a sequence"}, [&] { cache.restore(std::span(bytes).subspan(1)); }));
  EXPECT_TRUE(is_refused({"cut short"}, [&] { cache.restore(std::span(bytes).first(50)); }));
  EXPECT_TRUE(is_refused({"bytes of tokens"},
                         [&] { cache.restore(std::span(bytes).first(bytes.size() - 1)); }));
  EXPECT_TRUE(is_refused({"dtype"}, [&] { KvCache(with_a_window(DType::q8_0)).restore(bytes); }));
  std::vector<std::byte> small(10);
  EXPECT_TRUE(is_refused({"10"}, [&] { cache.save(id, small); }));
  EXPECT_EQ(cache.pages_free(0), free);
  EXPECT_EQ(save(cache, id), bytes);

  // Whatever a word of the header is changed to, the cache stays whole.
  cache.release(id);
  for (std::size_t at = 0; at < 200; at += 8) {
    for (const Int word : {Int{-1}, Int{0}, Int{3}, Int{1} << 40}) {
      std::vector<std::byte> changed = bytes;
      std::memcpy(&changed[at], &word, sizeof(word));
      try {
        cache.release(cache.restore(changed));
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ErrorCode::invalid_argument);
      }
      ASSERT_EQ(cache.pages_free(0) + cache.pages_free(1), 24);
    }
  }
}

TEST(Saving, NeverTakesAnotherSequencesTokensAlong) {
  KvCache cache(options_for(DType::q8_0));
  const SequenceId first = cache.add();
  append(cache, first, tokens(16, 1), tokens(16, 2));
  cache.release(first);
  const Append step[] = {{cache.add(), 4}};
  cache.reserve(step);
  EXPECT_TRUE(is_refused({"never written", "layer 0"}, [&] { save(cache, step[0].sequence); }));
  EXPECT_TRUE(is_refused({"never written"}, [&] { read(cache, step[0].sequence); }));
}

TEST(BlockCache, AHeadSizeMustBeWholeBlocks) {
  KvCacheOptions options = options_for(DType::bf16);
  options.v_dim = 80;
  options.v_dtype = DType::q4_0;
  EXPECT_TRUE(is_refused({"q4_0", "multiple of 32", "80"}, [&] { KvCache{options}; }));
}

}  // namespace
}  // namespace flexattn::test
