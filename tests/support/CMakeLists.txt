# The harness of the attention tests. Programs that link it get the library from flexattn_add_test.
add_library(flexattn_test_support STATIC allocations.cc)
flexattn_add_joined_sources(flexattn_test_support
  extremes.cc gradients.cc guarded.cc oracle.cc problem.cc random_problem.cc)
target_link_libraries(flexattn_test_support PUBLIC flexattn_options GTest::gtest)
target_include_directories(flexattn_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
flexattn_test_code(flexattn_test_support)

# For programs that make allocations fail.
add_library(flexattn_failing_new OBJECT failing_new.cc)
target_link_libraries(flexattn_failing_new PUBLIC flexattn_test_support)
target_link_options(flexattn_failing_new INTERFACE LINKER:--wrap=mmap LINKER:--wrap=munmap)
target_compile_options(flexattn_failing_new PRIVATE -O1 ${FLEXATTN_JUDGE_OPTIONS})
