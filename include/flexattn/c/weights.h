#pragma once

/// @file
/// Part of flexattn/c_api.h: frozen weights, and a model's constants.

#include "flexattn/c/masks.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Frozen weights

/// A weight that is packed for the kernels: a flexattn::FrozenWeight, which is immutable.
typedef struct flexattn_weight flexattn_weight;

/// How a weight is frozen, as in flexattn::FreezeOptions.
typedef struct flexattn_freeze_options {
  uint64_t struct_size;
  uint64_t dtype;  ///< How it is stored. The default is the weight's own dtype.
  const flexattn_execution* execution;
  flexattn_tensor scales;  ///< Of a weight that is i8 already.
} flexattn_freeze_options;

/// What the functions of flexattn::FrozenWeight with these names return.
typedef struct flexattn_weight_info {
  uint64_t struct_size;
  int64_t out_features;
  int64_t in_features;
  uint64_t dtype;
  uint32_t gemm;  ///< FLEXATTN_GEMM_BUILTIN or FLEXATTN_GEMM_ONEDNN.
  uint32_t isa;
  double sparsity;  ///< The percentage, 0 to 100, of its elements in blocks that it left out.
  uint64_t bytes;
} flexattn_weight_info;

/// The options of flexattn_linear, as in flexattn::LinearOptions.
typedef struct flexattn_linear_options {
  uint64_t struct_size;
  const flexattn_execution* execution;
  void* workspace;
  uint64_t workspace_bytes;  ///< The size of `workspace`.
  flexattn_tensor bias;
  flexattn_tensor residual;
} flexattn_linear_options;

/// The options of flexattn_prune_blocks, as in flexattn::PruneOptions.
typedef struct flexattn_prune_options {
  uint64_t struct_size;
  double sparsity;     ///< The percentage, 0 to 100, of the blocks that become zero.
  int64_t block_rows;  ///< The default is 64.
  int64_t block_columns;
} flexattn_prune_options;

/// Packs one or more `[out_features, in_features]` tensors, stacked. It does not keep them.
FLEXATTN_API flexattn_status flexattn_weight_freeze(const flexattn_tensor* parts,
                                                    int64_t part_count,
                                                    const flexattn_freeze_options* options,
                                                    flexattn_weight** weight,
                                                    flexattn_error* error);
/// Describes the weight.
FLEXATTN_API flexattn_status flexattn_weight_get_info(const flexattn_weight* weight,
                                                      flexattn_weight_info* info,
                                                      flexattn_error* error);
/// Makes an f32 tensor of the values that it multiplies by.
FLEXATTN_API flexattn_status flexattn_weight_unpack(const flexattn_weight* weight,
                                                    flexattn_tensor* values, flexattn_error* error);
/// The workspace that flexattn_linear needs for up to `rows` rows.
FLEXATTN_API flexattn_status flexattn_weight_workspace_bytes(const flexattn_weight* weight,
                                                             int64_t rows,
                                                             const flexattn_execution* execution,
                                                             uint64_t* bytes,
                                                             flexattn_error* error);
/// Frees the handle.
FLEXATTN_API void flexattn_weight_free(flexattn_weight* weight);

/// out = x weight^T + bias + residual
FLEXATTN_API flexattn_status flexattn_linear(const flexattn_tensor* x,
                                             const flexattn_weight* weight,
                                             const flexattn_tensor* out,
                                             const flexattn_linear_options* options,
                                             flexattn_error* error);
/// Makes a copy of `weight` in which the blocks of least mean square are zero.
FLEXATTN_API flexattn_status flexattn_prune_blocks(const flexattn_tensor* weight,
                                                   const flexattn_prune_options* options,
                                                   flexattn_tensor* pruned, flexattn_error* error);

// ---- A model's constants

/// A store of tensors, weights, mods and block masks by name: a flexattn::Constants.
typedef struct flexattn_constants flexattn_constants;
/// What flexattn_constants_freeze did.
typedef struct flexattn_freeze_report flexattn_freeze_report;

/// What a name in a store holds, as in flexattn::ConstantKind.
enum {
  FLEXATTN_CONSTANT_MISSING = 0,  ///< There is no such entry.
  FLEXATTN_CONSTANT_TENSOR = 1,
  FLEXATTN_CONSTANT_FROZEN = 2,
  FLEXATTN_CONSTANT_PRUNED = 3,
  FLEXATTN_CONSTANT_MASK_MOD = 4,
  FLEXATTN_CONSTANT_SCORE_MOD = 5,
  FLEXATTN_CONSTANT_BLOCK_MASK = 6,
  FLEXATTN_CONSTANT_UNREADABLE = 7
};
/// What freezing did with an entry, as in flexattn::FreezeOutcome.
enum { FLEXATTN_FREEZE_FREED = 0, FLEXATTN_FREEZE_KEPT = 1, FLEXATTN_FREEZE_SKIPPED = 2 };

/// One weight to freeze, as in flexattn::FreezeRequest.
typedef struct flexattn_freeze_request {
  uint64_t struct_size;
  const char* name;
  const char* const* parts;  ///< Tensors to stack. The default is the entry `name` itself.
  int64_t part_count;        ///< The length of `parts`.
  const char* scales;        ///< The tensor that holds the scales of a weight that is i8 already.
} flexattn_freeze_request;

/// The totals of a report, as in flexattn::FreezeReport.
typedef struct flexattn_freeze_totals {
  uint64_t struct_size;
  int64_t entries;  ///< The number of entries.
  uint64_t freed_bytes;
  uint64_t kept_bytes;
  uint64_t packed_bytes;
} flexattn_freeze_totals;

/// One original, as in flexattn::FreezeReport::Entry. Its strings hold as long as the report.
typedef struct flexattn_freeze_entry {
  uint64_t struct_size;
  const char* name;
  const char* reason;  ///< Why it was kept or skipped.
  uint64_t outcome;    ///< FLEXATTN_FREEZE_*
  uint64_t bytes;
} flexattn_freeze_entry;

/// An empty store.
FLEXATTN_API flexattn_status flexattn_constants_create(flexattn_constants** constants,
                                                       flexattn_error* error);
/// Frees the store, and drops its references.
FLEXATTN_API void flexattn_constants_free(flexattn_constants* constants);
/// Adds the tensors whose names start with `prefix`, which may be NULL. `path` is a safetensors
/// file, or a checkpoint's index or folder.
FLEXATTN_API flexattn_status flexattn_constants_load(flexattn_constants* constants,
                                                     const char* path, const char* prefix,
                                                     flexattn_error* error);
/// Removes an entry.
FLEXATTN_API flexattn_status flexattn_constants_erase(flexattn_constants* constants,
                                                      const char* name, flexattn_error* error);
/// `kind` is a FLEXATTN_CONSTANT_*.
FLEXATTN_API flexattn_status flexattn_constants_kind(const flexattn_constants* constants,
                                                     const char* name, uint32_t* kind,
                                                     flexattn_error* error);
/// `count` sorted names, one after another, each with its NUL. Free them as one string.
FLEXATTN_API flexattn_status flexattn_constants_names(const flexattn_constants* constants,
                                                      char** names, int64_t* count,
                                                      flexattn_error* error);

///@{
/// Each adds an entry, or replaces one. For freezing to free a tensor, give it an owner, and free
/// your own reference after this.
FLEXATTN_API flexattn_status flexattn_constants_set_tensor(flexattn_constants* constants,
                                                           const char* name,
                                                           const flexattn_tensor* value,
                                                           flexattn_error* error);
FLEXATTN_API flexattn_status flexattn_constants_set_weight(flexattn_constants* constants,
                                                           const char* name,
                                                           const flexattn_weight* value,
                                                           flexattn_error* error);
FLEXATTN_API flexattn_status flexattn_constants_set_mask_mod(flexattn_constants* constants,
                                                             const char* name,
                                                             const flexattn_mask_mod* value,
                                                             flexattn_error* error);
FLEXATTN_API flexattn_status flexattn_constants_set_score_mod(flexattn_constants* constants,
                                                              const char* name,
                                                              const flexattn_score_mod* value,
                                                              flexattn_error* error);
FLEXATTN_API flexattn_status flexattn_constants_set_block_mask(flexattn_constants* constants,
                                                               const char* name,
                                                               const flexattn_block_mask* value,
                                                               flexattn_error* error);
///@}

///@{
/// Each gives a new reference to an entry's value, which the caller releases or frees.
FLEXATTN_API flexattn_status flexattn_constants_tensor(const flexattn_constants* constants,
                                                       const char* name, flexattn_tensor* value,
                                                       flexattn_error* error);
FLEXATTN_API flexattn_status flexattn_constants_weight(const flexattn_constants* constants,
                                                       const char* name, flexattn_weight** value,
                                                       flexattn_error* error);
FLEXATTN_API flexattn_status flexattn_constants_mask_mod(const flexattn_constants* constants,
                                                         const char* name,
                                                         flexattn_mask_mod** value,
                                                         flexattn_error* error);
FLEXATTN_API flexattn_status flexattn_constants_score_mod(const flexattn_constants* constants,
                                                          const char* name,
                                                          flexattn_score_mod** value,
                                                          flexattn_error* error);
FLEXATTN_API flexattn_status flexattn_constants_block_mask(const flexattn_constants* constants,
                                                           const char* name,
                                                           flexattn_block_mask** value,
                                                           flexattn_error* error);
///@}

/// Packs the weights one by one, and frees each original that nothing else shares. `report` may
/// be NULL.
FLEXATTN_API flexattn_status flexattn_constants_freeze(
    flexattn_constants* constants, const flexattn_freeze_request* requests, int64_t request_count,
    const flexattn_freeze_options* options, flexattn_freeze_report** report, flexattn_error* error);
/// The number of the report's entries, and the sums of their bytes.
FLEXATTN_API flexattn_status flexattn_freeze_report_totals(const flexattn_freeze_report* report,
                                                           flexattn_freeze_totals* totals,
                                                           flexattn_error* error);
/// One of those entries, counting from 0.
FLEXATTN_API flexattn_status flexattn_freeze_report_entry(const flexattn_freeze_report* report,
                                                          int64_t index,
                                                          flexattn_freeze_entry* entry,
                                                          flexattn_error* error);
/// A line for each entry, and the totals.
FLEXATTN_API flexattn_status flexattn_freeze_report_print(const flexattn_freeze_report* report,
                                                          char** text, flexattn_error* error);
/// Frees the report.
FLEXATTN_API void flexattn_freeze_report_free(flexattn_freeze_report* report);

#ifdef __cplusplus
}
#endif
