#pragma once

// Each operation of the C++ API that allocates, in scenarios for `fail_in_turn`.

#include <algorithm>
#include <map>

#include "io/scratch_folder.h"
#include "stress/trial.h"

namespace flexattn::test::scenarios {

// On the heap, which is much quicker than guard pages. Each value is a multiple of 1/8.
inline Tensor values(const Dims& sizes, int seed = 0, DType dtype = DType::f32) {
  const Tensor tensor = Tensor::empty(DType::f32, sizes);
  for (float& value : std::span(tensor.data_as<float>(), tensor.numel())) {
    seed = (seed * 75 + 74) % 65537;
    value = static_cast<float>(seed % 17 - 8) / 8;
  }
  return dtype == DType::f32 ? tensor : tensor.to(dtype);
}

inline Tensor list(std::vector<std::int64_t> entries) { return {std::move(entries)}; }

inline std::string blocks_of(const BlockMask& mask) {
  const BlockIndices indices = mask.to_indices();
  return to_string(mask.mask_mod()) +
         bytes_of({indices.kv_num_blocks, indices.kv_indices, indices.full_kv_num_blocks,
                   indices.full_kv_indices});
}

// The library's own kernels allocate nothing once they have begun to write. The others do.
inline void watch_outputs(Trial& trial, const Tensor& out, const Tensor& other) {
  if (never_allocates(trial.execution) && trial.execution.backend != Backend::reference) {
    trial.watch([=] { return bytes_of({out, other}); });
  }
}

inline void tensors(Trial& trial) {
  const Tensor source = values({3, 40});
  const Tensor copy = trial([&] { return Tensor::zeros(DType::bf16, {40, 3}); });
  trial([&] { copy.copy_from(source.transpose(0, 1)); });
  trial.record({copy, trial([&] { return source.to(DType::f16); })});
  const Tensor square = trial([&] { return Tensor::empty(DType::f32, {3, 3}); });
  square.copy_from(source.slice(1, 0, 3));
  trial.watch([&] { return bytes_of({square}); });
  trial([&] { square.copy_from(square.transpose(0, 1)); });
  trial.record({square});
  trial.record(trial([&] { return to_string(Dims{100'000, 200'000, 300'000}); }));
  trial.record(trial([&] { return system_info(); }).version);
}

inline void traced_mods(Trial& trial) {
  const Tensor table = values({2, 9});
  const Captured bias = trial([&] { return Captured(table, "bias"); });
  const Captured rows(table, "a_name_too_long_for_a_short_string");
  const ScoreMod score = trial([&] {
    return ScoreMod([&](auto s, auto b, auto h, auto q, auto kv) {
      return where(q > kv, tanh(s), s + bias(h, kv % 9)) * dot(rows(h), rows(b));
    });
  });
  const MaskMod mask = trial(
      [&] { return MaskMod([&](auto /*b*/, auto h, auto q, auto kv) { return q - kv < 4 + h; }); });
  trial.record(to_string(trial([&] { return compose(score, score); })));
  trial.record(to_string(trial([&] { return (mask & ~mask) | mask; })));
  trial.record(trial([&] { return score.captures(); }).back().name());
}

inline void parsed_mods(Trial& trial) {
  const std::vector<Captured> tables = {Captured(list({0, 0, 1}), "document_of_each_token"),
                                        Captured(values({2}), "slopes")};
  const MaskMod mask = trial(
      [&] { return MaskMod::parse("(q >= kv) & (document_of_each_token[q] == kv // 2)", tables); });
  const ScoreMod score =
      trial([&] { return ScoreMod::parse("tanh(score / 2.5) + slopes[h] * (kv - q)", tables); });
  trial.record(trial([&] { return to_string(mask); }));
  trial.record(trial([&] { return to_string(score); }));
  trial.record(trial([&] { return mask.captures(); })[0].name());
  trial.refused(ErrorCode::bad_expression, [&] { MaskMod::parse("q >= unknown", tables); });
}

// One scenario for each, as a scenario's time grows with the square of its allocations.
template <int kIndex>
void ready_made_mod(Trial& trial) {
  const Tensor ids = list({0, 1});
  const Tensor table = values({2, 3});
  const Tensor visible = table.to(DType::boolean);
  const std::function<MaskMod()> mask_makers[] = {
      [&] { return masks::causal() & masks::sliding_window(3); },
      [&] { return masks::window(1, 2) & masks::chunked(3) & masks::dilated(2); },
      [&] { return masks::prefix_lm(3) & masks::prefix_lm(ids); },
      [&] { return masks::document(ids) & masks::padding(ids) & masks::dense(visible); },
      [&] { return masks::neighborhood_2d({4, 4, 3, 3}); }};
  const std::function<ScoreMod()> score_makers[] = {
      [&] { return scores::alibi(3); }, [&] { return scores::alibi(table.select(0, 0)); },
      [&] { return compose(scores::softcap(3), scores::relative_position()); },
      [&] { return scores::bias_table(table); }, [&] { return scores::dense_bias(table); }};
  trial.record(to_string(trial(mask_makers[kIndex])));
  trial.record(to_string(trial(score_makers[kIndex])));
}

inline void block_masks(Trial& trial) {
  const MaskMod mod = masks::document(values({64}).to(DType::i32)) & masks::causal();
  const MaskMod other = masks::padding(list({40}));
  const BlockMaskOptions options{1, 2, 64, 64, 16, 16, trial.execution};
  const BlockMask mask = trial([&] { return BlockMask::create(mod, options); });
  const BlockIndices indices = trial([&] { return mask.to_indices(); });
  trial.record({indices.q_indices, indices.full_q_indices});
  trial.record(blocks_of(trial([&] { return BlockMask::from_indices(indices, mod, options); })));
  trial.record(blocks_of(trial([&] { return mask.slice(1, 3); })));
  trial.record(blocks_of(trial([&] { return mask.with_mask_mod(other); })));
  trial.record(blocks_of(trial([&] { return mask.with_live_mask_mod(other); })));
  trial.record(concat(trial([&] { return mask.sparsity(); })));
  trial([&] { return mask.bytes(); });
}

struct Dense {
  Dense(const Trial& trial, std::int64_t q_len, std::int64_t kv_len)
      : q(values({1, 2, q_len, 4}, 1)), k(values({1, 1, kv_len, 4}, 2)), out(values(q.sizes())) {
    options.lse = values({1, 2, q_len});
    options.execution = trial.execution;
  }

  Tensor q;
  Tensor k;
  Tensor out;
  Captured gate{values({7}), "gate"};
  AttentionOptions options{.score_mod = ScoreMod::parse("score + gate[kv % 7]", {gate}),
                           .sinks = values({2})};
};

inline void dense_attention(Trial& trial) {
  const bool is_slow = trial.execution.backend == Backend::reference;
  Dense call(trial, is_slow ? 2 : 66, is_slow ? 3 : 20);
  watch_outputs(trial, call.out, call.options.lse);
  call.options.mask_mod = masks::document(values({66}).to(DType::i32));
  trial([&] { attention(call.q, call.k, call.k, call.out, call.options); });
  trial.record({call.out, call.options.lse});
  call.options.mask_mod = MaskMod::parse("gate[kv + 5] > 0", {call.gate});
  trial.watch([] { return std::string(); });
  trial.refused(ErrorCode::mod_fault,
                [&] { attention(call.q, call.k, call.k, call.out, call.options); });
}

inline void plans(Trial& trial) {
  Dense call(trial, 1, 2100);
  watch_outputs(trial, call.out, call.options.lse);
  const Tensor few = call.k.slice(2, 0, 9);
  Plan plan = trial([&] { return Plan(call.q, few, few, call.options); });
  call.options.block_mask = BlockMask::create(masks::dilated(2), {.q_len = 1, .kv_len = 2100});
  trial([&] { plan.replan(call.q, call.k, call.k, call.options); });
  const Binding binding{call.gate, values({7}, 5)};
  trial([&] { plan.run(call.q, call.k, call.k, call.out, {.captures = {&binding, 1}}); });
  trial.record({call.out, call.options.lse});
  trial.record(trial([&] { return plan.explain(); }));
  trial.refused(ErrorCode::invalid_argument, [&] { plan.run(call.q, few, few, call.out); });
}

inline void ragged_attention(Trial& trial) {
  const Tensor q = values({4, 2, 4}, 1);
  const Tensor pages = values({3, 1, 128, 4}, 2);
  const KeyValues kv{pages, pages};
  const Tensor out = values(q.sizes());
  RaggedBatch batch{.q_starts = list({0, 1, 4}),
                    .kv_lens = list({130, 140}),
                    .page_table = list({2, 0, 2, 1}).view({2, 2}),
                    .parents = list({-1, -1, 0, 0}),
                    .share_prefixes = true};
  const AttentionOptions options{
      .mask_mod = masks::causal(), .lse = values({4, 2}), .execution = trial.execution};
  watch_outputs(trial, out, options.lse);
  trial([&] { attention(q, kv, out, batch, options); });
  trial.record({out, options.lse});

  batch = {.q_starts = batch.q_starts, .window = 2, .positions = list({5, 1, 2, 2})};
  const Plan plan = trial([&] { return Plan(q, KeyValues{q, q}, batch, options); });
  trial([&] { plan.run(q, KeyValues{q, q}, out); });
  trial.record({out, options.lse});
}

inline void gradients(Trial& trial) {
  const bool is_slow = trial.execution.backend == Backend::reference;
  Dense call(trial, is_slow ? 2 : 9, is_slow ? 3 : 200);
  // It cuts a tile into as many segments as there can be.
  call.options.mask_mod = MaskMod::parse("kv % 16 < 2");
  call.options.score_mod = ScoreMod::parse("score + gate[(q - kv) % 7]", {call.gate});
  attention(call.q, call.k, call.k, call.out, call.options);
  const Gradients wanted{.out = values(call.q.sizes(), 7),
                         .q = values(call.q.sizes()),
                         .k = values(call.k.sizes()),
                         .v = values(call.k.sizes()),
                         .sinks = values({2}),
                         .captures = {{call.gate, values({7})}}};
  const auto all = [&] {
    return bytes_of({wanted.q, wanted.k, wanted.v, wanted.sinks, wanted.captures[0].gradient});
  };
  if (!is_slow) {
    trial.watch(all);
  }
  trial([&] { attention_backward(call.q, call.k, call.k, call.out, wanted, call.options); });
  trial.record(all());
}

inline void ragged_gradients(Trial& trial) {
  const Tensor q = values({5, 2, 4}, 1);
  const Tensor out = values(q.sizes());
  const RaggedBatch batch{.q_starts = list({0, 2, 5})};
  const AttentionOptions options{.lse = values({5, 2}), .execution = trial.execution};
  attention(q, KeyValues{q, q}, out, batch, options);
  const Gradients wanted{.out = q, .q = values(q.sizes()), .v = values(q.sizes())};
  watch_outputs(trial, wanted.q, wanted.v);
  trial([&] { attention_backward(q, KeyValues{q, q}, out, batch, wanted, options); });
  trial.record({wanted.q, wanted.v});

  const AttentionState parts[] = {{out, options.lse}, {q, values({5, 2}, 3)}};
  trial([&] { merge_states(parts, wanted.q, {.execution = trial.execution}); });
  trial.record({wanted.q});
  trial.refused(ErrorCode::invalid_argument, [&] { merge_states(parts, options.lse); });
}

inline void cache(Trial& trial) {
  const KvCacheOptions options{.groups = {{{0}, 12}, {{1}, 12, 6}},
                               .kv_heads = 1,
                               .qk_dim = 4,
                               .dtype = DType::i8,
                               .page_size = 4};
  trial.record(concat(trial([&] { return KvCache::bytes_needed(options); })));
  KvCache cache = trial([&] { return KvCache(options); });
  std::vector<SequenceId> ids;
  bool in_step = false;
  const auto state = [&] {
    std::string text;
    for (int group = 0; group < 2; ++group) {
      const KeyValues& pages = cache.layer(group);
      text += concat(cache.pages_free(group), bytes_of({pages.k, pages.v, pages.k_scales}));
      for (const SequenceId id : ids) {
        text += concat(cache.length(id), " ", cache.first_held(id, group), " ");
      }
      if (in_step) {
        const RaggedBatch batch = cache.batch(group);
        text += bytes_of({batch.q_starts, batch.kv_lens, batch.page_table, cache.slots(group)});
      }
    }
    return text;
  };
  trial.watch(state);
  const auto step = [&](const std::vector<Append>& appends, std::int64_t tokens) {
    trial.record(concat(trial([&] { return cache.pages_needed(appends, 1); })));
    trial([&] { cache.reserve(appends); });
    in_step = true;
    const Tensor k = values({tokens, 1, 4}, static_cast<int>(tokens));
    for (int layer = 0; layer < 2; ++layer) {
      trial([&] { cache.write(layer, k, k, trial.execution); });
    }
    trial([&] { return cache.batch(0); });
    trial.record(state());
  };

  ids.push_back(trial([&] { return cache.add(); }));
  step({{ids[0], 10}}, 10);
  ids.push_back(trial([&] { return cache.fork(ids[0]); }));
  in_step = false;
  step({{ids[0], 1}, {ids[1], 13}}, 14);
  const Append too_many{ids[0], 100};
  trial.refused(ErrorCode::cache_full, [&] { cache.reserve({&too_many, 1}); });
  const Append taken_back{ids[0], 3};
  trial([&] { cache.reserve({&taken_back, 1}); });
  in_step = false;
  trial([&] { cache.cancel(); });
  ids.push_back(trial([&] { return cache.fork(ids[1], 22); }));
  const std::int64_t accepted[] = {1, 3};
  trial([&] { cache.keep(ids[1], 18, accepted); });
  trial([&] { cache.truncate(ids[2], 21); });
  const Tensor k = values({20, 1, 4});
  trial([&] { cache.read(ids[1], 0, 0, k, {}, trial.execution); });
  trial.record(bytes_of({k}) + state());
  trial([&] { cache.release(ids[2]); });
  ids.pop_back();

  const Tensor slots = list({47, 3, 44});
  trial([&] {
    write_slots(cache.layer(0), slots, k.slice(0, 0, 3), k.slice(0, 3, 6), trial.execution);
  });
  trial([&] { read_slots(cache.layer(0), slots, k.slice(0, 9, 12), {}, trial.execution); });
  trial.record(bytes_of({k}) + state());
}

inline void saving(Trial& trial) {
  const ScratchFolder folder;
  const std::string path = folder.write("a_file_with_a_long_name", "what was there");
  trial.watch(
      [&] { return concat(folder.names().size(), folder.read("a_file_with_a_long_name")); });
  const std::map<std::string, Tensor> tensors = {{"a", values({3, 2}).transpose(0, 1)},
                                                 {"a_tensor_with_a_long_name", list({1})}};
  const SafetensorsMetadata metadata = {{"format", "more than a short string holds"}};
  trial([&] { save_safetensors(path, tensors, metadata); });
  trial.record(folder.read("a_file_with_a_long_name"));
}

// A layer of two heads of size 4, in a file that is written once.
inline const std::string& checkpoint() {
  static const ScratchFolder kFolder;
  static const std::string kPath = [] {
    std::map<std::string, Tensor> tensors = {{"sinks", values({2})},
                                             {"q_norm.weight", values({4})}};
    for (const char* name : {"q_proj", "k_proj", "v_proj", "o_proj"}) {
      tensors[concat(name, ".weight")] = values({8, 8}, static_cast<int>(tensors.size()));
    }
    tensors["k_norm.weight"] = values({4}, 1);
    tensors["o_proj.bias"] = values({8});
    save_safetensors(kFolder.path("layer"), tensors, {{"format", "pt"}});
    return kFolder.path("layer");
  }();
  return kPath;
}

inline void reading(Trial& trial) {
  const std::string& path = checkpoint();
  const SafetensorsFile file = trial([&] { return SafetensorsFile::open(path); });
  trial.record({trial([&] { return file.read("k_proj.weight"); })});
  trial.refused(ErrorCode::bad_file, [&] { file.read("missing"); });
}

inline void frozen_weights(Trial& trial) {
  const Tensor parts[] = {values({20, 40}, 1), values({12, 40}, 2)};
  const Tensor pruned = trial([&] { return prune_blocks(parts[0], {50, 16, 16}); });
  const Tensor x = values({3, 40});
  const FreezeOptions options{.execution = trial.execution};
  for (const FrozenWeight& weight :
       {trial([&] { return FrozenWeight::freeze(pruned, options); }), trial([&] {
          return FrozenWeight::freeze(
              parts, {.dtype = never_allocates(trial.execution) ? DType::i8 : DType::bf16,
                      .execution = trial.execution});
        })}) {
    const Tensor out = values({3, weight.out_features()});
    watch_outputs(trial, out, x);
    trial([&] { linear(x, weight, out, {.residual = out, .execution = trial.execution}); });
    trial.record({out, trial([&] { return weight.unpack(); })});
    trial([&] { return weight.workspace_bytes(100); });
  }
}

// It is large enough to get a mapping of its own.
inline void a_large_weight(Trial& trial) {
  const Tensor weight = values({1, 128}).expand({256, 128});
  trial.record(concat(
      trial([&] { return FrozenWeight::freeze(weight, {.execution = trial.execution}); }).bytes()));
}

inline void constants(Trial& trial) {
  const SafetensorsFile file = SafetensorsFile::open(checkpoint());
  const MaskMod mask = masks::causal();
  const ScoreMod score = scores::alibi(values({2}));
  const BlockMask blocks = BlockMask::create(mask, {.q_len = 9, .kv_len = 9});
  Constants store = trial([&] { return Constants(); });
  const auto state = [&] {
    std::string text;
    for (const std::string& name : store.names()) {
      const ConstantKind kind = store.kind(name);
      text +=
          concat(name, kind, kind == ConstantKind::tensor ? bytes_of({store.tensor(name)}) : "");
    }
    return text;
  };
  trial.watch(state);
  const Tensor replaced = values({2}, 9);
  trial([&] { store.set("sinks", replaced); });
  trial([&] { store.load(file); });
  trial([&] { store.set("a_mask_with_a_long_name", mask); });
  trial([&] { store.set("score", score); });
  trial([&] { store.set("o_proj.bias", blocks); });
  trial([&] { store.erase("q_norm.weight"); });
  trial.record(trial([&] { return store.names(); })[0]);
  trial([&] { return store.tensor("o_proj.weight"); });
  trial.refused(ErrorCode::invalid_argument, [&] { store.weight("score"); });

  // Freezing may stop half-way, and the same call again finishes it.
  trial.watch([] { return std::string(); });
  const FreezeRequest stacked{.name = "qk", .parts = {"q_proj.weight", "k_proj.weight"}};
  const std::vector<std::string> names = {"v_proj.weight", "o_proj.weight"};
  trial([&] { store.freeze({&stacked, 1}, {.execution = trial.execution}); });
  const FreezeReport report =
      trial([&] { return store.freeze(names, {.execution = trial.execution}); });
  trial([&] { return to_string(report); });
  trial([&] { store.set("tied", store.weight("qk")); });
  trial.record(state() + bytes_of({store.weight("tied").unpack(), store.weight(names[0]).unpack(),
                                   store.weight(names[1]).unpack()}));
}

inline void loading_layers(Trial& trial) {
  const SafetensorsFile file = SafetensorsFile::open(checkpoint());
  Constants store;
  store.load(file);
  const LayerConfig config{
      .heads = 2, .qk_dim = 4, .rotary = {trial([] { return rotary_frequencies(4); })}};
  const LayerLoadOptions options{.freeze = {.execution = trial.execution}};
  const AttentionLayer first =
      trial([&] { return AttentionLayer::load(file, "", config, options); });
  const AttentionLayer second =
      trial([&] { return AttentionLayer::load(store, "", config, options); });
  const AttentionLayer third = trial([&] { return AttentionLayer(config, second.weights()); });
  for (const LayerWeights& weights : {first.weights(), third.weights()}) {
    trial.record(
        {weights.qkv.unpack(), weights.output.unpack(), weights.output_bias, weights.sinks});
  }
}

inline void loading_a_checkpoint(Trial& trial) {
  static const ScratchFolder kFolder;
  [[maybe_unused]] static const bool kWritten = [] {
    const std::string prefix = "model.layers.0.self_attn.";
    save_safetensors(kFolder.path("shard"), {{prefix + "qkv_proj.weight", values({24, 8})},
                                             {prefix + "o_proj.weight", values({8, 8})}});
    kFolder.write("model.safetensors.index.json",
                  R"({"weight_map": {")" + prefix + R"(o_proj.weight": "shard"}})");
    kFolder.write("config.json", R"({"model_type": "phi3", "hidden_size": 8,
        "num_attention_heads": 2, "rope_scaling": {"type": "linear", "factor": 2}})");
    return true;
  }();
  const std::string folder = kFolder.path();
  const CheckpointOptions options{.freeze = {.execution = trial.execution}};
  const AttentionLayer layer = trial([&] { return AttentionLayer::load(folder, 0, options); });
  trial.record({layer.weights().qkv.unpack(), layer.config().rotary.frequencies});
}

inline void running_layers(Trial& trial) {
  const FreezeOptions freezing{.execution = trial.execution};
  const AttentionLayer layer(
      {.heads = 2, .qk_dim = 4, .rotary = {rotary_frequencies(4)}, .mask_mod = masks::causal()},
      {.qkv = FrozenWeight::freeze(values({24, 8}, 1), freezing),
       .output = FrozenWeight::freeze(values({8, 8}, 2), freezing),
       .q_norm = values({4})});
  KvCache cache({.groups = {{{0, 1}, 2}}, .kv_heads = 2, .qk_dim = 4, .page_size = 4});
  const Append append{cache.add(), 5};
  cache.reserve({&append, 1});
  const Tensor x = values({5, 8}, 3);
  const Tensor out = values({5, 8});
  const auto state = [&] { return bytes_of({out, cache.layer(0).k, cache.layer(1).v}); };
  if (never_allocates(trial.execution)) {
    trial.watch(state);
  }
  const LayerStep step = trial([&] { return LayerStep::of(cache, 0); });
  LayerPlan plan = trial([&] { return LayerPlan(layer, x, step, trial.execution); });
  trial([&] { plan.run(layer, x, cache, 1, out); });
  trial.record(trial([&] { return plan.explain(); }) + state());
  trial([&] { layer.forward(x, step, out, {.residual = x, .execution = trial.execution}); });
  trial.record(state());

  const Tensor fused = values({5, 24});
  const Tensor positions = list({0, 1, 2, 3, 4});
  watch_outputs(trial, fused, out);
  const Qkv qkv = trial([&] { return layer.project_qkv(x, fused, trial.execution); });
  trial([&] { rms_norm(qkv.q, layer.weights().q_norm, qkv.q, {}, trial.execution); });
  trial([&] { rotary(qkv.q, positions, qkv.q, layer.config().rotary, trial.execution); });
  trial([&] { return layer.attention_options(); });
  trial([&] { layer.project_output(qkv.q, out, {.execution = trial.execution}); });
  trial.record({fused, out});
}

}  // namespace flexattn::test::scenarios
