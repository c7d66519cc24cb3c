#pragma once

/// @file
/// Part of flexattn/c_api.h: the KV cache.

#include "flexattn/c/attention.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Stores tokens in pages that the caller manages. Here and below, an optional `k` or `v` may be
/// NULL.
FLEXATTN_API flexattn_status flexattn_write_slots(
    const flexattn_key_values* pages, const flexattn_tensor* slots, const flexattn_tensor* k,
    const flexattn_tensor* v, const flexattn_execution* execution, flexattn_error* error);
/// Copies tokens out of such pages, with the scales applied.
FLEXATTN_API flexattn_status flexattn_read_slots(const flexattn_key_values* pages,
                                                 const flexattn_tensor* slots,
                                                 const flexattn_tensor* k, const flexattn_tensor* v,
                                                 const flexattn_execution* execution,
                                                 flexattn_error* error);

/// A flexattn::KvCache. Any thread may make any call on it, but for flexattn_cache_free.
typedef struct flexattn_cache flexattn_cache;
/// Names a sequence of one cache. It is never 0.
typedef uint64_t flexattn_sequence;

/// Layers that share a window and a pool of pages, as in flexattn::LayerGroup.
typedef struct flexattn_layer_group {
  uint64_t struct_size;
  const int32_t* layers;
  int64_t layer_count;  ///< The length of `layers`.
  int64_t pages;
  int64_t window;        ///< The default keeps every token.
  int64_t first_tokens;  ///< How many of a sequence's first tokens outlast the window.
} flexattn_layer_group;

/// The shape of a cache, as in flexattn::KvCacheOptions.
typedef struct flexattn_cache_options {
  uint64_t struct_size;
  const flexattn_layer_group* groups;
  int64_t group_count;  ///< The length of `groups`.
  int64_t kv_heads;
  int64_t qk_dim;
  int64_t v_dim;          ///< The default is `qk_dim`.
  uint32_t latent;        ///< 0 or 1.
  uint32_t dtype;         ///< The default is bf16.
  int64_t page_size;      ///< The default is 32.
  void* memory;           ///< It must outlive the cache. By default the cache maps its own.
  uint64_t memory_bytes;  ///< The size of `memory`.
  uint32_t v_dtype;       ///< The default is `dtype`.
  uint32_t plain_keys;    ///< 1 stores quantized keys as they come, without centering them.
} flexattn_cache_options;

/// A cache's flexattn_cache_options, with the defaults filled in.
typedef struct flexattn_cache_info {
  uint64_t struct_size;
  int32_t layers;    ///< The number of layers.
  int32_t groups;    ///< The number of groups.
  int64_t kv_heads;  ///< The heads of keys and values in a layer.
  int64_t qk_dim;    ///< The elements of a key.
  int64_t v_dim;
  uint32_t latent;
  uint32_t dtype;
  int64_t page_size;
  uint32_t v_dtype;
  uint32_t plain_keys;
} flexattn_cache_info;

/// One request of a step, as in flexattn::Append.
typedef struct flexattn_append {
  flexattn_sequence sequence;
  int64_t tokens;
} flexattn_append;

/// The size that `options->memory` must have.
FLEXATTN_API flexattn_status flexattn_cache_bytes_needed(const flexattn_cache_options* options,
                                                         uint64_t* bytes, flexattn_error* error);
/// A cache with no sequences.
FLEXATTN_API flexattn_status flexattn_cache_create(const flexattn_cache_options* options,
                                                   flexattn_cache** cache, flexattn_error* error);
/// Frees the cache, after which no view of its pages is valid.
FLEXATTN_API void flexattn_cache_free(flexattn_cache* cache);
/// Describes the cache.
FLEXATTN_API flexattn_status flexattn_cache_get_info(const flexattn_cache* cache,
                                                     flexattn_cache_info* info,
                                                     flexattn_error* error);
/// The index of the group that has `layer`.
FLEXATTN_API flexattn_status flexattn_cache_group_of(const flexattn_cache* cache, int32_t layer,
                                                     int32_t* group, flexattn_error* error);

/// A new, empty sequence.
FLEXATTN_API flexattn_status flexattn_cache_add(flexattn_cache* cache, flexattn_sequence* sequence,
                                                flexattn_error* error);
/// The same for a sequence whose first token will be at `position`, which is then its length.
FLEXATTN_API flexattn_status flexattn_cache_add_at(flexattn_cache* cache, int64_t position,
                                                   flexattn_sequence* sequence,
                                                   flexattn_error* error);
/// A new sequence of the first `length` tokens of `parent`, or of all of them if it is -1.
FLEXATTN_API flexattn_status flexattn_cache_fork(flexattn_cache* cache, flexattn_sequence parent,
                                                 int64_t length, flexattn_sequence* sequence,
                                                 flexattn_error* error);
/// Ends a sequence, and frees the pages that no fork shares.
FLEXATTN_API flexattn_status flexattn_cache_release(flexattn_cache* cache,
                                                    flexattn_sequence sequence,
                                                    flexattn_error* error);
/// The size of the memory that flexattn_cache_save needs for a sequence.
FLEXATTN_API flexattn_status flexattn_cache_saved_bytes(const flexattn_cache* cache,
                                                        flexattn_sequence sequence, uint64_t* bytes,
                                                        flexattn_error* error);
/// Copies a sequence to memory of exactly that size, after which it may be released.
FLEXATTN_API flexattn_status flexattn_cache_save(const flexattn_cache* cache,
                                                 flexattn_sequence sequence, void* memory,
                                                 uint64_t bytes, flexattn_error* error);
/// Makes a new sequence of a saved one, with the same bits.
FLEXATTN_API flexattn_status flexattn_cache_restore(flexattn_cache* cache, const void* memory,
                                                    uint64_t bytes, flexattn_sequence* sequence,
                                                    flexattn_error* error);
/// Keeps the first `length` tokens.
FLEXATTN_API flexattn_status flexattn_cache_truncate(flexattn_cache* cache,
                                                     flexattn_sequence sequence, int64_t length,
                                                     flexattn_error* error);
/// Keeps the first `start` tokens, then those at start + accepted[i].
FLEXATTN_API flexattn_status flexattn_cache_keep(flexattn_cache* cache, flexattn_sequence sequence,
                                                 int64_t start, const int64_t* accepted,
                                                 int64_t accepted_count, flexattn_error* error);
/// The position of the sequence's next token.
FLEXATTN_API flexattn_status flexattn_cache_length(const flexattn_cache* cache,
                                                   flexattn_sequence sequence, int64_t* length,
                                                   flexattn_error* error);
/// The position from which the group holds every token of the sequence.
FLEXATTN_API flexattn_status flexattn_cache_first_held(const flexattn_cache* cache,
                                                       flexattn_sequence sequence, int32_t group,
                                                       int64_t* position, flexattn_error* error);
/// Copies out the tokens from position `begin` on that fill `k` and `v`.
FLEXATTN_API flexattn_status flexattn_cache_read(const flexattn_cache* cache,
                                                 flexattn_sequence sequence, int32_t layer,
                                                 int64_t begin, const flexattn_tensor* k,
                                                 const flexattn_tensor* v,
                                                 const flexattn_execution* execution,
                                                 flexattn_error* error);

/// How many of the group's pages no sequence holds.
FLEXATTN_API flexattn_status flexattn_cache_pages_free(const flexattn_cache* cache, int32_t group,
                                                       int64_t* pages, flexattn_error* error);
/// Gives the memory of the free pages back to the system.
FLEXATTN_API flexattn_status flexattn_cache_trim(flexattn_cache* cache, flexattn_error* error);
/// By how much reserving `step` would lower the group's free pages. It can be negative.
FLEXATTN_API flexattn_status flexattn_cache_pages_needed(flexattn_cache* cache,
                                                         const flexattn_append* step,
                                                         int64_t request_count, int32_t group,
                                                         int64_t* pages, flexattn_error* error);
/// Starts a step.
FLEXATTN_API flexattn_status flexattn_cache_reserve(flexattn_cache* cache,
                                                    const flexattn_append* step,
                                                    int64_t request_count, flexattn_error* error);
/// Takes the current step back, and ends it.
FLEXATTN_API flexattn_status flexattn_cache_cancel(flexattn_cache* cache, flexattn_error* error);
/// Stores one layer of the step's new tokens, in the step's order.
FLEXATTN_API flexattn_status flexattn_cache_write(flexattn_cache* cache, int32_t layer,
                                                  const flexattn_tensor* k,
                                                  const flexattn_tensor* v,
                                                  const flexattn_execution* execution,
                                                  flexattn_error* error);
/// Views, with no owner, that hold as long as the cache.
FLEXATTN_API flexattn_status flexattn_cache_layer(const flexattn_cache* cache, int32_t layer,
                                                  flexattn_key_values* pages,
                                                  flexattn_error* error);
/// The step's batch, as views with no owner that hold until the step ends. The upper bits of the
/// page table's `flags` name the step, so that later use is an error.
FLEXATTN_API flexattn_status flexattn_cache_batch(const flexattn_cache* cache, int32_t group,
                                                  flexattn_ragged_batch* batch,
                                                  flexattn_error* error);
/// The slots of the step's new tokens, as such a view. Call it before your own code writes them.
FLEXATTN_API flexattn_status flexattn_cache_slots(const flexattn_cache* cache, int32_t group,
                                                  flexattn_tensor* slots, flexattn_error* error);

#ifdef __cplusplus
}
#endif
