flexattn_add_joined_sources(flexattn_objects
  key_offsets.cc kv_cache.cc layer_access.cc ledger.cc pages.cc saving.cc slots.cc step.cc
  storage.cc)
