flexattn_add_test(cache slots_test.cc kv_cache_test.cc failing_new.cc)
target_link_libraries(cache_test PRIVATE flexattn_test_support)
