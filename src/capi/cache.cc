// The KV cache, and pages that the caller manages.

#include "capi/convert.h"

using namespace flexattn;
using namespace flexattn::capi;

namespace {

KvCacheOptions to_options(const flexattn_cache_options* options) {
  const flexattn_cache_options given = read(options, "options");
  KvCacheOptions result{.kv_heads = given.kv_heads,
                        .qk_dim = given.qk_dim,
                        .v_dim = unless_zero(given.v_dim),
                        .latent = boolean(given.latent, "latent"),
                        .memory = buffer(given.memory, given.memory_bytes, "memory"),
                        .center_keys = !boolean(given.plain_keys, "plain_keys")};
  if (given.v_dtype != 0) {
    result.v_dtype = to_dtype(given.v_dtype, "v_dtype");
  }
  result.dtype = given.dtype != 0 ? to_dtype(given.dtype, "dtype") : result.dtype;
  result.page_size = unless_zero(given.page_size).value_or(result.page_size);
  for (const flexattn_layer_group& group : read_array(given.groups, given.group_count, "groups")) {
    const auto layers = array(group.layers, group.layer_count, "layers");
    result.groups.push_back({.layers = {layers.begin(), layers.end()},
                             .pages = group.pages,
                             .window = unless_zero(group.window),
                             .first_tokens = group.first_tokens});
  }
  return result;
}

template <class Handle>
auto& cache_of(Handle* cache) {
  return deref(cache, "cache").value;
}

// Calls `use` with the step in its C++ form.
template <class Use>
auto with_step(flexattn_cache* cache, const flexattn_append* step, std::int64_t count,
               const Use& use) {
  const std::scoped_lock lock(deref(cache, "cache").step_mutex);
  std::vector<Append>& copy = cache->step;
  {
    const ForkGuard whole;
    copy.clear();
    for (const flexattn_append& request : array(step, count, "step")) {
      copy.push_back({SequenceId{request.sequence}, request.tokens});
    }
  }
  return use(copy);
}

}  // namespace

flexattn_status flexattn_write_slots(const flexattn_key_values* pages, const flexattn_tensor* slots,
                                     const flexattn_tensor* k, const flexattn_tensor* v,
                                     const flexattn_execution* execution, flexattn_error* error) {
  return call(error, [&] {
    write_slots(to_key_values(pages, "pages"), required(slots, "slots"), required(k, "k"),
                optional(v, "v"), to_execution(execution));
  });
}

flexattn_status flexattn_read_slots(const flexattn_key_values* pages, const flexattn_tensor* slots,
                                    const flexattn_tensor* k, const flexattn_tensor* v,
                                    const flexattn_execution* execution, flexattn_error* error) {
  return call(error, [&] {
    read_slots(to_key_values(pages, "pages"), required(slots, "slots"), optional(k, "k"),
               optional(v, "v"), to_execution(execution));
  });
}

flexattn_status flexattn_cache_bytes_needed(const flexattn_cache_options* options, uint64_t* bytes,
                                            flexattn_error* error) {
  return give(bytes, error, [&] { return KvCache::bytes_needed(to_options(options)); });
}

flexattn_status flexattn_cache_create(const flexattn_cache_options* options, flexattn_cache** cache,
                                      flexattn_error* error) {
  return create(cache, error, [&] { return KvCache(to_options(options)); });
}

void flexattn_cache_free(flexattn_cache* cache) { delete cache; }

flexattn_status flexattn_cache_get_info(const flexattn_cache* cache, flexattn_cache_info* info,
                                        flexattn_error* error) {
  return call(error, [&] {
    const KvCacheOptions& options = cache_of(cache).options();
    write(info, "info",
          {.struct_size = 0,
           .layers = cache->value.layers(),
           .groups = static_cast<std::int32_t>(options.groups.size()),
           .kv_heads = options.kv_heads,
           .qk_dim = options.qk_dim,
           .v_dim = options.v_dim.value_or(options.qk_dim),
           .latent = options.latent ? 1U : 0U,
           .dtype = number_of(options.dtype),
           .page_size = options.page_size,
           .v_dtype = number_of(options.v_dtype.value_or(options.dtype)),
           .plain_keys = options.center_keys ? 0U : 1U});
  });
}

flexattn_status flexattn_cache_group_of(const flexattn_cache* cache, int32_t layer, int32_t* group,
                                        flexattn_error* error) {
  return give(group, error, [&] { return cache_of(cache).group_of(layer); });
}

flexattn_status flexattn_cache_add(flexattn_cache* cache, flexattn_sequence* sequence,
                                   flexattn_error* error) {
  return flexattn_cache_add_at(cache, 0, sequence, error);
}

flexattn_status flexattn_cache_add_at(flexattn_cache* cache, int64_t position,
                                      flexattn_sequence* sequence, flexattn_error* error) {
  return give(sequence, error,
              [&] { return static_cast<flexattn_sequence>(cache_of(cache).add(position)); });
}

flexattn_status flexattn_cache_fork(flexattn_cache* cache, flexattn_sequence parent, int64_t length,
                                    flexattn_sequence* sequence, flexattn_error* error) {
  return give(sequence, error, [&] {
    return static_cast<flexattn_sequence>(cache_of(cache).fork(
        SequenceId{parent}, length == -1 ? std::nullopt : std::optional(length)));
  });
}

flexattn_status flexattn_cache_release(flexattn_cache* cache, flexattn_sequence sequence,
                                       flexattn_error* error) {
  return call(error, [&] { cache_of(cache).release(SequenceId{sequence}); });
}

flexattn_status flexattn_cache_saved_bytes(const flexattn_cache* cache, flexattn_sequence sequence,
                                           uint64_t* bytes, flexattn_error* error) {
  return give(bytes, error, [&] { return cache_of(cache).saved_bytes(SequenceId{sequence}); });
}

flexattn_status flexattn_cache_save(const flexattn_cache* cache, flexattn_sequence sequence,
                                    void* memory, uint64_t bytes, flexattn_error* error) {
  return call(error,
              [&] { cache_of(cache).save(SequenceId{sequence}, buffer(memory, bytes, "memory")); });
}

flexattn_status flexattn_cache_restore(flexattn_cache* cache, const void* memory, uint64_t bytes,
                                       flexattn_sequence* sequence, flexattn_error* error) {
  return give(sequence, error, [&] {
    return static_cast<flexattn_sequence>(
        cache_of(cache).restore(buffer(const_cast<void*>(memory), bytes, "memory")));
  });
}

flexattn_status flexattn_cache_truncate(flexattn_cache* cache, flexattn_sequence sequence,
                                        int64_t length, flexattn_error* error) {
  return call(error, [&] { cache_of(cache).truncate(SequenceId{sequence}, length); });
}

flexattn_status flexattn_cache_keep(flexattn_cache* cache, flexattn_sequence sequence,
                                    int64_t start, const int64_t* accepted, int64_t accepted_count,
                                    flexattn_error* error) {
  return call(error, [&] {
    cache_of(cache).keep(SequenceId{sequence}, start, array(accepted, accepted_count, "accepted"));
  });
}

flexattn_status flexattn_cache_length(const flexattn_cache* cache, flexattn_sequence sequence,
                                      int64_t* length, flexattn_error* error) {
  return give(length, error, [&] { return cache_of(cache).length(SequenceId{sequence}); });
}

flexattn_status flexattn_cache_first_held(const flexattn_cache* cache, flexattn_sequence sequence,
                                          int32_t group, int64_t* position, flexattn_error* error) {
  return give(position, error,
              [&] { return cache_of(cache).first_held(SequenceId{sequence}, group); });
}

flexattn_status flexattn_cache_read(const flexattn_cache* cache, flexattn_sequence sequence,
                                    int32_t layer, int64_t begin, const flexattn_tensor* k,
                                    const flexattn_tensor* v, const flexattn_execution* execution,
                                    flexattn_error* error) {
  return call(error, [&] {
    cache_of(cache).read(SequenceId{sequence}, layer, begin, optional(k, "k"), optional(v, "v"),
                         to_execution(execution));
  });
}

flexattn_status flexattn_cache_pages_free(const flexattn_cache* cache, int32_t group,
                                          int64_t* pages, flexattn_error* error) {
  return give(pages, error, [&] { return cache_of(cache).pages_free(group); });
}

flexattn_status flexattn_cache_trim(flexattn_cache* cache, flexattn_error* error) {
  return call(error, [&] { cache_of(cache).trim(); });
}

flexattn_status flexattn_cache_pages_needed(flexattn_cache* cache, const flexattn_append* step,
                                            int64_t request_count, int32_t group, int64_t* pages,
                                            flexattn_error* error) {
  return give(pages, error, [&] {
    return with_step(cache, step, request_count, [&](std::span<const Append> appends) {
      return cache->value.pages_needed(appends, group);
    });
  });
}

flexattn_status flexattn_cache_reserve(flexattn_cache* cache, const flexattn_append* step,
                                       int64_t request_count, flexattn_error* error) {
  return call(error, [&] {
    with_step(cache, step, request_count,
              [&](std::span<const Append> appends) { cache->value.reserve(appends); });
  });
}

flexattn_status flexattn_cache_cancel(flexattn_cache* cache, flexattn_error* error) {
  return call(error, [&] { cache_of(cache).cancel(); });
}

flexattn_status flexattn_cache_write(flexattn_cache* cache, int32_t layer, const flexattn_tensor* k,
                                     const flexattn_tensor* v, const flexattn_execution* execution,
                                     flexattn_error* error) {
  return call(error, [&] {
    cache_of(cache).write(layer, required(k, "k"), optional(v, "v"), to_execution(execution));
  });
}

flexattn_status flexattn_cache_layer(const flexattn_cache* cache, int32_t layer,
                                     flexattn_key_values* pages, flexattn_error* error) {
  return call(error, [&] {
    const KeyValues& kv = cache_of(cache).layer(layer);
    write(pages, "pages",
          {0, borrowed(kv.k), borrowed(kv.v), borrowed(kv.k_scales), borrowed(kv.v_scales)});
  });
}

flexattn_status flexattn_cache_batch(const flexattn_cache* cache, int32_t group,
                                     flexattn_ragged_batch* batch, flexattn_error* error) {
  return call(error, [&] {
    const RaggedBatch step = cache_of(cache).batch(group);
    flexattn_ragged_batch result{};
    result.q_starts = borrowed(step.q_starts);
    result.kv_lens = borrowed(step.kv_lens);
    result.page_table = borrowed(step.page_table);
    result.window = step.window.value_or(0);
    result.first_tokens = step.first_tokens;
    result.first_positions = borrowed(step.first_positions);
    result.skipped_pages = borrowed(step.skipped_pages);
    write(batch, "batch", result);
  });
}

flexattn_status flexattn_cache_slots(const flexattn_cache* cache, int32_t group,
                                     flexattn_tensor* slots, flexattn_error* error) {
  return give(slots, error, [&] { return borrowed(cache_of(cache).slots(group)); });
}
