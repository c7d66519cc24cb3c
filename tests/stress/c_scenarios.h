#pragma once

// Each function of the C API that allocates, in scenarios for `fail_in_turn`.

#include <cstring>
#include <stdexcept>

#include "capi/helpers.h"
#include "stress/scenarios.h"

namespace flexattn::test::scenarios {

// Turns a status into what Trial expects, without allocating.
inline void raise(flexattn_status status) {
  if (status == FLEXATTN_OUT_OF_MEMORY && error.status == status &&
      std::strstr(error.message, "out of memory") != nullptr) {
    fail_out_of_memory();
  }
  if (status != FLEXATTN_OK) {
    throw std::runtime_error(error.message);
  }
}

// A handle that a failed call set would be overwritten by the second call, and so leak.
#define TRY(function, ...) trial([&] { raise(function(__VA_ARGS__, &error)); })

using CCache = Handle<flexattn_cache, flexattn_cache_free>;
using CConstants = Handle<flexattn_constants, flexattn_constants_free>;
using CWeight = Handle<flexattn_weight, flexattn_weight_free>;

// Records a tensor that the library made, and releases it.
inline void record_made(Trial& trial, flexattn_tensor& made) {
  const Tensor copy =
      Tensor::empty(DType::f32, std::span<const std::int64_t>(made.sizes, made.rank));
  TRY(flexattn_tensor_copy, &made, View(copy));
  trial.record({copy});
  flexattn_tensor_release(&made);
}

// The trial's target, on one thread.
inline flexattn_execution c_execution(const Trial& trial) {
  auto execution = sized<flexattn_execution>();
  execution.threads = 1;
  execution.gemm = static_cast<std::uint32_t>(trial.execution.gemm);
  return execution;
}

inline void c_basics(Trial& trial) {
  flexattn_tensor tensor{};
  const std::int64_t size = 3;
  TRY(flexattn_tensor_zeros, FLEXATTN_F16, 1, &size, &tensor);
  record_made(trial, tensor);
  int releases = 0;
  Handle<flexattn_owner, flexattn_owner_free> owner;
  TRY(
      flexattn_owner_create, [](void* count) { ++*static_cast<int*>(count); }, &releases,
      &owner.pointer);
  owner.reset();
  Handle<flexattn_pool, flexattn_pool_free> pool;
  TRY(
      flexattn_pool_create, 2, [](void*, std::int32_t, flexattn_task, void*) {}, nullptr,
      &pool.pointer);
  auto info = sized<flexattn_system_info>();
  TRY(flexattn_get_system_info, &info);
  CText detail;
  TRY(flexattn_backend_detail, FLEXATTN_BACKEND_CPU, &detail.pointer);
  trial.record(concat(releases, info.isas, detail.pointer));
}

inline void c_masks(Trial& trial) {
  const Tensor lengths = list({20});
  const flexattn_capture capture{"lengths_with_a_long_name", View(lengths)};
  CMaskMod mod;
  TRY(flexattn_mask_mod_parse, "kv < lengths_with_a_long_name[0]", &capture, 1, &mod.pointer);
  CText text;
  TRY(flexattn_mask_mod_print, mod, &text.pointer);
  trial.record(text.pointer);

  auto grid = sized<flexattn_block_mask_options>();
  grid.q_len = grid.kv_len = 40;
  grid.q_block = grid.kv_block = 16;
  const flexattn_execution execution = c_execution(trial);
  grid.execution = &execution;
  std::array<CBlockMask, 5> masks;
  flexattn_block_indices indices{};
  TRY(flexattn_block_mask_create, mod, &grid, &masks[0].pointer);
  TRY(flexattn_block_mask_to_indices, masks[0], &indices);
  TRY(flexattn_block_mask_from_indices, &indices, mod, &grid, &masks[1].pointer);
  record_made(trial, indices.kv_indices);
  flexattn_block_indices_release(&indices);
  TRY(flexattn_block_mask_with_mod, masks[1], mod, &masks[2].pointer);
  TRY(flexattn_block_mask_with_live_mod, masks[2], mod, &masks[3].pointer);
  TRY(flexattn_block_mask_slice, masks[3], 1, 2, &masks[4].pointer);
  auto info = sized<flexattn_block_mask_info>();
  TRY(flexattn_block_mask_get_info, masks[4], &info);
  trial.record(concat(info.q_len, info.sparsity));
}

inline void c_attention(Trial& trial) {
  const Tensor q = values({1, 2, 3, 4}, 1);
  const Tensor out = values(q.sizes());
  const Tensor lse = values({1, 2, 3});
  const Tensor d_q = values(q.sizes());
  const Tensor gate = values({3}, 2);
  const Tensor d_gate = values({3});
  const auto state = [&] { return bytes_of({out, lse, d_q, d_gate}); };
  trial.watch(state);
  const flexattn_capture capture{"gate", View(gate)};
  CScoreMod mod;
  TRY(flexattn_score_mod_parse, "score + gate[kv]", &capture, 1, &mod.pointer);
  std::array<CText, 2> texts;
  TRY(flexattn_score_mod_print, mod, &texts[0].pointer);

  const flexattn_execution execution = c_execution(trial);
  auto options = sized<flexattn_attention_options>();
  options.score_mod = mod;
  options.execution = &execution;
  options.lse = View(lse);
  const View in(q);
  TRY(flexattn_attention, in, in, in, View(out), &options);
  const flexattn_capture wanted{"gate", View(d_gate)};
  auto gradients = sized<flexattn_gradients>();
  gradients.out = in;
  gradients.q = View(d_q);
  gradients.captures = &wanted;
  gradients.capture_count = 1;
  TRY(flexattn_attention_backward, in, in, in, View(out), &gradients, &options);
  trial.record(state());

  CPlan plan;
  TRY(flexattn_plan_create, &plan.pointer);
  TRY(flexattn_plan_prepare, plan, in, in, in, &options);
  auto rebinding = sized<flexattn_run_options>();
  rebinding.captures = &wanted;
  rebinding.capture_count = 1;
  TRY(flexattn_plan_run, plan, in, in, in, View(out), &rebinding);
  TRY(flexattn_plan_explain, plan, &texts[1].pointer);

  // More parts than it has room for on the stack.
  const std::vector<flexattn_attention_state> parts(17, {View(out), View(lse)});
  auto merging = sized<flexattn_merge_options>();
  merging.execution = &execution;
  TRY(flexattn_merge_states, parts.data(), std::ssize(parts), View(d_q), &merging);
  trial.record(concat(texts[0].pointer, texts[1].pointer, state()));
}

inline void c_serving(Trial& trial) {
  const std::int32_t layer = 0;
  const flexattn_layer_group group{sizeof(group), &layer, 1, 8, 0, 0};
  auto shape = sized<flexattn_cache_options>();
  shape.groups = &group;
  shape.group_count = shape.kv_heads = 1;
  shape.qk_dim = shape.page_size = 4;
  std::uint64_t bytes = 0;
  TRY(flexattn_cache_bytes_needed, &shape, &bytes);
  CCache cache;
  TRY(flexattn_cache_create, &shape, &cache.pointer);

  const Tensor q = values({6, 1, 4}, 1);
  const Tensor out = values(q.sizes());
  const Tensor lse = values({6, 1});
  std::array<flexattn_append, 2> step = {{{0, 6}, {0, 6}}};
  const auto state = [&] {
    std::array<std::int64_t, 3> numbers{};
    flexattn_cache_pages_free(cache, 0, numbers.data(), nullptr);
    flexattn_cache_length(cache, step[0].sequence, &numbers[1], nullptr);
    flexattn_cache_length(cache, step[1].sequence, &numbers[2], nullptr);
    return bytes_of({std::span(numbers), out, lse});
  };
  trial.watch(state);
  const flexattn_execution execution = c_execution(trial);
  const View in(q);
  std::int64_t needed = 0;
  TRY(flexattn_cache_add, cache, &step[0].sequence);
  TRY(flexattn_cache_pages_needed, cache, step.data(), 1, 0, &needed);
  TRY(flexattn_cache_reserve, cache, step.data(), 1);
  TRY(flexattn_cache_write, cache, 0, in, in, &execution);

  auto pages = sized<flexattn_key_values>();
  auto batch = sized<flexattn_ragged_batch>();
  flexattn_tensor slots{};
  TRY(flexattn_cache_layer, cache, 0, &pages);
  TRY(flexattn_cache_batch, cache, 0, &batch);
  TRY(flexattn_cache_slots, cache, 0, &slots);
  TRY(flexattn_write_slots, &pages, &slots, in, in, &execution);
  TRY(flexattn_read_slots, &pages, &slots, View(out), nullptr, &execution);
  auto options = sized<flexattn_attention_options>();
  options.execution = &execution;
  options.lse = View(lse);
  TRY(flexattn_attention_ragged, in, &pages, View(out), &batch, &options);
  trial.record(state());

  CPlan plan;
  const flexattn_key_values packed{sizeof(packed), in, in, {}, {}};
  batch.kv_lens = batch.page_table = {};
  TRY(flexattn_plan_create, &plan.pointer);
  TRY(flexattn_plan_prepare_ragged, plan, in, &packed, &batch, &options);
  TRY(flexattn_plan_run_ragged, plan, in, &packed, View(out), nullptr);
  const Tensor d_k = values(q.sizes());
  auto gradients = sized<flexattn_gradients>();
  gradients.out = in;
  gradients.k = View(d_k);
  TRY(flexattn_attention_backward_ragged, in, &packed, View(out), &batch, &gradients, &options);

  const std::int64_t accepted[] = {1, 2};
  TRY(flexattn_cache_fork, cache, step[0].sequence, -1, &step[1].sequence);
  TRY(flexattn_cache_keep, cache, step[1].sequence, 3, accepted, 2);
  TRY(flexattn_cache_truncate, cache, step[0].sequence, 2);
  TRY(flexattn_cache_read, cache, step[1].sequence, 0, 0, View(out.slice(0, 0, 5)), nullptr,
      &execution);
  TRY(flexattn_cache_release, cache, step[0].sequence);
  trial.record(concat(bytes, needed, state(), bytes_of({d_k})));
}

inline void c_weights(Trial& trial) {
  const Tensor x = values({8, 8}, 1);
  const Tensor out = values({8, 8});
  const flexattn_prune_options half{sizeof(half), 50, 4, 4};
  flexattn_tensor made{};
  TRY(flexattn_prune_blocks, View(x), &half, &made);
  const flexattn_execution execution = c_execution(trial);
  const flexattn_freeze_options freezing{sizeof(freezing), 0, &execution, {}};
  std::array<CWeight, 2> weights;
  TRY(flexattn_weight_freeze, &made, 1, &freezing, &weights[0].pointer);

  CConstants store;
  TRY(flexattn_constants_create, &store.pointer);
  const char* path = checkpoint().c_str();
  TRY(flexattn_constants_load, store, path, "o_");
  TRY(flexattn_constants_set_tensor, store, "pruned", &made);
  record_made(trial, made);
  TRY(flexattn_constants_set_weight, store, "frozen", weights[0]);
  TRY(flexattn_constants_tensor, store, "o_proj.bias", &made);
  record_made(trial, made);
  const char* const parts[] = {"pruned", "o_proj.weight"};
  const flexattn_freeze_request request{sizeof(request), "both", parts, 2, nullptr};
  Handle<flexattn_freeze_report, flexattn_freeze_report_free> report;
  TRY(flexattn_constants_freeze, store, &request, 1, &freezing, &report.pointer);
  std::array<CText, 2> texts;
  TRY(flexattn_freeze_report_print, report, &texts[0].pointer);
  TRY(flexattn_constants_erase, store, "frozen");
  std::int64_t count = 0;
  TRY(flexattn_constants_names, store, &texts[1].pointer, &count);
  TRY(flexattn_constants_weight, store, "both", &weights[1].pointer);
  TRY(flexattn_weight_unpack, weights[1], &made);
  record_made(trial, made);

  trial.watch([&] { return bytes_of({out}); });
  auto options = sized<flexattn_linear_options>();
  options.execution = &execution;
  TRY(flexattn_linear, View(x), weights[0], View(out), &options);
  trial.record(concat(count, texts[1].pointer, bytes_of({out})));
}

inline void c_stored_mods(Trial& trial) {
  std::array<CMaskMod, 2> masks;
  std::array<CScoreMod, 2> scores;
  std::array<CBlockMask, 2> blocks;
  CConstants store;
  auto grid = sized<flexattn_block_mask_options>();
  raise(flexattn_mask_mod_parse("q > kv", nullptr, 0, &masks[0].pointer, &error));
  raise(flexattn_score_mod_parse("-score", nullptr, 0, &scores[0].pointer, &error));
  raise(flexattn_block_mask_create(masks[0], &grid, &blocks[0].pointer, &error));
  raise(flexattn_constants_create(&store.pointer, &error));
  TRY(flexattn_constants_set_mask_mod, store, "mask", masks[0]);
  TRY(flexattn_constants_set_score_mod, store, "score", scores[0]);
  TRY(flexattn_constants_set_block_mask, store, "blocks", blocks[0]);
  TRY(flexattn_constants_mask_mod, store, "mask", &masks[1].pointer);
  TRY(flexattn_constants_score_mod, store, "score", &scores[1].pointer);
  TRY(flexattn_constants_block_mask, store, "blocks", &blocks[1].pointer);
  CText text;
  TRY(flexattn_mask_mod_print, masks[1], &text.pointer);
  trial.record(text.pointer);
}

#undef TRY

}  // namespace flexattn::test::scenarios
