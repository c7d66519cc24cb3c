// A checkpoint's layers from C, which must give the bits that they give from C++.

#include "flexattn/layer.h"

#include "capi/helpers.h"
#include "core/check.h"
#include "io/scratch_folder.h"
#include "support/problem.h"

namespace flexattn::test {
namespace {

TEST(CLayer, LoadsACheckpointAndServesIt) {
  const ScratchFolder folder;
  const std::string path = folder.path();
  folder.write("config.json", R"({"model_type": "mistral", "hidden_size": 16, "sliding_window": 3,
      "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "attn_note": 1})");
  std::map<std::string, Tensor> tensors;
  for (const char* name : {"q", "k", "v", "o"}) {
    tensors[concat("model.layers.0.self_attn.", name, "_proj.weight")] =
        random_tensor(DType::f32, {16, 16}, name[0]);
  }
  save_safetensors(folder.path("model.safetensors"), tensors);

  std::int32_t count = 0;
  OK(flexattn_layer_count, path.c_str(), &count);
  EXPECT_EQ(count, 1);
  Handle<flexattn_layer, flexattn_layer_free> layer;
  FAILS(FLEXATTN_UNSUPPORTED, "attn_note", flexattn_layer_load, path.c_str(), 0, nullptr,
        layer.reset());
  const char* const ignored[] = {"attn_note"};
  auto options = sized<flexattn_checkpoint_options>();
  options.ignore_fields = ignored;
  options.ignore_field_count = 1;
  OK(flexattn_layer_load, path.c_str(), 0, &options, layer.reset());
  auto info = sized<flexattn_layer_info>();
  OK(flexattn_layer_get_info, layer, &info);
  EXPECT_EQ(Dims({info.in_features, info.kv_heads, info.qk_dim, info.window, info.kv_source}),
            Dims({16, 2, 8, 3, -1}));

  const Tensor x = random_tensor(DType::f32, {6, 16}, 1);
  const Tensor starts = std::vector<int>{0, 6};
  const Tensor expected = Tensor::zeros(DType::f32, x.sizes());
  AttentionLayer::load(path, 0, {.ignore_fields = {"attn_note"}})
      .forward(x, {.batch = {.q_starts = starts}}, expected, {.residual = x});

  auto batch = sized<flexattn_ragged_batch>();
  batch.q_starts = View(starts);
  auto step = sized<flexattn_layer_step>();
  step.batch = &batch;
  auto forward = sized<flexattn_layer_options>();
  forward.residual = View(x);
  Tensor out = Tensor::zeros(DType::f32, x.sizes());
  OK(flexattn_layer_forward, layer, View(x), &step, View(out), &forward);
  EXPECT_TRUE(same_bits(out, expected));

  const std::int32_t first = 0;
  const flexattn_layer_group group = {sizeof group, &first, 1, 2, info.window, 0};
  auto sizes = sized<flexattn_cache_options>();
  sizes.groups = &group;
  sizes.group_count = 1;
  sizes.kv_heads = info.kv_heads;
  sizes.qk_dim = info.qk_dim;
  sizes.dtype = FLEXATTN_F32;
  Handle<flexattn_cache, flexattn_cache_free> cache;
  OK(flexattn_cache_create, &sizes, cache.reset());
  flexattn_append append = {0, 6};
  OK(flexattn_cache_add, cache, &append.sequence);
  OK(flexattn_cache_reserve, cache, &append, 1);
  auto pages = sized<flexattn_key_values>();
  OK(flexattn_cache_layer, cache, 0, &pages);

  Handle<flexattn_layer_plan, flexattn_layer_plan_free> plan;
  OK(flexattn_layer_plan_create, plan.reset());
  INVALID("empty", flexattn_layer_plan_run, plan, layer, View(x), &pages, View(out), nullptr);
  step.batch = nullptr;
  step.cache = cache;
  OK(flexattn_layer_plan_prepare, plan, layer, View(x), &step, nullptr);
  auto run = sized<flexattn_layer_run_options>();
  OK(flexattn_layer_plan_workspace_bytes, plan, layer, &run.workspace_bytes);
  std::vector<std::byte> workspace(run.workspace_bytes);
  run.workspace = workspace.data();
  run.residual = View(x);
  out = Tensor::zeros(DType::f32, x.sizes());
  OK(flexattn_layer_plan_run, plan, layer, View(x), &pages, View(out), &run);
  EXPECT_TRUE(same_bits(out, expected));

  step.pages = &pages;
  INVALID("takes its pages", flexattn_layer_forward, layer, View(x), &step, View(out), nullptr);
}

}  // namespace
}  // namespace flexattn::test
