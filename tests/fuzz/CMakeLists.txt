# The same targets run under libFuzzer (run.sh), and briefly under a plain driver in every build.
if(FLEXATTN_SANITIZE STREQUAL "FUZZ")
  set(program fuzzer)
  add_executable(fuzzer libfuzzer.cc parser.cc safetensors.cc)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  # Only the library's coverage guides the search.
  target_compile_options(fuzzer PRIVATE -O1 -fno-sanitize=all)
else()
  set(program fuzz_test)
  add_executable(fuzz_test seeded.cc parser.cc safetensors.cc)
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
flexattn_add_joined_sources(${program}
  attention.cc cache.cc caller.cc caller_tensors.cc capi.cc masks.cc target.cc weights.cc)
target_link_libraries(${program} PRIVATE flexattn_objects)
target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
# For caller.cc's cap on allocations.
target_link_options(${program} PRIVATE
  LINKER:--wrap=mmap,--wrap=_Znwm,--wrap=_ZnwmSt11align_val_tRKSt9nothrow_t)
