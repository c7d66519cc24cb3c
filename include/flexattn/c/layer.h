#pragma once

/// @file
/// Part of flexattn/c_api.h: the attention layers of a Hugging Face checkpoint.

#include "flexattn/c/cache.h"
#include "flexattn/c/weights.h"

#ifdef __cplusplus
extern "C" {
#endif

/// A flexattn::AttentionLayer, which is immutable.
typedef struct flexattn_layer flexattn_layer;

/// How a layer is loaded, as in flexattn::CheckpointOptions.
typedef struct flexattn_checkpoint_options {
  uint64_t struct_size;
  const flexattn_freeze_options* freeze;
  /// Fields of config.json that would be refused, but that you know to leave attention as it is.
  const char* const* ignore_fields;
  int64_t ignore_field_count;  ///< The length of `ignore_fields`.
} flexattn_checkpoint_options;

/// A layer's sizes. Those of its heads are as in flexattn::LayerConfig.
typedef struct flexattn_layer_info {
  uint64_t struct_size;
  int64_t in_features;   ///< The width of its input.
  int64_t out_features;  ///< The width of its output.
  int64_t heads;
  int64_t kv_heads;
  int64_t qk_dim;
  int64_t v_dim;
  int64_t window;     ///< For its cache group: the most keys that a query sees, or 0 for all.
  int64_t kv_source;  ///< The layer whose pages it runs on, or -1 if it has its own.
} flexattn_layer_info;

/// A step's requests, and where one layer's keys and values go, as in flexattn::LayerStep.
typedef struct flexattn_layer_step {
  uint64_t struct_size;
  /// With a cache, the step is its current one. `batch` is then optional, and gives only `parents`,
  /// `positions` and `share_prefixes`.
  flexattn_cache* cache;
  int64_t cache_layer;  ///< Which of the cache's layers takes them.
  const flexattn_ragged_batch* batch;
  /// In place of a cache. Without either, nothing is cached.
  const flexattn_key_values* pages;
  flexattn_tensor slots;
  flexattn_tensor rotary_positions;
  flexattn_tensor rotary_lengths;
} flexattn_layer_step;

/// The options of a layer's call, as in flexattn::LayerOptions.
typedef struct flexattn_layer_options {
  uint64_t struct_size;
  const flexattn_execution* execution;
  flexattn_tensor residual;
} flexattn_layer_options;

/// How many layers the config.json of a checkpoint's folder announces.
FLEXATTN_API flexattn_status flexattn_layer_count(const char* folder, int32_t* count,
                                                  flexattn_error* error);
/// Layer number `index`, as config.json describes it. A model type or a field that is not
/// implemented is FLEXATTN_UNSUPPORTED.
FLEXATTN_API flexattn_status flexattn_layer_load(const char* folder, int32_t index,
                                                 const flexattn_checkpoint_options* options,
                                                 flexattn_layer** layer, flexattn_error* error);
/// Describes the layer.
FLEXATTN_API flexattn_status flexattn_layer_get_info(const flexattn_layer* layer,
                                                     flexattn_layer_info* info,
                                                     flexattn_error* error);
/// `x` is `[tokens, in_features]`, and `out` is `[tokens, out_features]`.
FLEXATTN_API flexattn_status flexattn_layer_forward(
    const flexattn_layer* layer, const flexattn_tensor* x, const flexattn_layer_step* step,
    const flexattn_tensor* out, const flexattn_layer_options* options, flexattn_error* error);
/// Frees the handle.
FLEXATTN_API void flexattn_layer_free(flexattn_layer* layer);

/// A step that is planned once for the layers of a cache group: a flexattn::LayerPlan.
typedef struct flexattn_layer_plan flexattn_layer_plan;

/// What may differ between the runs of a plan, as in flexattn::LayerRunOptions.
typedef struct flexattn_layer_run_options {
  uint64_t struct_size;
  void* workspace;           ///< With it, a run on the built-in kernels allocates nothing.
  uint64_t workspace_bytes;  ///< The size of `workspace`.
  flexattn_tensor residual;
} flexattn_layer_run_options;

/// An empty plan.
FLEXATTN_API flexattn_status flexattn_layer_plan_create(flexattn_layer_plan** plan,
                                                        flexattn_error* error);
/// Plans a step, in the memory of the one before. If it fails, the plan is empty.
FLEXATTN_API flexattn_status flexattn_layer_plan_prepare(
    flexattn_layer_plan* plan, const flexattn_layer* layer, const flexattn_tensor* x,
    const flexattn_layer_step* step, const flexattn_execution* execution, flexattn_error* error);
/// The least size of the workspace for a run with `layer`.
FLEXATTN_API flexattn_status flexattn_layer_plan_workspace_bytes(const flexattn_layer_plan* plan,
                                                                 const flexattn_layer* layer,
                                                                 uint64_t* bytes,
                                                                 flexattn_error* error);
/// `pages` are the layer's, as flexattn_cache_layer gives them, or NULL if the step has none.
FLEXATTN_API flexattn_status flexattn_layer_plan_run(
    const flexattn_layer_plan* plan, const flexattn_layer* layer, const flexattn_tensor* x,
    const flexattn_key_values* pages, const flexattn_tensor* out,
    const flexattn_layer_run_options* options, flexattn_error* error);
/// Frees the plan.
FLEXATTN_API void flexattn_layer_plan_free(flexattn_layer_plan* plan);

#ifdef __cplusplus
}
#endif
