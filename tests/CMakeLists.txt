include(GoogleTest)

# The tests that `make sanitize` builds and runs. `make check-sanitize` runs them all that way.
# The fuzz targets and the attention suites take the code of the others through the sanitizers too.
set(sanitized_tests io mask cache dispatch gradients linear capi)
add_custom_target(sanitize_tests)

# flexattn_test_code(TARGET [REUSE_FROM OTHER]) sets the flags that must agree wherever the tests'
# precompiled header is used. Test code spends its time in the compiler, not in running.
function(flexattn_test_code target)
  target_compile_options(${target} PRIVATE -O1 ${FLEXATTN_JUDGE_OPTIONS})
  target_compile_definitions(${target} PRIVATE FLEXATTN_PRECOMPILE_GTEST)
  flexattn_precompile(${target} ${ARGN})
endfunction()

# flexattn_add_test(NAME SOURCE...) makes the GoogleTest program NAME_test. It is one CTest test,
# since starting a process for each of its cases would take longer than running them.
function(flexattn_add_test name)
  add_executable(${name}_test ${ARGN})
  target_link_libraries(${name}_test PRIVATE flexattn_objects GTest::gmock GTest::gtest_main)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  flexattn_test_code(${name}_test REUSE_FROM flexattn_test_support)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  if(name IN_LIST sanitized_tests)
    set_tests_properties(${name} PROPERTIES LABELS sanitize)
    add_dependencies(sanitize_tests ${name}_test)
  endif()
  if(FLEXATTN_TEST_ENVIRONMENT)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${FLEXATTN_TEST_ENVIRONMENT}")
  endif()
endfunction()

foreach(folder support core io expr mask cache plan cpu reference dispatch weights layer capi stress
    cuda fuzz bench cli docs mpi ggml package python)
  add_subdirectory(${folder})
endforeach()
