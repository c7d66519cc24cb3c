target_sources(flexattn_objects PRIVATE
  kv_cache.cc layer_access.cc ledger.cc pages.cc rows.cc slots.cc step.cc storage.cc)
