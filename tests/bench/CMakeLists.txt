if(NOT FLEXATTN_BUILD_TOOL)
  return()
endif()

flexattn_add_test(bench bench_test.cc)
target_link_libraries(bench_test PRIVATE flexattn_bench)

# The micro-kernels' benchmark. Here each runs once, to show that it still can.
find_package(benchmark)
if(benchmark_FOUND)
  add_executable(engines_benchmark ${PROJECT_SOURCE_DIR}/bench/engines_benchmark.cc)
  target_link_libraries(engines_benchmark
    PRIVATE flexattn_bench flexattn_objects benchmark::benchmark)
  add_test(NAME engines_benchmark COMMAND engines_benchmark --benchmark_min_time=0)
endif()
