#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "dispatch/ragged_batch.h"
#include "dispatch/random_batch.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/pools.h"

namespace flexattn::test {
namespace {

// Enough keys that a request with few queries is split.
constexpr Int kLong = 5000;

void for_each_storage(const std::function<void(const Model&)>& test) {
  for (const DType storage : kStorageTypes) {
    SCOPED_TRACE(concat(storage, " storage"));
    test({.dtype = size_of(storage) == 1 ? DType::bf16 : storage, .storage = storage});
  }
}

// A decode, a prefill one token longer than a tile, a verification, a long decode and a chunk.
Batch mixed_batch(const Model& model, std::uint64_t seed = 0) {
  return {model,
          {{1, 70}, {65, 65}, {5, 300}, {1, kLong}, {129, 200}},
          {.score_mod = scores::alibi(model.heads),
           .mask_mod = masks::causal(),
           .sinks = random_tensor(DType::f32, {model.heads}, 1)},
          seed};
}

Lengths random_lengths(Random& random) {
  const Int few = random.between(1, random.pick({4, 16, 64}));
  const Int many = random.between(65, 150);
  return random.pick<Lengths>({{0, 0},
                               {0, few},
                               {few, few},
                               {many, many},
                               {many, many + few},
                               {1, few},
                               {1, 3 * many},
                               {few, few + many},
                               {few, few + random.between(0, 40)},
                               {1 + few % 3, random.between(500, kLong)}});
}

Batch random_batch(std::uint64_t seed, Random& random) {
  // Fifteen seeds in a row have every pair of types.
  Model model{.dtype = kDTypes[seed % 3], .storage = kStorageTypes.begin()[seed % 5]};
  const Int group = random.pick({1, 1, 2, 3, 4, 5, 8, 17});
  model.kv_heads = group > 4 ? 1 : random.between(1, 3);
  model.heads = group * model.kv_heads;
  model.qk_dim = random.pick({1, 7, 16, 33, 64, 80, 128});
  model.latent = random.one_in(5);
  model.v_dim =
      random.one_in(2) ? model.qk_dim : random.between(1, model.latent ? model.qk_dim : 70);
  std::vector<Lengths> lengths(random.between(1, model.heads > 6 ? 2 : 4));
  std::ranges::generate(lengths, [&] { return random_lengths(random); });
  Batch batch(model, lengths, {}, seed);
  add_random_options(batch, seed, random);
  return batch;
}

TEST(Ragged, RandomBatchesMatchDenseCopies) {
  const Int first = setting("FLEXATTN_TEST_SEED", 0);
  for (Int seed = first; seed < first + setting("FLEXATTN_TEST_PROBLEMS", 90); ++seed) {
    if (!takes_turn()) {
      continue;
    }
    Random random(seed);
    const Batch batch = random_batch(seed, random);
    EXPECT_TRUE(matches_reference(batch, random_placement(random))) << "seed " << seed;
  }
}

TEST(Ragged, TakesEveryNumberOfNewTokens) {
  std::vector<Lengths> lengths;
  for (Int tokens = 1; tokens <= 64; ++tokens) {
    lengths.push_back({tokens, tokens + tokens % 19});
  }
  EXPECT_TRUE(matches_reference(
      Batch({.heads = 3, .kv_heads = 1, .qk_dim = 8}, lengths, {.mask_mod = masks::causal()})));
}

// Heads are decoded in turn. Here they see the same keys, or each its own, with tiles left out.
TEST(Ragged, DecodesTheHeadsOfSmallPages) {
  Int round = 0;
  for (const DType storage : {DType::bf16, DType::i8}) {
    for (const char* mask : {"q >= kv", "(kv < 3) | (q - kv < 150)", "(kv // 90 + h) % 3 == 0"}) {
      const Batch batch({.storage = storage, .heads = 10, .kv_heads = 5}, {{1, 700}, {2, 129}},
                        {.mask_mod = MaskMod::parse(mask)});
      EXPECT_TRUE(matches_reference(batch, {.page_size = std::array{8, 24, 64, 32}[round++ % 4]}));
    }
  }
}

TEST(Ragged, TakesEmptyAndPackedBatches) {
  const AttentionOptions causal{.mask_mod = masks::causal()};
  for (const Int page_size : {0, 16}) {
    EXPECT_TRUE(matches_reference(Batch({}, {}), {page_size}));
    EXPECT_TRUE(matches_reference(Batch({}, {{0, 0}, {0, 9}}), {page_size}));
    EXPECT_TRUE(matches_reference(Batch({}, {{3, 3}, {0, 0}, {70, 70}, {1, 1}}), {page_size}));
    EXPECT_TRUE(matches_reference(Batch({}, {{2, 1}, {3, 0}, {90, 20}}, causal), {page_size}));
  }
}

TEST(Ragged, GivesKnownValuesForAWindowAndATree) {
  on_every_target([](DType dtype, const Execution& execution) {
    // With Q = 0 and V[j] = j, an output is the mean index of the visible keys.
    Batch batch({.dtype = dtype}, {{4, 8}}, {.mask_mod = masks::causal()});
    Sequence& sequence = batch.sequences[0];
    fill(sequence.q, 0);
    sequence.stored.v = tabulate(dtype, {8, 2, 16}, [](const Dims& index) { return index[0]; });
    batch.window = 2;
    for (const auto& [parents, means] :
         {std::pair<Ints, std::vector<double>>{{}, {3.5, 4.5, 5.5, 6.5}},
          {{-1, 0, 0, -1}, {3.5, 4.5, 5, 5}}}) {
      sequence.parents = parents;
      const Outputs outputs = Call(batch, {.page_size = 3}).run(execution);
      for (Int token = 0; token < 4; ++token) {
        EXPECT_TRUE(is_all(outputs.out.select(0, token), means[token], 1e-5)) << token;
      }
    }
  });
}

TEST(Ragged, IgnoresUnusedSlotsAndFreedPages) {
  for_each_storage([](const Model& model) {
    EXPECT_TRUE(matches_reference(Batch(model, {{64, 64}, {1, 64}}), {.page_size = 128}));
    EXPECT_TRUE(matches_reference(Batch(model, {{1, 1}, {1, 3}, {67, 67}}), {.page_size = 128}));
    Batch batch(model, {{1, 1000}, {7, 333}, {70, 200}});
    batch.window = 40;
    const Call call(batch);
    ASSERT_EQ(call.ragged.page_table.get({0, 59}), -1);
    EXPECT_TRUE(BatchOracle(batch).accepts_every_target(call));
  });
}

TEST(Ragged, KeepsANanQueryInItsRow) {
  const Batch batch({}, {{3, kLong}, {1, 9}});
  fill(batch.sequences[0].q.select(0, 1).select(0, 2), kNan);
  EXPECT_TRUE(matches_reference(batch));
}

// Each request has one key. Its score is one code of the key, and its output all those of the
// value.
TEST(Ragged, ReadsEveryQuantizedCodeExactly) {
  constexpr Int kCodes = 256;
  constexpr Int kDim = 48;
  for (const DType storage : {DType::i8, DType::fp8_e4m3}) {
    const Model model{.storage = storage, .heads = 1, .kv_heads = 1, .qk_dim = kDim};
    Batch batch(model, std::vector<Lengths>(kCodes, {1, 1}), {.scale = 1});
    for (Int code = 0; code < kCodes; ++code) {
      Sequence& sequence = batch.sequences[code];
      fill(sequence.q, 1);
      fill(sequence.stored.k, 0);
      fill(sequence.stored.k_scales, 1);
      fill(sequence.stored.v_scales, 1);
      static_cast<std::uint8_t*>(sequence.stored.k.mutable_data())[code % kDim] = code;
      auto* values = static_cast<std::uint8_t*>(sequence.stored.v.mutable_data());
      std::iota(values, values + kDim, static_cast<std::uint8_t>(code));
    }
    const Call call(batch);
    for (const Target& target : targets()) {
      const Outputs got = call.run(target.execution);
      for (Int code = 0; code < kCodes; ++code) {
        const KeyValues& stored = batch.sequences[code].stored;
        const double key = stored.k.get({0, 0, code % kDim});
        SCOPED_TRACE(concat(storage, " code ", code, " on ", target.name));
        EXPECT_TRUE(is_all(got.max_scores.select(0, code), key, 1e-6 * std::abs(key)));
        if (!std::isnan(key)) {
          EXPECT_TRUE(compare("out", got.out.slice(0, code, code + 1), stored.v,
                              [](Int /*element*/) { return 0.0; }));
        }
      }
    }
  }
}

TEST(Ragged, KeepsTheWeightsOfTinyQuantizedValues) {
  for (const DType storage : {DType::i8, DType::fp8_e4m3}) {
    const Batch batch({.storage = storage}, {{1, 100}}, {.scale = 0.02});
    fill(batch.sequences[0].stored.v, 96);
    fill(batch.sequences[0].stored.v_scales, 0x1p-126);
    const Call call(batch);
    for (const Target& target : cpu_targets()) {
      EXPECT_TRUE(is_all(call.run(target.execution).out, 96 * 0x1p-126, 0x1p-126)) << target.name;
    }
  }
}

TEST(Ragged, TakesLatentKeysOfRealSize) {
  for_each_storage([](Model model) {
    model = {model.dtype, model.storage, 16, 1, 576, 512, true};
    EXPECT_TRUE(matches_reference(Batch(model, {{1, 100}, {2, 33}}), {.page_size = 32}));
  });
}

TEST(Ragged, GuardsATableReadByPosition) {
  const Captured base(integers({kLong, 40}), "base");
  const Captured tree(tabulate(DType::boolean, {2, 6, 6},
                               [](const Dims& at) { return (at[0] + at[1] + at[2]) % 3 == 0; }),
                      "tree");
  const MaskMod mask =
      MaskMod::parse("(kv < base[b]) | tree[b, q - base[b], kv - base[b]]", {base, tree});
  EXPECT_TRUE(matches_reference(Batch({}, {{6, kLong + 6}, {6, 46}}, {.mask_mod = mask})));
}

TEST(Ragged, ReadsASharedPrefixOnlyWhenAsked) {
  for_each_storage([](const Model& model) {
    // Two prefixes, one of them shared to different depths, and a request that shares nothing.
    Batch batch(model, {{1, 1100}, {1, 700}, {3, 1030}, {1, 90}, {2, 1300}, {1, 650}},
                {.sinks = random_tensor(DType::f32, {model.heads}, 1)});
    batch.share(2, 0, 1024);
    batch.share(4, 0, 1090);
    batch.share(5, 1, 640);
    if (model.storage != DType::bf16) {
      batch.options.mask_mod = MaskMod::parse("(kv <= q) & ((kv + b + h) % 7 != 0)");
      batch.options.score_mod = ScoreMod::parse("score + 0.002 * (b + h) * (kv - q)");
    }
    for (Sequence& sequence : batch.sequences) {
      sequence.parents.assign(model.storage == DType::f16 ? sequence.q_len : 0, -1);
    }
    const BatchOracle oracle(batch);
    for (const bool share : {false, true}) {
      const Call call(batch, {.page_size = 32, .share_prefixes = share});
      EXPECT_TRUE(oracle.accepts_every_target(call));
      const std::string text = call.plan(targets()[0].execution).explain();
      EXPECT_EQ(text.find("shared") != std::string::npos, share) << text;
    }
  });
}

TEST(Ragged, GivesTheSameBitsForAnyThreadsMatesAndPlacement) {
  for_each_storage([](const Model& model) {
    const Batch batch = mixed_batch(model);
    const Call call(batch);
    const Call moved(batch, {.seed = 1});
    // Its pages lie past element 2^32.
    const Call far(batch, {.first_page = Int{1} << 23});
    for (const Target& target : targets()) {
      SCOPED_TRACE(target.name);
      Execution execution = target.execution;
      execution.threads = 1;
      const Outputs expected = call.run(execution);
      EXPECT_TRUE(same_bits(moved.run(execution), expected));
      EXPECT_TRUE(same_bits(far.run(execution), expected));
      Int begin = 0;
      for (const Sequence& sequence : batch.sequences) {
        Batch alone = batch;
        alone.sequences = {sequence};
        EXPECT_TRUE(
            same_bits(Call(alone).run(execution), expected.slice(0, begin, begin + sequence.q_len)))
            << sequence.q_len << " x " << sequence.kv_len;
        begin += sequence.q_len;
      }
      execution.threads = 3;
      EXPECT_TRUE(same_bits(call.run(execution), expected));
      SerialPool pool(64);
      execution.threads = 0;
      execution.pool = &pool;
      EXPECT_TRUE(same_bits(call.run(execution), expected));
    }
  });
}

TEST(Ragged, LetsTwoPoolsTakeHalfOfTheHeadsEach) {
  const Call whole(mixed_batch({.storage = DType::i8, .heads = 8, .kv_heads = 4}));
  for (const Target& target : targets()) {
    const Outputs outputs = whole.outputs();
    const auto run_half = [&](Int half) {
      Call call = whole;
      call.q = whole.q.slice(1, 4 * half, 4 * half + 4);
      for (const auto part : kStoredParts) {
        call.kv.*part = (whole.kv.*part).slice(1, 2 * half, 2 * half + 2);
      }
      call.options.sinks = whole.options.sinks.slice(0, 4 * half, 4 * half + 4);
      call.options.head_offset = 4 * half;
      SpawningPool pool(2);
      Execution execution = target.execution;
      execution.pool = &pool;
      EXPECT_NO_THROW(call.run(outputs.slice(1, 4 * half, 4 * half + 4), execution));
    };
    std::thread other(run_half, 1);
    run_half(0);
    other.join();
    EXPECT_TRUE(same_bits(outputs, whole.run(target.execution))) << target.name;
  }
}

TEST(Ragged, RunsOnePlanForEveryLayer) {
  const Captured slopes(Tensor::zeros(DType::f32, {4}));
  const Model model{.storage = DType::fp8_e4m3};
  Batch planned = mixed_batch(model);
  planned.options.score_mod = scores::alibi(slopes);
  const Binding binding{slopes, random_tensor(DType::f32, {4}, 2, 0.01)};
  Batch layer = mixed_batch(model, 1);
  layer.options.score_mod = scores::alibi(binding.values);
  layer.options.sinks = random_tensor(DType::f32, {4}, 3, 4);
  layer.options.scale = 0.1;
  const BatchOracle oracle(layer);
  const Call call(layer, {.layout = Layout::token_major});
  for (const Target& target : targets()) {
    const Call first(planned);
    const Plan plan = first.plan(target.execution);
    // The plan has its own copy of these.
    for (const Tensor& list :
         {first.ragged.q_starts, first.ragged.kv_lens, first.ragged.page_table}) {
      poison(list);
    }
    const Outputs outputs = call.outputs();
    plan.run(call.q, call.kv, outputs.out,
             {.scale = layer.options.scale,
              .sinks = layer.options.sinks,
              .lse = outputs.lse,
              .max_scores = outputs.max_scores,
              .captures = {&binding, 1}});
    EXPECT_TRUE(oracle.accepts(outputs)) << target.name;
  }
}

TEST(Ragged, AllocatesNothingOnceWarm) {
  Batch windowed = mixed_batch({.storage = DType::i8});
  windowed.window = 50;
  Batch drafts({}, {{2, 1100}, {2, 1050}}, {.mask_mod = masks::padding(integers({1100, 900}))});
  drafts.share(1, 0, 1024);
  drafts.sequences[0].parents = drafts.sequences[1].parents = {-1, -1};
  const Call steps[] = {Call(mixed_batch({})), Call(windowed),
                        Call(drafts, {.share_prefixes = true}),
                        Call(mixed_batch({}), {.page_size = 0})};
  for (const Target& target : cpu_targets()) {
    Plan plan;
    std::vector<std::byte> workspace;
    for (const bool warm : {false, true}) {
      for (const Call& call : steps) {
        AttentionOptions options = call.options;
        options.execution = target.execution;
        const Outputs outputs = call.outputs();
        const Int planning =
            count_allocations([&] { plan.replan(call.q, call.kv, call.ragged, options); });
        workspace.assign(plan.workspace_bytes(), std::byte{0xFF});
        const RunOptions with{
            .lse = outputs.lse, .max_scores = outputs.max_scores, .workspace = workspace};
        const Int running =
            count_allocations([&] { plan.run(call.q, call.kv, outputs.out, with); });
        if (warm) {
          SCOPED_TRACE(plan.explain());
          EXPECT_EQ(planning, 0);
          EXPECT_TRUE(running == 0 || !never_allocates(target.execution)) << running;
          EXPECT_TRUE(same_bits(outputs, call.run(target.execution)));
        }
      }
    }
  }
}

TEST(Ragged, RefusesBadInputBeforeWriting) {
  const Batch batch({.storage = DType::i8}, {{2, 20}, {3, 40}});
  const auto blocks = [](Int length) {
    return BlockMask::create(masks::causal(), {.q_len = length, .kv_len = length});
  };
  const auto refused = [&](const std::vector<std::string>& words,
                           const std::function<void(Call&)>& spoil, Int page_size = 16) {
    for (const Target& target : {targets()[0], reference()}) {
      Call call(batch, {page_size});
      const Outputs outputs = call.outputs();
      spoil(call);
      EXPECT_TRUE(is_refused(words, [&] { call.run(outputs, target.execution); })) << words[0];
      EXPECT_TRUE(outputs.untouched()) << words[0];
    }
  };
  const auto list = [](Tensor RaggedBatch::* field, const Ints& values) {
    return [=](Call& c) { c.ragged.*field = integers(values); };
  };
  refused({"q_starts", "not defined"}, [](Call& c) { c.ragged.q_starts = {}; });
  refused({"q_starts", "f32"}, [](Call& c) { c.ragged.q_starts = std::vector<float>{0, 2, 5}; });
  refused({"q_starts", "empty"}, list(&RaggedBatch::q_starts, {}));
  refused({"q_starts", "1"}, list(&RaggedBatch::q_starts, {1, 2, 5}));
  refused({"q_starts", "5", "6"}, list(&RaggedBatch::q_starts, {0, 2, 6}));
  refused({"q_starts", "7"}, list(&RaggedBatch::q_starts, {0, 7, 5}));
  refused({"kv_lens", "-4"}, list(&RaggedBatch::kv_lens, {20, -4}));
  refused({"kv_lens", "49"}, list(&RaggedBatch::kv_lens, {20, 49}));
  refused({"kv_lens", "[2]", "[1]"}, list(&RaggedBatch::kv_lens, {20}));
  refused({"page_table", "-1"}, list(&RaggedBatch::kv_lens, {33, 40}));
  refused({"page_table[1, 2]", "6"}, [](Call& c) { c.ragged.page_table.set({1, 2}, 6); });
  refused({"page_table", "[1, 3]"},
          [](Call& c) { c.ragged.page_table = c.ragged.page_table.slice(0, 0, 1); });
  refused({"kv_starts"}, list(&RaggedBatch::kv_starts, {0, 20, 60}));
  refused({"kv_starts", "60", "61"}, list(&RaggedBatch::kv_starts, {0, 20, 61}), 0);
  refused({"kv_starts", "-3"}, list(&RaggedBatch::kv_starts, {0, -3, 60}), 0);
  refused({"kv_lens"}, list(&RaggedBatch::kv_lens, {20, 40}), 0);
  refused({"parents[3]", "1"}, list(&RaggedBatch::parents, {-1, 0, -1, 1, 0}));
  refused({"parents[0]", "-2"}, list(&RaggedBatch::parents, {-2, 0, -1, 0, 0}));
  refused({"positions", "[5]", "[2]"}, list(&RaggedBatch::positions, {0, 1}));
  refused({"window", "0"}, [](Call& c) { c.ragged.window = 0; });
  refused({"q", "[1, 5, 4, 16]"}, [](Call& c) { c.q = c.q.unsqueeze(0); });
  refused({"3 heads", "2"}, [](Call& c) { c.q = c.q.slice(1, 0, 3); });
  refused({"head size", "[5, 4, 8]"}, [](Call& c) { c.q = c.q.slice(2, 0, 8); });
  refused({"[6, 2, 16, 16]", "[5, 2, 16, 16]"}, [](Call& c) { c.kv.v = c.kv.v.slice(0, 0, 5); });
  refused({"v_scales", "i8", "bf16"}, [](Call& c) {
    c.kv = {c.kv.k.to(DType::bf16), c.kv.v.to(DType::bf16), {}, c.kv.v_scales};
  });
  refused({"k", "u8"}, [](Call& c) { c.kv.k = c.kv.k.to(DType::u8); });
  refused({"v_scales", "not defined"}, [](Call& c) { c.kv.v_scales = {}; });
  refused({"k_scales", "[6, 2, 8]"}, [](Call& c) { c.kv.k_scales = c.kv.k_scales.slice(2, 0, 8); });
  refused({"k_scales", "f16"}, [](Call& c) { c.kv.k = c.kv.v = c.kv.k.to(DType::f16); });
  refused({"out", "[5, 4, 8]"}, [](Call& c) { c.kv.v = c.kv.v.slice(3, 0, 8); });
  refused({"sinks", "[4]", "[2]"}, [](Call& c) { c.options.sinks = std::vector<float>(2); });
  refused({"q_offset"}, [](Call& c) { c.options.q_offset = 0; });
  refused({"q_offsets"}, [](Call& c) { c.options.q_offsets = integers({0, 0}); });
  refused({"kv_offset"}, [](Call& c) { c.options.kv_offset = 0; });
  refused({"kv_lens"}, [](Call& c) { c.options.kv_lens = c.ragged.kv_lens; });
  refused({"39 x 39", "40"}, [&](Call& c) { c.options.block_mask = blocks(39); });
  refused({"block mask", "parents"}, [&](Call& c) {
    c.options.block_mask = blocks(40);
    c.ragged.parents = integers({-1, 0, -1, 0, 0});
  });

  const Call call(batch);
  const Outputs outputs = call.outputs();
  const Plan plan = call.plan({});
  KeyValues other = call.kv;
  other.k = other.k.slice(0, 0, 5);
  EXPECT_TRUE(is_refused({"k", "[5, 2, 16, 16]"}, [&] { plan.run(call.q, other, outputs.out); }));
  EXPECT_TRUE(is_refused({"ragged"}, [&] { plan.run(call.q, call.kv.k, call.kv.v, outputs.out); }));
  EXPECT_TRUE(is_refused({"out overlaps q"}, [&] { plan.run(call.q, call.kv, call.q); }));
  const Tensor scales = call.kv.v_scales.select(1, 0).slice(0, 0, 5).slice(1, 0, 4);
  EXPECT_TRUE(is_refused({"lse overlaps v_scales"},
                         [&] { plan.run(call.q, call.kv, outputs.out, {.lse = scales}); }));
  EXPECT_TRUE(outputs.untouched());
}

}  // namespace
}  // namespace flexattn::test
