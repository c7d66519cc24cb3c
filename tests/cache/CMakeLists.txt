flexattn_add_test(cache slots_test.cc kv_cache_test.cc quantized_test.cc tenants_test.cc streams_test.cc)
target_link_libraries(cache_test PRIVATE flexattn_failing_new)
