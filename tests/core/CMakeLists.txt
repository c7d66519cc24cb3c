flexattn_add_test(core)
flexattn_add_joined_sources(core_test
  convert_test.cc crew_test.cc fork_test.cc scalar_test.cc tensor_test.cc threads_test.cc)
target_link_libraries(core_test PRIVATE OpenMP::OpenMP_CXX)

if(FLEXATTN_HAS_HWLOC)
  add_executable(numa_test numa_test.cc)
  target_link_libraries(numa_test PRIVATE flexattn_objects flexattn_test_support GTest::gtest_main)
  target_include_directories(numa_test SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
  flexattn_test_code(numa_test REUSE_FROM flexattn_test_support)
  foreach(nodes 2 3)
    add_test(NAME numa_${nodes} COMMAND numa_test --gtest_brief=1)
    set_tests_properties(numa_${nodes} PROPERTIES
      ENVIRONMENT "HWLOC_SYNTHETIC=pack:${nodes} numa:1 core:2 pu:1")
  endforeach()
endif()
