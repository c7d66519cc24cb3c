#pragma once

/// @file
/// Part of flexattn/c_api.h: attention, its gradients, plans and merging.

#include "flexattn/c/masks.h"

#ifdef __cplusplus
extern "C" {
#endif

/// For the field `given`: each bit says that a zero in its option is meant, and is no default.
enum {
  FLEXATTN_GIVEN_SCALE = 1,         ///< For `scale`.
  FLEXATTN_GIVEN_Q_OFFSET = 2,      ///< For `q_offset`. It lets a call use a larger block mask.
  FLEXATTN_GIVEN_KV_OFFSET = 4,     ///< For `kv_offset`.
  FLEXATTN_GIVEN_HEAD_OFFSET = 8,   ///< For `head_offset`.
  FLEXATTN_GIVEN_STREAM = 16,       ///< For a run's `stream`.
  FLEXATTN_GIVEN_DROPOUT_SEED = 32  ///< For a run's `dropout_seed`.
};

/// How exact the matrix products must be, as in flexattn::Products.
enum { FLEXATTN_PRODUCTS_EXACT = 0, FLEXATTN_PRODUCTS_BF16 = 1, FLEXATTN_PRODUCTS_INT8 = 2 };

/// The options of a call, as in flexattn::AttentionOptions.
typedef struct flexattn_attention_options {
  uint64_t struct_size;
  uint64_t given;  ///< Bits such as FLEXATTN_GIVEN_SCALE.
  const flexattn_score_mod* score_mod;
  const flexattn_mask_mod* mask_mod;  ///< Give this or `block_mask`, not both.
  const flexattn_block_mask* block_mask;
  const flexattn_execution* execution;
  double scale;  ///< The default is 1 / sqrt(head size).
  int64_t q_offset;
  int64_t kv_offset;
  int64_t head_offset;
  flexattn_tensor sinks;
  flexattn_tensor lse;         ///< Output.
  flexattn_tensor max_scores;  ///< Output.
  flexattn_tensor q_offsets;
  flexattn_tensor kv_lens;
  flexattn_tensor status;    ///< Output, one i32 on the GPU, for flexattn_plan_check_status.
  uint64_t products;         ///< A FLEXATTN_PRODUCTS_*: what operands may be rounded to.
  flexattn_tensor k_scales;  ///< For the dense call's i8 or fp8 keys, as in flexattn_key_values.
  flexattn_tensor v_scales;
  flexattn_tensor selected;  ///< The blocks of keys that each query sees.
  int64_t selected_block;    ///< Their size. The default is 1.
  double dropout;            ///< The chance that a weight is zeroed.
  uint64_t dropout_seed;
} flexattn_attention_options;

/// One layer's keys and values, paged or packed, as in flexattn::KeyValues.
typedef struct flexattn_key_values {
  uint64_t struct_size;
  flexattn_tensor k;
  flexattn_tensor v;
  flexattn_tensor k_scales;
  flexattn_tensor v_scales;
} flexattn_key_values;

/// Which queries and keys belong to each request, as in flexattn::RaggedBatch.
typedef struct flexattn_ragged_batch {
  uint64_t struct_size;
  flexattn_tensor q_starts;
  flexattn_tensor kv_starts;
  flexattn_tensor kv_lens;
  flexattn_tensor page_table;
  flexattn_tensor parents;
  flexattn_tensor positions;
  int64_t window;           ///< By default there is none.
  uint64_t share_prefixes;  ///< 0 or 1.
  int64_t first_tokens;     ///< How many of a request's first keys the window does not hide.
  flexattn_tensor first_positions;
  flexattn_tensor skipped_pages;
} flexattn_ragged_batch;

/// The tensors are `[batch, heads, length, dim]`.
FLEXATTN_API flexattn_status flexattn_attention(const flexattn_tensor* q, const flexattn_tensor* k,
                                                const flexattn_tensor* v,
                                                const flexattn_tensor* out,
                                                const flexattn_attention_options* options,
                                                flexattn_error* error);
/// `q` and `out` are `[tokens, heads, dim]`.
FLEXATTN_API flexattn_status flexattn_attention_ragged(const flexattn_tensor* q,
                                                       const flexattn_key_values* kv,
                                                       const flexattn_tensor* out,
                                                       const flexattn_ragged_batch* batch,
                                                       const flexattn_attention_options* options,
                                                       flexattn_error* error);

/// The gradients of a loss, each with the sizes of the tensor that it is named after. `out` must be
/// given. The outputs are computed where they are set, and are overwritten, not added to.
typedef struct flexattn_gradients {
  uint64_t struct_size;
  flexattn_tensor out;    ///< Given, in the output's dtype.
  flexattn_tensor lse;    ///< Given, as f32, if the loss depends on the lse.
  flexattn_tensor q;      ///< Output, in q's dtype or f32.
  flexattn_tensor k;      ///< Output, likewise.
  flexattn_tensor v;      ///< Output, likewise.
  flexattn_tensor sinks;  ///< Output, as f32, bf16, f16 or f64.
  /// Outputs, like `sinks`, for the score mod's float tables of these names.
  const flexattn_capture* captures;
  int64_t capture_count;  ///< The length of `captures`.
} flexattn_gradients;

/// Takes the arguments of an earlier attention call, and reads the `out` and `options->lse` that it
/// wrote. Naming a table that the score mod does not read is an error.
FLEXATTN_API flexattn_status flexattn_attention_backward(
    const flexattn_tensor* q, const flexattn_tensor* k, const flexattn_tensor* v,
    const flexattn_tensor* out, const flexattn_gradients* gradients,
    const flexattn_attention_options* options, flexattn_error* error);
/// The same for a ragged batch, whose keys and values must be packed, and of q's dtype.
FLEXATTN_API flexattn_status flexattn_attention_backward_ragged(
    const flexattn_tensor* q, const flexattn_key_values* kv, const flexattn_tensor* out,
    const flexattn_ragged_batch* batch, const flexattn_gradients* gradients,
    const flexattn_attention_options* options, flexattn_error* error);

/// A checked and scheduled call: a flexattn::Plan. The `sinks`, `lse`, `max_scores` and `status`
/// that it was prepared with must stay valid while runs use them as defaults.
typedef struct flexattn_plan flexattn_plan;

/// What may differ between the runs of a plan, as in flexattn::RunOptions.
typedef struct flexattn_run_options {
  uint64_t struct_size;
  uint64_t given;  ///< Bits such as FLEXATTN_GIVEN_SCALE.
  /// With at least the plan's `workspace_bytes`, and up to 32 captures, a run allocates nothing.
  void* workspace;
  uint64_t workspace_bytes;  ///< The size of `workspace`.
  /// Other values for the score mod's tables of these names.
  const flexattn_capture* captures;
  int64_t capture_count;  ///< The length of `captures`.
  double scale;
  void* stream;
  flexattn_tensor sinks;
  flexattn_tensor lse;
  flexattn_tensor max_scores;
  flexattn_tensor status;
  flexattn_tensor k_scales;  ///< These two belong to the run's keys, and have no default.
  flexattn_tensor v_scales;
  flexattn_tensor selected;
  uint64_t dropout_seed;
} flexattn_run_options;

/// What a prepared plan needs, and where it runs.
typedef struct flexattn_plan_info {
  uint64_t struct_size;
  uint64_t workspace_bytes;  ///< The least size of a run's workspace.
  uint64_t backend;          ///< FLEXATTN_BACKEND_CPU, for example.
} flexattn_plan_info;

/// An empty plan.
FLEXATTN_API flexattn_status flexattn_plan_create(flexattn_plan** plan, flexattn_error* error);
/// Plans a call, in the memory of the one before. If it fails, the plan is empty.
FLEXATTN_API flexattn_status flexattn_plan_prepare(flexattn_plan* plan, const flexattn_tensor* q,
                                                   const flexattn_tensor* k,
                                                   const flexattn_tensor* v,
                                                   const flexattn_attention_options* options,
                                                   flexattn_error* error);
/// The same for a ragged batch.
FLEXATTN_API flexattn_status flexattn_plan_prepare_ragged(flexattn_plan* plan,
                                                          const flexattn_tensor* q,
                                                          const flexattn_key_values* kv,
                                                          const flexattn_ragged_batch* batch,
                                                          const flexattn_attention_options* options,
                                                          flexattn_error* error);
/// Runs a plan of flexattn_plan_prepare. Many threads may run one plan at once.
FLEXATTN_API flexattn_status flexattn_plan_run(const flexattn_plan* plan, const flexattn_tensor* q,
                                               const flexattn_tensor* k, const flexattn_tensor* v,
                                               const flexattn_tensor* out,
                                               const flexattn_run_options* options,
                                               flexattn_error* error);
/// Runs a plan of flexattn_plan_prepare_ragged.
FLEXATTN_API flexattn_status flexattn_plan_run_ragged(
    const flexattn_plan* plan, const flexattn_tensor* q, const flexattn_key_values* kv,
    const flexattn_tensor* out, const flexattn_run_options* options, flexattn_error* error);
/// Fails with the FLEXATTN_MOD_FAULT that a value read from `status` stands for, unless it is 0.
FLEXATTN_API flexattn_status flexattn_plan_check_status(const flexattn_plan* plan, int32_t value,
                                                        flexattn_error* error);
/// Describes a prepared plan.
FLEXATTN_API flexattn_status flexattn_plan_get_info(const flexattn_plan* plan,
                                                    flexattn_plan_info* info,
                                                    flexattn_error* error);
/// Says which backend, kernels and schedule the plan uses, and why.
FLEXATTN_API flexattn_status flexattn_plan_explain(const flexattn_plan* plan, char** text,
                                                   flexattn_error* error);
/// Frees the plan.
FLEXATTN_API void flexattn_plan_free(flexattn_plan* plan);

/// The same for flexattn_attention_backward. Of the `gradients` that it is prepared with it keeps
/// no tensor, but only which tables get one, and whether a `k` or `v` that the batch shares does.
/// With a workspace, a run that names no tables' gradients allocates nothing.
typedef struct flexattn_backward_plan flexattn_backward_plan;

/// An empty plan.
FLEXATTN_API flexattn_status flexattn_backward_plan_create(flexattn_backward_plan** plan,
                                                           flexattn_error* error);
/// Plans a call of flexattn_attention_backward. If it fails, the plan is empty.
FLEXATTN_API flexattn_status flexattn_backward_plan_prepare(
    flexattn_backward_plan* plan, const flexattn_tensor* q, const flexattn_tensor* k,
    const flexattn_tensor* v, const flexattn_gradients* gradients,
    const flexattn_attention_options* options, flexattn_error* error);
/// The same for a ragged batch.
FLEXATTN_API flexattn_status flexattn_backward_plan_prepare_ragged(
    flexattn_backward_plan* plan, const flexattn_tensor* q, const flexattn_key_values* kv,
    const flexattn_ragged_batch* batch, const flexattn_gradients* gradients,
    const flexattn_attention_options* options, flexattn_error* error);
/// Runs a dense plan. `options` are those of the forward run, whose `lse` it reads.
FLEXATTN_API flexattn_status flexattn_backward_plan_run(
    const flexattn_backward_plan* plan, const flexattn_tensor* q, const flexattn_tensor* k,
    const flexattn_tensor* v, const flexattn_tensor* out, const flexattn_gradients* gradients,
    const flexattn_run_options* options, flexattn_error* error);
/// Runs a ragged plan.
FLEXATTN_API flexattn_status flexattn_backward_plan_run_ragged(
    const flexattn_backward_plan* plan, const flexattn_tensor* q, const flexattn_key_values* kv,
    const flexattn_tensor* out, const flexattn_gradients* gradients,
    const flexattn_run_options* options, flexattn_error* error);
/// Describes a prepared plan.
FLEXATTN_API flexattn_status flexattn_backward_plan_get_info(const flexattn_backward_plan* plan,
                                                             flexattn_plan_info* info,
                                                             flexattn_error* error);
/// Frees the plan.
FLEXATTN_API void flexattn_backward_plan_free(flexattn_backward_plan* plan);

/// Attention over some of the keys, in f32, as in flexattn::AttentionState.
typedef struct flexattn_attention_state {
  flexattn_tensor out;
  flexattn_tensor lse;
} flexattn_attention_state;

/// The options of a merge, as in flexattn::MergeOptions.
typedef struct flexattn_merge_options {
  uint64_t struct_size;
  const flexattn_execution* execution;
  flexattn_tensor sinks;
  flexattn_tensor lse;  ///< Output.
} flexattn_merge_options;

/// Combines attention over disjoint sets of keys. With up to 16 parts it allocates nothing.
FLEXATTN_API flexattn_status flexattn_merge_states(const flexattn_attention_state* parts,
                                                   int64_t part_count, const flexattn_tensor* out,
                                                   const flexattn_merge_options* options,
                                                   flexattn_error* error);

#ifdef __cplusplus
}
#endif
