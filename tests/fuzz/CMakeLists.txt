# The same targets run under libFuzzer (run.sh), and briefly under a plain driver in every build.
set(sources target.cc parser.cc safetensors.cc
  capi.cc caller.cc caller_tensors.cc attention.cc cache.cc masks.cc weights.cc)
if(FLEXATTN_SANITIZE STREQUAL "FUZZ")
  set(program fuzzer)
  add_executable(fuzzer libfuzzer.cc ${sources})
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  # Only the library's coverage guides the search.
  target_compile_options(fuzzer PRIVATE -O1 -fno-sanitize=all)
else()
  set(program fuzz_test)
  add_executable(fuzz_test seeded.cc ${sources})
  target_compile_options(fuzz_test PRIVATE -O0 ${FLEXATTN_JUDGE_OPTIONS})
  add_dependencies(sanitize_tests fuzz_test)
  foreach(run IN ITEMS "parser;2000" "safetensors;2000" "capi;3000")
    list(GET run 0 name)
    add_test(NAME fuzz_${name} COMMAND fuzz_test ${run})
    set_tests_properties(fuzz_${name} PROPERTIES LABELS sanitize)
  endforeach()
  # Saving waits for the disk.
  if(IS_DIRECTORY /dev/shm)
    set_tests_properties(fuzz_safetensors PROPERTIES ENVIRONMENT TMPDIR=/dev/shm)
  endif()
endif()
target_link_libraries(${program} PRIVATE flexattn_objects)
target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
# For caller.cc's cap on allocations.
target_link_options(${program} PRIVATE
  LINKER:--wrap=_Znwm,--wrap=_ZnwmSt11align_val_tRKSt9nothrow_t)
