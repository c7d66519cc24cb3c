flexattn_add_test(cpu)
flexattn_add_joined_sources(cpu_test
  engines_test.cc mod_loops_test.cc prefetcher_test.cc provider_test.cc)
target_link_libraries(cpu_test PRIVATE flexattn_test_support OpenMP::OpenMP_CXX)
