// The C API's tensors, block masks, cache, frozen weights and constants.

#include <cstring>

#include "capi/helpers.h"
#include "io/scratch_folder.h"
#include "support/allocations.h"

namespace flexattn::test {
namespace {

using CWeight = Handle<flexattn_weight, flexattn_weight_free>;

// Copies a tensor that the library made, and releases it.
Tensor take(flexattn_tensor& made) {
  const Tensor copy = Tensor::empty(DType::f32, Dims(std::span(made.sizes, made.rank)));
  EXPECT_EQ(flexattn_tensor_copy(&made, View(copy), &error), FLEXATTN_OK);
  EXPECT_NE(made.owner, nullptr);
  flexattn_tensor_release(&made);
  return copy;
}

TEST(CApi, EveryDTypeKeepsItsMeaning) {
  for (int number = 0; number <= static_cast<int>(DType::fp8_e4m3); ++number) {
    const Tensor source = integers({-300, 0, 1, 77, 40000}).to(static_cast<DType>(number));
    const std::int64_t size = 5;
    flexattn_tensor made{};
    OK(flexattn_tensor_zeros, FLEXATTN_F64, 1, &size, &made);
    OK(flexattn_tensor_copy, View(source), &made);
    EXPECT_TRUE(same_bits(take(made), source.to(DType::f32)));
  }
  flexattn_tensor made{};
  INVALID("sizes is NULL", flexattn_tensor_zeros, FLEXATTN_F32, 1, nullptr, &made);
}

TEST(CApi, BlockMasks) {
  const Tensor doc = tabulate(DType::i32, {256}, [](const Dims& at) { return at[0] >= 100; });
  const flexattn_capture capture{"doc", View(doc)};
  const char* const text = "(q >= kv) & (doc[q] == doc[kv])";
  CMaskMod mod;
  CText printed;
  OK(flexattn_mask_mod_parse, text, &capture, 1, mod.reset());
  OK(flexattn_mask_mod_print, mod, printed.reset());
  Problem p(DType::f32, {.q_len = 256, .kv_len = 256},
            {.mask_mod = MaskMod::parse(printed.pointer, {Captured(doc, "doc")})});
  const Oracle original(p);

  auto grid = sized<flexattn_block_mask_options>();
  grid.q_len = grid.kv_len = 256;
  grid.q_block = 64;
  CBlockMask mask, imported, live, fixed, rows;
  auto info = sized<flexattn_block_mask_info>();
  OK(flexattn_block_mask_create, mod, &grid, mask.reset());
  OK(flexattn_block_mask_get_info, mask, &info);
  EXPECT_TRUE(info.batch == 0 && info.q_blocks == 4 && info.kv_blocks == 2 &&
              info.kv_block == 128 && info.sparsity == 25 && info.bytes > 0);
  std::uint32_t kind = 0;
  OK(flexattn_block_mask_block, mask, 0, 0, 3, 1, &kind);
  EXPECT_EQ(kind, FLEXATTN_BLOCK_PARTIAL);
  INVALID("outside", flexattn_block_mask_block, mask, 0, 0, 4, 0, &kind);
  OK(flexattn_block_mask_slice, mask, 1, 4, rows.reset());
  OK(flexattn_block_mask_get_info, rows, &info);
  EXPECT_EQ(info.q_len, 192);

  flexattn_block_indices indices{};
  OK(flexattn_block_mask_to_indices, mask, &indices);
  EXPECT_EQ(static_cast<const std::int32_t*>(indices.kv_num_blocks.data)[3], 2);
  OK(flexattn_block_mask_from_indices, &indices, mod, &grid, imported.reset());
  flexattn_block_indices_release(&indices);
  EXPECT_EQ(indices.full_q_indices.data, nullptr);
  OK(flexattn_block_mask_with_mod, mask, mod, fixed.reset());
  OK(flexattn_block_mask_with_live_mod, mask, mod, live.reset());

  fill(doc, 0);
  const Outputs outputs(p);
  Options options = writing(outputs);
  for (const flexattn_block_mask* snapshot : {mask.pointer, imported.pointer, fixed.pointer}) {
    options.block_mask = snapshot;
    OK(attend, p, outputs, &options);
    EXPECT_TRUE(original.accepts(outputs));
  }
  options.block_mask = live;
  OK(attend, p, outputs, &options);
  EXPECT_TRUE(Oracle(p).accepts(outputs));

  const Problem part(DType::f32, {.q_len = 2, .kv_len = 2});
  const Outputs corner(part);
  options = writing(corner);
  options.block_mask = mask;
  INVALID("256 x 256", attend, part, corner, &options);
  options.given = FLEXATTN_GIVEN_Q_OFFSET;
  OK(attend, part, corner, &options);
}

TEST(CApi, PackedBatchWithATree) {
  // A root with two children, which do not see each other.
  const Problem p(DType::f32, {.heads = 2, .q_len = 3, .kv_len = 9},
                  {.mask_mod = MaskMod::parse("(kv <= 6) | (kv == q + 6)")});
  const Outputs outputs(p);
  const Tensor q_starts = integers({0, 3}), kv_starts = integers({0, 9});
  const Tensor parents = integers({-1, 0, 0});
  auto kv = sized<flexattn_key_values>();
  kv.k = View(as_ragged(p.k));
  kv.v = View(as_ragged(p.v));
  auto batch = sized<flexattn_ragged_batch>();
  batch.q_starts = View(q_starts);
  batch.kv_starts = View(kv_starts);
  batch.parents = View(parents);
  auto options = sized<flexattn_attention_options>();
  options.lse = View(as_ragged(outputs.lse));
  options.max_scores = View(as_ragged(outputs.max_scores));
  const View q(as_ragged(p.q)), out(as_ragged(outputs.out));
  OK(flexattn_attention_ragged, q, &kv, out, &batch, &options);
  EXPECT_TRUE(Oracle(p).accepts(outputs));
  batch.share_prefixes = 2;
  INVALID("share_prefixes", flexattn_attention_ragged, q, &kv, out, &batch, &options);
  INVALID("batch is NULL", flexattn_attention_ragged, q, &kv, out, nullptr, &options);
}

TEST(CApi, StreamsFromAnyPosition) {
  const std::int32_t layer = 0;
  const flexattn_layer_group group{sizeof group, &layer, 1, 9, 2, 1};
  auto options = sized<flexattn_cache_options>();
  options.groups = &group;
  options.group_count = options.kv_heads = options.qk_dim = options.page_size = 1;
  Handle<flexattn_cache, flexattn_cache_free> cache;
  OK(flexattn_cache_create, &options, cache.reset());
  flexattn_append step{0, 1};
  OK(flexattn_cache_add_at, cache, 1000, &step.sequence);
  const Tensor out = Tensor::zeros(DType::f32, {1, 1, 1});
  for (int token = 0; token < 30; ++token) {
    const Tensor v = tabulate(DType::f32, {1, 1, 1}, [&](const Dims&) { return token + 3; });
    auto pages = sized<flexattn_key_values>();
    auto batch = sized<flexattn_ragged_batch>();
    OK(flexattn_cache_reserve, cache, &step, 1);
    OK(flexattn_cache_write, cache, 0, View(v), View(v), nullptr);
    OK(flexattn_cache_trim, cache);
    OK(flexattn_cache_layer, cache, 0, &pages);
    OK(flexattn_cache_batch, cache, 0, &batch);
    const Tensor q = Tensor::zeros(DType::f32, {1, 1, 1});
    OK(flexattn_attention_ragged, View(q), &pages, View(out), &batch, nullptr);
  }
  EXPECT_TRUE(is_all(out, (3 + 31 + 32) / 3.0, 1e-5));
}

TEST(CApi, ServesFromACache) {
  const std::int32_t layers[] = {1, 0};
  // The groups of a later release, which lie further apart.
  struct {
    flexattn_layer_group known;
    std::uint64_t later = 0;
  } groups[] = {{{56, layers, 1, 8, 0, 0}}, {{56, layers + 1, 1, 8, 20, 0}}};
  auto options = sized<flexattn_cache_options>();
  options.groups = &groups[0].known;
  options.group_count = 2;
  options.kv_heads = 2;
  options.qk_dim = 16;
  OK(flexattn_cache_bytes_needed, &options, &options.memory_bytes);
  std::vector<std::byte> memory(options.memory_bytes);
  options.memory = memory.data();
  Handle<flexattn_cache, flexattn_cache_free> cache;
  groups[1].known.struct_size = 40;
  INVALID("groups[1] has struct_size 40", flexattn_cache_create, &options, cache.reset());
  groups[1].known.struct_size = 56;
  OK(flexattn_cache_create, &options, cache.reset());
  auto info = sized<flexattn_cache_info>();
  OK(flexattn_cache_get_info, cache, &info);
  EXPECT_TRUE(info.layers == 2 && info.groups == 2 && info.v_dim == 16 && info.page_size == 32 &&
              info.dtype == FLEXATTN_BF16);

  flexattn_append step{0, 70};
  std::int64_t number = 0;
  OK(flexattn_cache_add, cache, &step.sequence);
  OK(flexattn_cache_pages_needed, cache, &step, 1, 0, &number);
  EXPECT_EQ(number, 3);
  OK(flexattn_cache_reserve, cache, &step, 1);
  OK(flexattn_cache_pages_free, cache, 0, &number);
  EXPECT_EQ(number, 5);

  CMaskMod causal;
  CPlan plan;
  OK(flexattn_mask_mod_parse, "q >= kv", nullptr, 0, causal.reset());
  OK(flexattn_plan_create, plan.reset());
  Problem p(DType::bf16, {.heads = 4, .kv_heads = 2, .q_len = 70, .kv_len = 70});
  const View q(as_ragged(p.q)), k(as_ragged(p.k)), v(as_ragged(p.v));
  auto pages = sized<flexattn_key_values>();
  for (const std::int32_t layer : {0, 1}) {
    p.options.mask_mod = layer == 0 ? masks::sliding_window(20) : masks::causal();
    const Outputs outputs(p);
    std::int32_t group = -1;
    auto batch = sized<flexattn_ragged_batch>();
    OK(flexattn_cache_group_of, cache, layer, &group);
    OK(flexattn_cache_write, cache, layer, k, v, nullptr);
    OK(flexattn_cache_layer, cache, layer, &pages);
    OK(flexattn_cache_batch, cache, group, &batch);
    auto execution = sized<flexattn_execution>();
    execution.gemm = FLEXATTN_GEMM_BUILTIN;
    auto planned = sized<flexattn_attention_options>();
    planned.mask_mod = causal;
    planned.execution = &execution;
    planned.lse = View(as_ragged(outputs.lse));
    planned.max_scores = View(as_ragged(outputs.max_scores));
    OK(flexattn_plan_prepare_ragged, plan, q, &pages, &batch, &planned);
    const View out(as_ragged(outputs.out));
    const auto run = [&] { OK(flexattn_plan_run_ragged, plan, q, &pages, out, nullptr); };
    run();
    EXPECT_EQ(count_allocations(run), 0);
    EXPECT_TRUE(Oracle(p).accepts(outputs));
  }

  const Tensor rows = Tensor::zeros(DType::bf16, {70, 2, 16});
  flexattn_tensor slots{};
  OK(flexattn_cache_slots, cache, 0, &slots);
  OK(flexattn_write_slots, &pages, &slots, v, k, nullptr);
  OK(flexattn_read_slots, &pages, &slots, nullptr, View(rows), nullptr);
  EXPECT_TRUE(same_bits(rows, as_ragged(p.k)));

  flexattn_sequence child = 0;
  const std::int64_t accepted[] = {2, 5};
  OK(flexattn_cache_fork, cache, step.sequence, -1, &child);
  OK(flexattn_cache_keep, cache, child, 60, accepted, 2);
  OK(flexattn_cache_read, cache, child, 0, 61, View(rows.slice(0, 0, 1)), nullptr, nullptr);
  EXPECT_TRUE(same_bits(rows.select(0, 0), as_ragged(p.k).select(0, 65)));
  OK(flexattn_cache_truncate, cache, child, 40);
  OK(flexattn_cache_length, cache, child, &number);
  EXPECT_EQ(number, 40);
  OK(flexattn_cache_release, cache, child);
  INVALID("unknown", flexattn_cache_length, cache, child, &number);
  INVALID("-2", flexattn_cache_fork, cache, step.sequence, -2, &child);
  INVALID("layer", flexattn_cache_layer, cache, 2, &pages);
  INVALID("cache is NULL", flexattn_cache_reserve, nullptr, &step, 1);

  step.tokens = 1;
  OK(flexattn_cache_reserve, cache, &step, 1);
  EXPECT_EQ(count_allocations([&] { OK(flexattn_cache_reserve, cache, &step, 1); }), 0);
  OK(flexattn_cache_first_held, cache, step.sequence, 1, &number);
  EXPECT_EQ(number, 32);
  step.tokens = 1000;
  FAILS(FLEXATTN_CACHE_FULL, "pages", flexattn_cache_reserve, cache, &step, 1);

  const Tensor outputs = Tensor::empty(DType::f32, {70, 4, 16});
  const View out(outputs);
  INVALID("current step", flexattn_plan_run_ragged, plan, q, &pages, out, nullptr);
  INVALID("current step", flexattn_write_slots, &pages, &slots, k, v, nullptr);
  auto batch = sized<flexattn_ragged_batch>();
  const View query(as_ragged(p.q).slice(0, 0, 1)), result(outputs.slice(0, 0, 1));
  OK(flexattn_cache_batch, cache, 0, &batch);
  INVALID("never written", flexattn_attention_ragged, query, &pages, result, &batch, nullptr);
  OK(flexattn_cache_cancel, cache);
  OK(flexattn_cache_length, cache, step.sequence, &number);
  EXPECT_EQ(number, 71);
  step.tokens = 1;
  OK(flexattn_cache_reserve, cache, &step, 1);
  INVALID("current step", flexattn_attention_ragged, query, &pages, result, &batch, nullptr);
}

TEST(CApi, FrozenWeights) {
  const Tensor weight = random_tensor(DType::f32, {128, 192}, 1);
  auto prune = sized<flexattn_prune_options>();
  prune.sparsity = 50;
  flexattn_tensor made{};
  OK(flexattn_prune_blocks, View(weight), &prune, &made);
  const Tensor pruned = take(made);
  EXPECT_TRUE(same_bits(pruned, prune_blocks(weight, {.sparsity = 50})));

  const flexattn_tensor parts[] = {View(pruned.slice(0, 0, 64)), View(pruned.slice(0, 64, 128))};
  auto freeze = sized<flexattn_freeze_options>();
  freeze.dtype = FLEXATTN_BF16;
  CWeight frozen;
  auto info = sized<flexattn_weight_info>();
  OK(flexattn_weight_freeze, parts, 2, &freeze, frozen.reset());
  OK(flexattn_weight_get_info, frozen, &info);
  EXPECT_TRUE(info.out_features == 128 && info.in_features == 192 && info.dtype == FLEXATTN_BF16 &&
              info.gemm == FLEXATTN_GEMM_BUILTIN && info.sparsity == 50);
  OK(flexattn_weight_unpack, frozen, &made);
  const Tensor values = take(made);
  EXPECT_TRUE(same_bits(values, pruned.to(DType::bf16).to(DType::f32)));

  const Tensor x = random_tensor(DType::bf16, {3, 192}, 2);
  const Tensor bias = random_tensor(DType::f32, {128}, 3);
  const Tensor residual = random_tensor(DType::f32, {3, 128}, 4);
  const Tensor out = Tensor::zeros(DType::f32, {3, 128});
  auto options = sized<flexattn_linear_options>();
  OK(flexattn_weight_workspace_bytes, frozen, 3, nullptr, &options.workspace_bytes);
  std::vector<std::byte> workspace(options.workspace_bytes);
  options.workspace = workspace.data();
  options.bias = View(bias);
  options.residual = View(residual);
  OK(flexattn_linear, View(x), frozen, View(out), &options);
  const Tensor misses = tabulate(DType::f64, out.sizes(), [&](const Dims& at) {
    double sum = bias.get({at[1]}) + residual.get(at);
    for (std::int64_t i = 0; i < 192; ++i) {
      sum += x.get({at[0], i}) * values.get({at[1], i});
    }
    return out.get(at) - sum;
  });
  EXPECT_TRUE(is_all(misses, 0, 1e-4));
  INVALID("weight is NULL", flexattn_linear, View(x), nullptr, View(out), nullptr);
  freeze.dtype = (1UL << 32) + FLEXATTN_F32;
  INVALID("dtype is 4294967297", flexattn_weight_freeze, parts, 2, &freeze, frozen.reset());
}

TEST(CApi, ConstantsFreeWhatNothingElseHolds) {
  Handle<flexattn_constants, flexattn_constants_free> store;
  OK(flexattn_constants_create, store.reset());
  const Tensor own = random_tensor(DType::f32, {8, 4}, 1),
               tied = random_tensor(DType::f32, {8, 4}, 2);
  const ScratchFolder folder;
  save_safetensors(folder.path("model"), {{"l.q", own}, {"l.k", tied}, {"other", own}});
  OK(flexattn_constants_load, store, folder.path("model").c_str(), "l.");
  FAILS(FLEXATTN_BAD_FILE, "none", flexattn_constants_load, store, folder.path("none").c_str(),
        nullptr);

  int releases[2] = {};
  View views[] = {View(own), View(tied)};
  for (int i = 0; i < 2; ++i) {
    OK(
        flexattn_owner_create, [](void* count) { ++*static_cast<int*>(count); }, &releases[i],
        &views[i].owner);
    OK(flexattn_constants_set_tensor, store, i == 0 ? "own" : "tied", views[i]);
  }
  flexattn_owner_free(views[0].owner);

  const char* const parts[] = {"l.q", "l.k"};
  constexpr std::uint64_t kSize = sizeof(flexattn_freeze_request);
  const flexattn_freeze_request requests[] = {{kSize, "own", nullptr, 0, nullptr},
                                              {kSize, "tied", nullptr, 0, nullptr},
                                              {kSize, "l.qk", parts, 2, nullptr}};
  Handle<flexattn_freeze_report, flexattn_freeze_report_free> report;
  OK(flexattn_constants_freeze, store, requests, 3, nullptr, report.reset());
  EXPECT_TRUE(releases[0] == 1 && releases[1] == 0);
  auto totals = sized<flexattn_freeze_totals>();
  auto entry = sized<flexattn_freeze_entry>();
  CText text;
  OK(flexattn_freeze_report_totals, report, &totals);
  EXPECT_TRUE(totals.freed_bytes == 3 * 128 && totals.kept_bytes == 128 && totals.packed_bytes > 0);
  OK(flexattn_freeze_report_entry, report, 1, &entry);
  EXPECT_TRUE(std::strcmp(entry.name, "tied") == 0 && entry.outcome == FLEXATTN_FREEZE_KEPT);
  OK(flexattn_freeze_report_print, report, text.reset());
  EXPECT_NE(std::strstr(text, entry.reason), nullptr);
  INVALID("no entry", flexattn_freeze_report_entry, report, totals.entries, &entry);

  flexattn_tensor made{};
  INVALID("own", flexattn_constants_tensor, store, "own", &made);
  OK(flexattn_constants_tensor, store, "tied", &made);
  EXPECT_TRUE(same_bits(take(made), tied));

  CWeight weight;
  CMaskMod mask;
  CScoreMod score;
  CBlockMask blocks;
  const auto grid = sized<flexattn_block_mask_options>();
  OK(flexattn_constants_weight, store, "l.qk", weight.reset());
  OK(flexattn_weight_unpack, weight, &made);
  EXPECT_TRUE(same_bits(take(made).slice(0, 8, 16), tied));
  OK(flexattn_mask_mod_parse, "q >= kv", nullptr, 0, mask.reset());
  OK(flexattn_score_mod_parse, "-score", nullptr, 0, score.reset());
  OK(flexattn_block_mask_create, mask, &grid, blocks.reset());
  OK(flexattn_constants_set_weight, store, "w", weight);
  OK(flexattn_constants_set_mask_mod, store, "m", mask);
  OK(flexattn_constants_set_score_mod, store, "s", score);
  OK(flexattn_constants_set_block_mask, store, "b", blocks);
  OK(flexattn_constants_mask_mod, store, "m", mask.reset());
  OK(flexattn_constants_score_mod, store, "s", score.reset());
  OK(flexattn_constants_block_mask, store, "b", blocks.reset());
  OK(flexattn_score_mod_print, score, text.reset());
  EXPECT_STREQ(text, "-score");

  OK(flexattn_constants_erase, store, "tied");
  flexattn_owner_free(views[1].owner);
  EXPECT_EQ(releases[1], 1);
  std::int64_t count = 0;
  std::uint32_t kind = 9;
  OK(flexattn_constants_kind, store, "tied", &kind);
  EXPECT_EQ(kind, FLEXATTN_CONSTANT_MISSING);
  OK(flexattn_constants_names, store, text.reset(), &count);
  std::string listing;
  for (const char* name = text; count-- > 0; name += std::strlen(name) + 1) {
    OK(flexattn_constants_kind, store, name, &kind);
    listing += name + (":" + std::to_string(kind)) + " ";
  }
  EXPECT_EQ(listing, "b:6 l.k:3 l.q:3 l.qk:2 m:4 own:2 s:5 w:2 ");
}

}  // namespace
}  // namespace flexattn::test
