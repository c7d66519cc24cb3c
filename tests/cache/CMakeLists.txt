flexattn_add_test(cache)
flexattn_add_joined_sources(cache_test
  kv_cache_test.cc quantized_test.cc slots_test.cc streams_test.cc tenants_test.cc)
target_link_libraries(cache_test PRIVATE flexattn_failing_new)
