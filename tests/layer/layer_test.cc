#include "flexattn/layer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numbers>
#include <numeric>

#include "io/scratch_folder.h"
#include "layer/layer_model.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/oracle.h"
#include "support/pools.h"

namespace flexattn::test {
namespace {

constexpr DType kF32 = DType::f32;
constexpr double kF32Limit = 1e-5;

// A layer rounds Q, K, V, the softmax weights, attention's output and its own.
double layer_limit(DType dtype) {
  return dtype == kF32 ? kF32Limit : dtype == DType::bf16 ? 1.6e-2 : 2e-3;
}
// A step rounds once.
double step_limit(DType dtype) {
  return dtype == kF32 ? 0x1p-21 : dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
}

Model family(int index, DType dtype = kF32, std::uint64_t seed = 0) {
  return model_families().at(index).with_weights(dtype, seed);
}

Table some(const Table& rows, std::int64_t begin, std::int64_t end) {
  return {rows.begin() + begin, rows.begin() + end};
}

Tensor uncached(const AttentionLayer& layer, const Tensor& x, const Execution& execution = {}) {
  Tensor out = poisoned(x.dtype(), x.sizes());
  layer.forward(x, {.batch = {.q_starts = integers({0, x.size(0)})}}, out,
                {.execution = execution});
  return out;
}

// Runs the sequences `x` through a cache. A step gives each one's number of new tokens.
std::vector<Tensor> serve(const AttentionLayer& layer, KvCache cache, const std::vector<Tensor>& x,
                          const std::vector<std::vector<std::int64_t>>& steps,
                          const Execution& execution = {}) {
  std::vector<Tensor> outputs;
  std::vector<Append> appends;
  for (const Tensor& sequence : x) {
    outputs.push_back(poisoned(sequence.dtype(), sequence.sizes()));
    appends.push_back({cache.add()});
  }
  for (const std::vector<std::int64_t>& step : steps) {
    const Dims sizes = {std::reduce(step.begin(), step.end()), x[0].size(1)};
    const Tensor packed = poisoned(x[0].dtype(), sizes, Layout::padded);
    const auto exchange = [&](bool gather) {
      for (std::int64_t r = 0, begin = 0; r < std::ssize(x); begin += step[r++]) {
        const std::int64_t end = cache.length(appends[r].sequence);
        const Tensor own = (gather ? x : outputs)[r].slice(0, end - step[r], end);
        const Tensor rows = packed.slice(0, begin, begin + step[r]);
        gather ? rows.copy_from(own) : own.copy_from(rows);
      }
    };
    for (std::size_t r = 0; r < x.size(); ++r) {
      appends[r].tokens = step[r];
    }
    cache.reserve(appends);
    exchange(true);
    layer.forward(packed, LayerStep::of(cache, 0), packed, {.execution = execution});
    exchange(false);
  }
  return outputs;
}

TEST(LayerSteps, MatchFloat64InEveryLayout) {
  const Tensor positions = integers({0, 1, -7, 123'456'789}, DType::i64);
  std::size_t turn = 0;
  for (const Isa isa : system_info().isas) {
    for (const DType dtype : kDTypes) {
      for (const std::int64_t dim : {2, 7, 18, 64, 80}) {
        for (const bool variant : {false, true}) {
          SCOPED_TRACE(testing::Message() << to_string(isa) << " " << to_string(dtype) << " " << dim
                                          << " " << variant);
          const Layout layout = kLayouts.begin()[++turn % kLayouts.size()];
          const Tensor x = guarded_copy(random_tensor(dtype, {4, 3, dim}, turn), dtype, layout);
          const DType out_dtype = turn % 3 == 0 ? kF32 : dtype;
          const Tensor out = poisoned(out_dtype, x.sizes(), kLayouts.begin()[turn / 2 % 8]);
          const Tensor weight = random_tensor(dtype, {variant ? 3 * dim : dim}, 1);
          const RmsNorm norm{.eps = 0.01, .one_plus_weight = turn % 4 < 2};
          const Rotary turns{rotary_frequencies(dim == 80 ? 22 : dim / 2 * 2),
                             variant ? RotaryLayout::interleaved : RotaryLayout::half_split, 1.25};
          Table normed = rows_of(x);
          Table rotated = normed;
          for (std::int64_t token = 0; token < 4; ++token) {
            normalize(normed[token], values_of(weight), norm);
            rotate(rotated[token], dim, std::llround(positions.get({token})), turns);
          }
          rms_norm(x, weight, out, norm, {.max_isa = isa});
          EXPECT_TRUE(is_near(out, normed, step_limit(out_dtype)));
          rotary(x, positions, x, turns, {.max_isa = isa});
          EXPECT_TRUE(is_near(x, rotated, step_limit(dtype)));
        }
      }
    }
  }
}

TEST(LayerSteps, GiveKnownValues) {
  const Tensor x = Tensor(std::vector<float>{3, 4, 0, 0}).view({1, 4});
  rms_norm(x, {}, x, {.eps = 0});
  EXPECT_TRUE(is_near(x, {{1.2, 1.6, 0, 0}}, 1e-6));
  EXPECT_EQ(values_of(rotary_frequencies(4, 16)), (Values{1, 0.25}));
  const Tensor quarter = std::vector<double>{std::numbers::pi / 2};
  rotary(x, integers({4'000'001}), x, {quarter});
  EXPECT_TRUE(is_near(x, {{-1.6, 1.2, 0, 0}}, 1e-6));
}

TEST(LayerSteps, RefuseBadInput) {
  const Tensor x = random_tensor(kF32, {2, 3, 8}, 0);
  const Tensor out = poisoned(kF32, x.sizes());
  const Tensor at = integers({0, 1});
  const Rotary turns{rotary_frequencies(8)};
  EXPECT_TRUE(is_refused({"[8] or [24]", "[2]"}, [&] { rms_norm(x, at.to(kF32), out); }));
  EXPECT_TRUE(is_refused({"eps", "-1"}, [&] { rms_norm(x, {}, out, {.eps = -1}); }));
  EXPECT_TRUE(is_refused({"x", "i32"}, [&] { rms_norm(x.to(DType::i32), {}, out); }));
  EXPECT_TRUE(is_refused({"[2, 3, 8]", "[3, 8]"}, [&] { rms_norm(x, {}, out.select(0, 0)); }));
  EXPECT_TRUE(
      is_refused({"overlaps x"}, [&] { rms_norm(x.slice(1, 0, 2), {}, x.slice(1, 1, 3)); }));
  EXPECT_TRUE(is_refused({"positions", "[2]"}, [&] { rotary(x, integers({0}), out, turns); }));
  EXPECT_TRUE(is_refused({"frequencies"}, [&] { rotary(x, at, out, {}); }));
  EXPECT_TRUE(is_refused({"5 frequencies"}, [&] { rotary(x, at, out, {rotary_frequencies(10)}); }));
  EXPECT_TRUE(is_refused({"frequencies[0]"}, [&] { rotary(x, at, out, {std::vector{kNan}}); }));
  EXPECT_TRUE(is_refused({"even", "7"}, [] { rotary_frequencies(7); }));
  EXPECT_TRUE(is_poisoned(out));
}

TEST(Layer, MatchesFloat64InEachFamily) {
  for (const Model& unweighted : model_families()) {
    for (const DType dtype : kDTypes) {
      const Model model = unweighted.with_weights(dtype);
      const std::vector<Tensor> x = {random_tensor(dtype, {40, model.width}, 1),
                                     random_tensor(dtype, {77, model.width}, 2)};
      const Table want[] = {model.evaluate(rows_of(x[0])), model.evaluate(rows_of(x[1]))};
      for (const Isa isa : system_info().isas) {
        SCOPED_TRACE(testing::Message()
                     << model.name << " " << to_string(dtype) << " " << to_string(isa));
        const Execution execution{.max_isa = isa};
        const AttentionLayer layer = model.layer(execution);
        const std::vector<Tensor> out = serve(
            layer, model.cache(dtype), x, {{37, 5}, {1, 70}, {0, 0}, {1, 1}, {1, 1}}, execution);
        EXPECT_TRUE(is_near(out[0], want[0], layer_limit(dtype)));
        EXPECT_TRUE(is_near(out[1], want[1], layer_limit(dtype)));
        EXPECT_TRUE(is_near(uncached(layer, x[1], execution), want[1], layer_limit(dtype)));
      }
    }
  }
}

TEST(Layer, TakesItsWindowFromTheCacheAndAnyStorage) {
  Model model = family(2);
  model.window = 9;
  const Tensor x = random_tensor(kF32, {31, model.width}, 1);
  for (const auto& [storage, limit] : {std::pair(kF32, kF32Limit), {DType::i8, 4e-2}}) {
    const auto out =
        serve(model.layer(), model.cache(storage, {{{0}, 3, 9}}), {x}, {{20}, {1}, {9}, {1}});
    EXPECT_TRUE(is_near(out[0], model.evaluate(rows_of(x)), limit));
  }
}

TEST(Layer, BitsDependOnNeitherThreadsNorBatchMates) {
  const Model model = family(2, DType::bf16);
  const AttentionLayer layer = model.layer();
  const Tensor x = random_tensor(DType::bf16, {31, model.width}, 1);
  const Tensor mate = random_tensor(DType::bf16, {600, model.width}, 2);
  const auto run = [&](const std::vector<Tensor>& sequences, const auto& steps, Execution where) {
    return serve(layer, model.cache(DType::bf16, {{{0}, 80}}), sequences, steps, where);
  };
  using Steps = std::vector<std::vector<std::int64_t>>;
  SpawningPool pool(3);
  const auto together = run({mate, x}, Steps{{530, 30}, {70, 1}}, {.pool = &pool});
  EXPECT_EQ(rows_of(together[0]), rows_of(run({mate}, Steps{{530}, {70}}, {.threads = 1})[0]));
  EXPECT_EQ(rows_of(together[1]), rows_of(run({x}, Steps{{30}, {1}}, {.threads = 1})[0]));
}

TEST(Layer, WritesTheCallersPages) {
  const Model model = family(1);
  const AttentionLayer layer = model.layer();
  const Tensor x = random_tensor(kF32, {7, model.width}, 1);
  const Table want = model.evaluate(rows_of(x), 100'000);
  const Tensor out = poisoned(kF32, x.sizes(), Layout::transposed);
  const auto pages = [] { return poisoned(kF32, {5, 1, 4, 20}, Layout::token_major); };
  LayerStep step{.batch = {.q_starts = integers({0, 6}),
                           .kv_lens = integers({6}),
                           .page_table = integers({3, 1}).view({1, 2})},
                 .pages = {pages(), pages()},
                 .rotary_positions = integers({0, 100'000, 200'000, 300'000, 400'000, 500'000})};
  layer.forward(x.slice(0, 0, 6), step, out.slice(0, 0, 6));
  // The first of these two tokens is stored already.
  step.batch.q_starts = integers({0, 2});
  step.batch.kv_lens = integers({7});
  step.slots = integers({-1, 6});
  step.rotary_positions = integers({500'000, 600'000});
  layer.forward(x.slice(0, 5, 7), step, out.slice(0, 5, 7));
  EXPECT_TRUE(is_near(out, want, kF32Limit));
  for (const std::int64_t unused : {0, 2, 4}) {
    EXPECT_TRUE(is_poisoned(step.pages.k.select(0, unused)));
  }
}

TEST(Layer, PlacesATreesTokensByDepth) {
  const Model model = family(0);
  const AttentionLayer layer = model.layer();
  const Tensor x = random_tensor(kF32, {9, model.width}, 1);
  const Tensor out = poisoned(kF32, x.sizes());
  KvCache cache = model.cache(kF32);
  Append append{cache.add(), 5};
  cache.reserve({&append, 1});
  layer.forward(x.slice(0, 0, 5), LayerStep::of(cache, 0), out.slice(0, 0, 5));
  append.tokens = 4;
  cache.reserve({&append, 1});
  LayerStep step = LayerStep::of(cache, 0);
  step.batch.parents = integers({-1, 0, 0, 2});
  layer.forward(x.slice(0, 5, 9), step, out.slice(0, 5, 9));

  Table branch = rows_of(x);
  EXPECT_TRUE(is_near(out.slice(0, 0, 7), model.evaluate(some(branch, 0, 7)), kF32Limit));
  branch.erase(branch.begin() + 6);
  EXPECT_TRUE(is_near(out.slice(0, 7, 9), some(model.evaluate(branch), 6, 8), kF32Limit));
}

TEST(Layer, IsItsStepsInOrder) {
  Model model = family(3);
  model.biases = model.sinks = true;
  model = model.with_weights(kF32);
  const AttentionLayer layer = model.layer();
  const Tensor x = random_tensor(kF32, {5, model.width}, 1);
  const RaggedBatch batch{.q_starts = integers({0, 2, 5})};
  const auto [q, k, v] = layer.project_qkv(x, poisoned(kF32, {5, 144}));
  rms_norm(q, layer.weights().q_norm, q, layer.config().norm);
  rms_norm(k, layer.weights().k_norm, k, layer.config().norm);
  for (const Tensor& heads : {q, k}) {
    rotary(heads, integers({0, 1, 0, 1, 2}), heads, layer.config().rotary);
  }
  const Tensor attended = poisoned(kF32, q.sizes());
  attention(q, {k, v}, attended, batch, layer.attention_options());
  const Tensor out = poisoned(kF32, x.sizes());
  layer.project_output(attended, out, {.residual = x});

  Table want = model.evaluate(some(rows_of(x), 2, 5));
  for (std::int64_t token = 0; token < 3; ++token) {
    std::ranges::transform(want[token], rows_of(x)[token + 2], want[token].begin(), std::plus());
  }
  layer.forward(x, {.batch = batch}, x, {.residual = x});
  EXPECT_TRUE(is_near(x.slice(0, 2, 5), want, kF32Limit));
  EXPECT_EQ(rows_of(out), rows_of(x));
}

TEST(LayerPlan, ServesLayersWithTheirOwnTablesAndAllocatesNothing) {
  const Execution execution{.threads = 2, .gemm = GemmProvider::builtin};
  std::vector<Model> models = {family(4, kF32, 1), family(4, kF32, 2)};
  std::vector<AttentionLayer> layers;
  for (Model& model : models) {
    const Tensor slopes = random_tensor(kF32, {8}, layers.size(), 0.2);
    model.config.score_mod = scores::alibi(Captured(slopes, "slopes_with_a_rather_long_name"));
    model.config.scale = layers.empty() ? std::optional(0.2) : std::nullopt;
    model.score = [slopes](double score, std::int64_t h, std::int64_t q, std::int64_t kv) {
      return score + slopes.get({h}) * static_cast<double>(kv - q);
    };
    layers.push_back(model.layer(execution));
  }
  KvCache cache = models[0].cache(kF32, {{{0, 1}, 8}});
  const Append append{cache.add(), 20};
  cache.reserve({&append, 1});
  const Tensor x = random_tensor(kF32, {20, 40}, 1);
  const Tensor out = poisoned(kF32, x.sizes());
  LayerPlan plan(layers[0], x, LayerStep::of(cache, 0), execution);
  const Tensor memory = poisoned(DType::u8, {static_cast<std::int64_t>(plan.workspace_bytes())});
  const LayerRunOptions options{
      .workspace = {static_cast<std::byte*>(memory.mutable_data()), plan.workspace_bytes()}};
  const std::function<void()> step = [&] {
    plan.replan(layers[0], x, LayerStep::of(cache, 0), execution);
    plan.run(layers[0], x, cache, 0, out, options);
    plan.run(layers[1], out, cache, 1, out, options);
  };
  step();  // Starts the threads.
  EXPECT_EQ(count_allocations(step), 0);
  EXPECT_TRUE(is_near(out, models[1].evaluate(models[0].evaluate(rows_of(x))), kF32Limit));

  cache.reserve({&append, 1});
  EXPECT_TRUE(is_refused({"current step"}, [&] { plan.run(layers[0], x, cache, 0, out); }));
}

TEST(LayerPlan, ChecksEverythingBeforeItWrites) {
  const Model model = family(1);
  struct Call {
    AttentionLayer layer;
    Tensor x = random_tensor(kF32, {2, 40}, 1);
    Tensor out = poisoned(kF32, {2, 40});
    LayerStep step = {.batch = {.q_starts = integers({0, 2}),
                                .kv_lens = integers({2}),
                                .page_table = integers({1}).view({1, 1})},
                      .pages = {poisoned(kF32, {2, 1, 4, 20}), poisoned(kF32, {2, 1, 4, 20})}};
    LayerRunOptions options = {};
  };
  const auto changed = [&](const std::function<void(LayerConfig&)>& change) {
    LayerConfig config = model.config;
    change(config);
    return AttentionLayer(config, model.layer().weights());
  };
  std::vector<std::byte> little(100);
  using Fault = std::pair<std::string, std::function<void(Call&)>>;
  const std::vector<Fault> in_planning = {
      {"not defined", [](Call& c) { c.layer = {}; }},
      {"[tokens, 40]", [](Call& c) { c.x = c.x.slice(1, 0, 39); }},
      {"q_starts", [](Call& c) { c.step.batch.q_starts = integers({0, 3}); }},
      {"2 new tokens", [](Call& c) { c.step.batch.kv_lens = integers({1}); }},
      {"page_table[0, 0] is 2", [](Call& c) { c.step.batch.page_table.set({0, 0}, 2); }},
      {"needs a page_table", [](Call& c) { c.step.batch.page_table = {}; }},
      {"without pages", [](Call& c) { c.step.pages = {}; }},
      {"page_size, 20]", [](Call& c) { c.step.pages.v = c.step.pages.v.slice(3, 0, 8); }},
      {"slots[1] is 8", [](Call& c) { c.step.slots = integers({4, 8}); }},
      {"the slot 4", [](Call& c) { c.step.slots = integers({4, 4}); }},
      {"rotary_positions", [](Call& c) { c.step.rotary_positions = integers({0}); }},
  };
  const std::vector<Fault> in_running = {
      {"6/2 heads of 16", [](Call& c) { c.layer = family(0).layer(); }},
      {"mask", [&](Call& c) { c.layer = changed([](auto& l) { l.mask_mod = ~l.mask_mod; }); }},
      {"score mod",
       [&](Call& c) { c.layer = changed([](auto& l) { l.score_mod = scores::softcap(9); }); }},
      {"2 tokens of f32", [](Call& c) { c.x = c.x.to(DType::bf16); }},
      {"with pages", [](Call& c) { c.step.pages = {}; }},
      {"pages.v must be f32", [](Call& c) { c.step.pages.v = c.step.pages.v.to(DType::f16); }},
      {"k_scales", [](Call& c) { c.step.pages.k_scales = poisoned(kF32, {2, 1, 4}); }},
      {"overlaps pages.v", [](Call& c) { c.step.pages.v = c.step.pages.k; }},
      {"overlaps pages.k", [](Call& c) { c.out = c.step.pages.k.view({4, 40}).slice(0, 0, 2); }},
      {"[2, 40]", [](Call& c) { c.out = c.out.slice(0, 0, 1); }},
      {"const", [](Call& c) { c.out = Tensor(c.out.data(), kF32, {2, 40}); }},
      {"residual", [](Call& c) { c.options.residual = c.x.slice(0, 0, 1); }},
      {"same view", [](Call& c) { c.options.residual = c.out.view({40, 2}).transpose(0, 1); }},
      {"100 bytes", [&](Call& c) { c.options.workspace = little; }},
  };
  for (const auto* faults : {&in_planning, &in_running}) {
    for (const Fault& fault : *faults) {
      const Call good{model.layer()};
      Call bad = good;
      fault.second(bad);
      const Call& planned = faults == &in_planning ? bad : good;
      EXPECT_TRUE(is_refused({fault.first}, [&] {
        LayerPlan(planned.layer, planned.x, planned.step)
            .run(bad.layer, bad.x, bad.step.pages, bad.out, bad.options);
      }));
      EXPECT_TRUE(is_poisoned(good.out) && is_poisoned(good.step.pages.k) &&
                  is_poisoned(good.step.pages.v))
          << fault.first;
    }
  }
  EXPECT_TRUE(is_refused({"empty"}, [] { LayerPlan().workspace_bytes(); }));
  EXPECT_TRUE(is_refused({"no multiple"}, [&] { changed([](auto& l) { l.kv_heads = 3; }); }));
  EXPECT_TRUE(is_refused({"80", "120"}, [&] { changed([](auto& l) { l.kv_heads = 2; }); }));
  EXPECT_TRUE(is_refused({"scale"}, [&] { changed([](auto& l) { l.scale = kInf; }); }));
}

// Deals the tensors out to two files, each of which also has one of another layer.
std::vector<SafetensorsFile> save_shards(const std::map<std::string, Tensor>& tensors) {
  const ScratchFolder folder;
  std::map<std::string, Tensor> shards[] = {{{"l.10.sinks", integers({1})}},
                                            {{"l.2.sinks", integers({1})}}};
  for (std::size_t turn = 0; const auto& [name, tensor] : tensors) {
    shards[turn++ % 2]["l.1." + name] = tensor;
  }
  save_safetensors(folder.path("a"), shards[0]);
  save_safetensors(folder.path("b"), shards[1]);
  return {SafetensorsFile::open(folder.path("a")), SafetensorsFile::open(folder.path("b"))};
}

TEST(LayerLoad, ReadsShardsFusedWeightsAndOtherNames) {
  Model model = family(4);
  model.tensors.erase("k_proj.bias");
  const Tensor x = random_tensor(kF32, {5, model.width}, 1);
  const Table want = model.evaluate(rows_of(x));
  const auto load = [&](const auto& tensors, const LayerLoadOptions& options) {
    return uncached(AttentionLayer::load(save_shards(tensors), "l.1.", model.config, options), x);
  };
  EXPECT_TRUE(is_near(load(model.tensors, {}), want, kF32Limit));
  EXPECT_TRUE(is_near(load(model.tensors, {.freeze = {.dtype = DType::i8}}), want, 3e-2));

  const AttentionLayer layer = model.layer();
  const std::map<std::string, Tensor> fused = {{"c_attn.weight", layer.weights().qkv.unpack()},
                                               {"c_attn.bias", layer.weights().qkv_bias},
                                               {"dense.weight", model.tensors["o_proj.weight"]},
                                               {"dense.bias", model.tensors["o_proj.bias"]},
                                               {"s", model.tensors["sinks"]},
                                               {"other", integers({1})}};
  const LayerNames names{.qkv = "c_attn", .output = "dense", .sinks = "s"};
  EXPECT_TRUE(is_near(load(fused, {.names = names, .ignore_unused = true}), want, kF32Limit));
}

TEST(LayerLoad, FreezesInAStore) {
  const Model model = family(4);
  const Tensor x = random_tensor(kF32, {5, model.width}, 1);
  Constants constants = model.store("l.");
  constants.set("l.mask", masks::causal());
  const auto matches = [&](const Model& weighted) {
    const AttentionLayer layer = AttentionLayer::load(constants, "l.", model.config);
    return is_near(uncached(layer, x), weighted.evaluate(rows_of(x)), kF32Limit);
  };
  EXPECT_TRUE(matches(model));
  EXPECT_EQ(constants.kind("l.k_proj.weight"), ConstantKind::pruned);
  EXPECT_TRUE(is_refused({"pruned"}, [&] { constants.tensor("l.o_proj.weight"); }));
  EXPECT_TRUE(matches(model));

  const Model newer = family(4, kF32, 1);
  constants.set("l.k_proj.weight", newer.tensors.at("k_proj.weight"));
  EXPECT_TRUE(is_refused({"'l.k_proj.weight' was replaced"}, [&] { matches(model); }));
  for (const auto& [name, tensor] : newer.tensors) {
    constants.set("l." + name, tensor);
  }
  // Packing fails here, and the store still has its weight.
  EXPECT_TRUE(is_refused({"i32"}, [&] {
    AttentionLayer::load(constants, "l.", model.config, {.freeze = {.dtype = DType::i32}});
  }));
  EXPECT_TRUE(constants.contains("l.qkv_proj.weight"));
  EXPECT_TRUE(matches(newer));
}

TEST(LayerLoad, UsesAFrozenWeightWhoseOriginalsWereKept) {
  for (const DType stored : {kF32, DType::i8}) {
    const Model model = family(2);
    Constants constants = model.store("l.");
    FreezeRequest request{"l.qkv_proj.weight",
                          {"l.q_proj.weight", "l.k_proj.weight", "l.v_proj.weight"}};
    std::vector<Tensor> held;
    std::int64_t features = 0;
    for (const std::string& name : request.parts) {
      held.push_back(constants.tensor(name).to(stored));
      constants.set(name, held.back());
      features += held.back().size(0);
    }
    if (stored == DType::i8) {
      request.scales = "scales";
      constants.set("scales", random_tensor(kF32, {features}, 1));
    }
    constants.freeze({&request, 1}, {.dtype = DType::i8});
    const Tensor values = constants.weight(request.name).unpack();
    const FrozenWeight used = AttentionLayer::load(constants, "l.", model.config).weights().qkv;
    EXPECT_EQ(used.dtype(), DType::i8);
    EXPECT_TRUE(same_bits(used.unpack(), values));
  }
}

TEST(LayerLoad, NamesTheTensorAtFault) {
  const Model good = family(2);
  const std::vector<std::tuple<std::string, Tensor, std::string>> faults = {
      {"v_proj.weight", {}, "no tensor"},
      {"k_norm.weight", {}, "no tensor"},
      {"k_proj.weight", Tensor::zeros(kF32, {64, 41}), "[64, 40], but has [64, 41]"},
      {"o_proj.weight", Tensor::zeros(kF32, {128, 40}), "[any, 128]"},
      {"q_proj.weight", Tensor::zeros(DType::i8, {128, 40}), "must be f32, bf16 or f16"},
      {"q_proj.bias", Tensor::zeros(kF32, {40}), "[128]"},
      {"q_norm.weight", Tensor::zeros(kF32, {4, 32}), "[32] or [128]"},
      {"q_norm.bias", Tensor::zeros(kF32, {32}), "ignore_unused"}};
  for (const auto& [name, tensor, words] : faults) {
    Model model = good;
    model.tensors[name] = tensor;
    std::erase_if(model.tensors, [](const auto& entry) { return !entry.second.defined(); });
    Constants constants = model.store("l.1.");
    EXPECT_TRUE(is_refused({"'l.1." + name + "'", words}, [&] {
      AttentionLayer::load(save_shards(model.tensors), "l.1.", model.config);
    }));
    EXPECT_TRUE(is_refused({"'l.1." + name + "'", words},
                           [&] { AttentionLayer::load(constants, "l.1.", model.config); }));
    EXPECT_EQ(constants.kind("l.1.k_proj.weight"), ConstantKind::tensor);
  }
  std::vector<SafetensorsFile> files = save_shards(good.tensors);
  EXPECT_TRUE(is_refused({"'l.3.'"}, [&] { AttentionLayer::load(files[0], "l.3.", good.config); }));
  files.push_back(files[0]);
  EXPECT_TRUE(is_refused({"in both"}, [&] { AttentionLayer::load(files, "l.1.", good.config); }));
}

}  // namespace
}  // namespace flexattn::test
