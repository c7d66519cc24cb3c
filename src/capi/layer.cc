// The attention layer and its plan.

#include "flexattn/layer.h"

#include <utility>

#include "capi/convert.h"
#include "capi/weights.h"

using namespace flexattn;
using namespace flexattn::capi;

struct flexattn_layer {
  AttentionLayer value;
};
struct flexattn_layer_plan {
  LayerPlan value;
  // A failed call may not have reached `value`, which keeps its memory for the next.
  bool ready = false;
  std::shared_ptr<ThreadPool> pool = {};
};

namespace {

KeyValues to_pages(const flexattn_key_values* pages) {
  return pages != nullptr ? to_key_values(pages, "pages") : KeyValues{};
}

LayerStep step_of_cache(const flexattn_layer_step& given) {
  require(given.pages == nullptr && !to_tensor(given.slots, "slots").defined(),
          "a step with a cache takes its pages and slots from it");
  require(std::in_range<int>(given.cache_layer), "the cache has no layer ", given.cache_layer);
  LayerStep step =
      LayerStep::of(deref(given.cache, "cache").value, static_cast<int>(given.cache_layer));
  if (given.batch != nullptr) {
    const RaggedBatch batch = to_batch(given.batch);
    step.batch.parents = batch.parents;
    step.batch.positions = batch.positions;
    step.batch.share_prefixes = batch.share_prefixes;
  }
  return step;
}

LayerStep to_step(const flexattn_layer_step* step) {
  const flexattn_layer_step given = read(step, "step");
  LayerStep result = given.cache != nullptr ? step_of_cache(given)
                                            : LayerStep{.batch = to_batch(given.batch),
                                                        .pages = to_pages(given.pages),
                                                        .slots = to_tensor(given.slots, "slots")};
  result.rotary_positions = to_tensor(given.rotary_positions, "rotary_positions");
  result.rotary_lengths = to_tensor(given.rotary_lengths, "rotary_lengths");
  return result;
}

const LayerPlan& planned(const flexattn_layer_plan* plan) {
  require(deref(plan, "plan").ready, "the layer plan is empty");
  return plan->value;
}

}  // namespace

flexattn_status flexattn_layer_count(const char* folder, int32_t* count, flexattn_error* error) {
  return give(count, error,
              [&] { return AttentionLayer::count(std::string(string(folder, "folder"))); });
}

flexattn_status flexattn_layer_load(const char* folder, int32_t index,
                                    const flexattn_checkpoint_options* options,
                                    flexattn_layer** layer, flexattn_error* error) {
  return create(layer, error, [&] {
    const flexattn_checkpoint_options given = read_optional(options, "options");
    CheckpointOptions converted{.freeze = to_freeze_options(given.freeze)};
    for (const char* name : array(given.ignore_fields, given.ignore_field_count, "ignore_fields")) {
      converted.ignore_fields.emplace_back(string(name, "a field's name"));
    }
    return AttentionLayer::load(std::string(string(folder, "folder")), index, converted);
  });
}

flexattn_status flexattn_layer_get_info(const flexattn_layer* layer, flexattn_layer_info* info,
                                        flexattn_error* error) {
  return call(error, [&] {
    const AttentionLayer& loaded = deref(layer, "layer").value;
    const LayerConfig& config = loaded.config();
    write(info, "info",
          {.struct_size = 0,
           .in_features = loaded.weights().qkv.in_features(),
           .out_features = loaded.weights().output.out_features(),
           .heads = config.heads,
           .kv_heads = config.kv_heads.value_or(config.heads),
           .qk_dim = config.qk_dim,
           .v_dim = config.v_dim.value_or(config.qk_dim),
           .window = loaded.window().value_or(0),
           .kv_source = loaded.kv_source().value_or(-1)});
  });
}

flexattn_status flexattn_layer_forward(const flexattn_layer* layer, const flexattn_tensor* x,
                                       const flexattn_layer_step* step, const flexattn_tensor* out,
                                       const flexattn_layer_options* options,
                                       flexattn_error* error) {
  return call(error, [&] {
    const flexattn_layer_options given = read_optional(options, "options");
    deref(layer, "layer")
        .value.forward(required(x, "x"), to_step(step), required(out, "out"),
                       {.residual = to_tensor(given.residual, "residual"),
                        .execution = to_execution(given.execution)});
  });
}

void flexattn_layer_free(flexattn_layer* layer) { delete layer; }

flexattn_status flexattn_layer_plan_create(flexattn_layer_plan** plan, flexattn_error* error) {
  return create(plan, error, [] { return LayerPlan(); });
}

flexattn_status flexattn_layer_plan_prepare(flexattn_layer_plan* plan, const flexattn_layer* layer,
                                            const flexattn_tensor* x,
                                            const flexattn_layer_step* step,
                                            const flexattn_execution* execution,
                                            flexattn_error* error) {
  return call(error, [&] {
    deref(plan, "plan").ready = false;
    plan->value.replan(deref(layer, "layer").value, required(x, "x"), to_step(step),
                       to_execution(execution));
    plan->pool = value_or_none(read_optional(execution, "execution").pool, "pool");
    plan->ready = true;
  });
}

flexattn_status flexattn_layer_plan_workspace_bytes(const flexattn_layer_plan* plan,
                                                    const flexattn_layer* layer, uint64_t* bytes,
                                                    flexattn_error* error) {
  return give(bytes, error,
              [&] { return planned(plan).workspace_bytes(deref(layer, "layer").value); });
}

flexattn_status flexattn_layer_plan_run(const flexattn_layer_plan* plan,
                                        const flexattn_layer* layer, const flexattn_tensor* x,
                                        const flexattn_key_values* pages,
                                        const flexattn_tensor* out,
                                        const flexattn_layer_run_options* options,
                                        flexattn_error* error) {
  return call(error, [&] {
    const flexattn_layer_run_options given = read_optional(options, "options");
    planned(plan).run(deref(layer, "layer").value, required(x, "x"), to_pages(pages),
                      required(out, "out"),
                      {.residual = to_tensor(given.residual, "residual"),
                       .workspace = buffer(given.workspace, given.workspace_bytes, "workspace")});
  });
}

void flexattn_layer_plan_free(flexattn_layer_plan* plan) { delete plan; }
