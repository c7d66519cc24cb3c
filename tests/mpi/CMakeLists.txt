if(NOT FLEXATTN_WITH_MPI)
  return()
endif()

# Ranks of this machine alone, as any user, on however few cores. Other MPIs ignore these.
set(environment OMP_NUM_THREADS=1
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1
  OMPI_MCA_plm=isolated OMPI_MCA_oob_tcp_if_include=lo
  OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_osc=sm
  # Containers often forbid one process to read another's memory.
  OMPI_MCA_btl_vader_single_copy_mechanism=none
  # Open MPI keeps memory past MPI_Finalize.
  ASAN_OPTIONS=detect_leaks=0)
set(launch ${CMAKE_COMMAND} -E env ${environment} ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG})

add_executable(mpi_test traffic.cc)
flexattn_add_joined_sources(mpi_test errors_test.cc mpi_test.cc)
target_link_libraries(mpi_test PRIVATE flexattn_objects flexattn::mpi flexattn_failing_new)
target_compile_options(mpi_test PRIVATE -O0 ${FLEXATTN_JUDGE_OPTIONS})
foreach(ranks 2 3 4)
  add_test(NAME mpi_${ranks}_ranks
    COMMAND ${launch} ${ranks} $<TARGET_FILE:mpi_test> --gtest_brief=1 --gtest_filter=-Large.*)
  set_tests_properties(mpi_${ranks}_ranks PROPERTIES TIMEOUT 180 PROCESSORS ${ranks})
endforeach()
set_tests_properties(mpi_3_ranks PROPERTIES ENVIRONMENT FLEXATTN_TEST_MPI_THREADS=1)
set_tests_properties(mpi_2_ranks PROPERTIES ENVIRONMENT FLEXATTN_TEST_ALLOCATION_STRIDE=1)

add_executable(lost_rank lost_rank.cc)
target_link_libraries(lost_rank PRIVATE flexattn::mpi)
target_compile_options(lost_rank PRIVATE -O0 -Wall)
foreach(case decode,absent prefill,stalls)
  string(REPLACE , ";" arguments ${case})
  string(REPLACE , _ name mpi_${case})
  add_test(NAME ${name} COMMAND ${launch} 3 $<TARGET_FILE:lost_rank> ${arguments})
  set_tests_properties(${name} PROPERTIES TIMEOUT 60 PASS_REGULAR_EXPRESSION "has waited 1.5 seconds")
endforeach()

add_executable(mpi_network EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/network/ranks.cc)
target_link_libraries(mpi_network PRIVATE flexattn_options flexattn::mpi)

function(add_mpi_example name test source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE flexattn::mpi)
  target_compile_options(${name} PRIVATE -O0 -Wall)
  add_test(NAME ${test}
    COMMAND ${CMAKE_COMMAND} "-DPROGRAM=${launch};2;$<TARGET_FILE:${name}>"
      -DSOURCE=${source} -P ${PROJECT_SOURCE_DIR}/tests/docs/run_example.cmake)
  set_tests_properties(${test} PROPERTIES TIMEOUT 60)
endfunction()
add_mpi_example(example_long_context mpi_example ${PROJECT_SOURCE_DIR}/examples/mpi/long_context.cc)
add_mpi_example(released_long_context released_mpi
  ${PROJECT_BINARY_DIR}/tests/docs/released/blocks/mpi_1.cpp)

# The slow checks, for `make check-full`.
add_custom_target(check_mpi_large USES_TERMINAL VERBATIM
  COMMAND ${launch} 2 $<TARGET_FILE:mpi_test> --gtest_filter=Large.*)
add_custom_target(check_mpi_installed USES_TERMINAL VERBATIM DEPENDS flexattn
  COMMAND ${CMAKE_COMMAND} -E env BUILD=${PROJECT_BINARY_DIR} CMAKE_GENERATOR=${CMAKE_GENERATOR}
    ONEDNN=$<BOOL:${FLEXATTN_HAS_ONEDNN}>
    OBJECTS=${PROJECT_BINARY_DIR}/tests/package/objects-$<CONFIG>.txt
    bash ${CMAKE_CURRENT_SOURCE_DIR}/installed.sh ${launch} 2)
