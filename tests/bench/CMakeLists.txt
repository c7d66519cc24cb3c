if(FLEXATTN_BUILD_TOOL)
  flexattn_add_test(bench bench_test.cc)
  target_link_libraries(bench_test PRIVATE flexattn_bench)
endif()
