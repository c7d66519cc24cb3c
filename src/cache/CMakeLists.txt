target_sources(flexattn_objects PRIVATE
  kv_cache.cc layer_access.cc ledger.cc pages.cc key_offsets.cc saving.cc slots.cc step.cc storage.cc)
