#pragma once

/// @file
/// Part of flexattn/c_api.h: mods and block masks.

#include "flexattn/c/core.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Mods

/// Says whether a query sees a key: a flexattn::MaskMod, which is immutable.
typedef struct flexattn_mask_mod flexattn_mask_mod;
/// Changes a score before the softmax: a flexattn::ScoreMod, which is immutable.
typedef struct flexattn_score_mod flexattn_score_mod;

/// A table, and what a mod's text calls it.
typedef struct flexattn_capture {
  const char* name;        ///< Its name in the text.
  flexattn_tensor values;  ///< Of any rank and strides.
} flexattn_capture;

/// From a Python expression such as "(q >= kv) & (doc[q] == doc[kv])". It views the tables.
FLEXATTN_API flexattn_status flexattn_mask_mod_parse(const char* text,
                                                     const flexattn_capture* captures,
                                                     int64_t capture_count, flexattn_mask_mod** mod,
                                                     flexattn_error* error);
/// Text that parses to the same mod.
FLEXATTN_API flexattn_status flexattn_mask_mod_print(const flexattn_mask_mod* mod, char** text,
                                                     flexattn_error* error);
/// Frees the handle.
FLEXATTN_API void flexattn_mask_mod_free(flexattn_mask_mod* mod);

/// From a Python expression such as "50 * tanh(score / 50)". It views the tables.
FLEXATTN_API flexattn_status flexattn_score_mod_parse(const char* text,
                                                      const flexattn_capture* captures,
                                                      int64_t capture_count,
                                                      flexattn_score_mod** mod,
                                                      flexattn_error* error);
/// Text that parses to the same mod.
FLEXATTN_API flexattn_status flexattn_score_mod_print(const flexattn_score_mod* mod, char** text,
                                                      flexattn_error* error);
/// Frees the handle.
FLEXATTN_API void flexattn_score_mod_free(flexattn_score_mod* mod);

// ---- Block masks

/// Which blocks are empty, partial or full: a flexattn::BlockMask, which is immutable.
typedef struct flexattn_block_mask flexattn_block_mask;

/// The positions that a mask covers, and its blocks, as in flexattn::BlockMaskOptions.
typedef struct flexattn_block_mask_options {
  uint64_t struct_size;
  int64_t batch;  ///< By default one mask serves every batch entry.
  int64_t heads;  ///< By default one mask serves every head.
  int64_t q_len;
  int64_t kv_len;
  int64_t q_block;  ///< The default is 128.
  int64_t kv_block;
  const flexattn_execution* execution;
} flexattn_block_mask_options;

/// PyTorch's eight index tensors, as in flexattn::BlockIndices.
typedef struct flexattn_block_indices {
  flexattn_tensor kv_num_blocks;
  flexattn_tensor kv_indices;
  flexattn_tensor full_kv_num_blocks;
  flexattn_tensor full_kv_indices;
  flexattn_tensor q_num_blocks;
  flexattn_tensor q_indices;
  flexattn_tensor full_q_num_blocks;
  flexattn_tensor full_q_indices;
} flexattn_block_indices;

/// What the functions of flexattn::BlockMask with these names return.
typedef struct flexattn_block_mask_info {
  uint64_t struct_size;
  int64_t batch;  ///< 0 if the mask serves any number.
  int64_t heads;  ///< Likewise.
  int64_t q_len;
  int64_t kv_len;
  int64_t q_block;
  int64_t kv_block;
  int64_t q_blocks;  ///< The grid's size in blocks.
  int64_t kv_blocks;
  double sparsity;  ///< The percentage, 0 to 100, of query-key pairs that lie in empty blocks.
  uint64_t bytes;
} flexattn_block_mask_info;

/// The kinds of block, as in flexattn::BlockKind.
enum { FLEXATTN_BLOCK_EMPTY = 0, FLEXATTN_BLOCK_PARTIAL = 1, FLEXATTN_BLOCK_FULL = 2 };

/// Classifies each block, and copies the mod's tables.
FLEXATTN_API flexattn_status flexattn_block_mask_create(const flexattn_mask_mod* mod,
                                                        const flexattn_block_mask_options* options,
                                                        flexattn_block_mask** mask,
                                                        flexattn_error* error);
/// Here and in the two `with` functions, a NULL `mod` shows all of each partial block.
FLEXATTN_API flexattn_status flexattn_block_mask_from_indices(
    const flexattn_block_indices* indices, const flexattn_mask_mod* mod,
    const flexattn_block_mask_options* options, flexattn_block_mask** mask, flexattn_error* error);
/// Makes all eight tensors, as int32.
FLEXATTN_API flexattn_status flexattn_block_mask_to_indices(const flexattn_block_mask* mask,
                                                            flexattn_block_indices* indices,
                                                            flexattn_error* error);
/// flexattn_tensor_release for each of the eight.
FLEXATTN_API void flexattn_block_indices_release(flexattn_block_indices* indices);
/// The query blocks [begin, end).
FLEXATTN_API flexattn_status flexattn_block_mask_slice(const flexattn_block_mask* mask,
                                                       int64_t begin, int64_t end,
                                                       flexattn_block_mask** result,
                                                       flexattn_error* error);
/// The same blocks, with a snapshot of another mod for the partial ones.
FLEXATTN_API flexattn_status flexattn_block_mask_with_mod(const flexattn_block_mask* mask,
                                                          const flexattn_mask_mod* mod,
                                                          flexattn_block_mask** result,
                                                          flexattn_error* error);
/// The same, but each call reads the mod's tables as they are then.
FLEXATTN_API flexattn_status flexattn_block_mask_with_live_mod(const flexattn_block_mask* mask,
                                                               const flexattn_mask_mod* mod,
                                                               flexattn_block_mask** result,
                                                               flexattn_error* error);
/// Describes the mask.
FLEXATTN_API flexattn_status flexattn_block_mask_get_info(const flexattn_block_mask* mask,
                                                          flexattn_block_mask_info* info,
                                                          flexattn_error* error);
/// `kind` is a FLEXATTN_BLOCK_*.
FLEXATTN_API flexattn_status flexattn_block_mask_block(const flexattn_block_mask* mask, int64_t b,
                                                       int64_t h, int64_t q_block, int64_t kv_block,
                                                       uint32_t* kind, flexattn_error* error);
/// Frees the handle.
FLEXATTN_API void flexattn_block_mask_free(flexattn_block_mask* mask);

#ifdef __cplusplus
}
#endif
