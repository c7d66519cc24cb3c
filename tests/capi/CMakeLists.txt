flexattn_add_test(capi)
flexattn_add_joined_sources(capi_test
  attention_test.cc layer_test.cc objects_test.cc quantized_test.cc)
target_link_libraries(capi_test PRIVATE flexattn_failing_new)

# The example compiles the header as strict C99. A struct with padding would have bytes that are
# unspecified, and that a later release could not tell from a field that is set.
enable_language(C)
set(example ${PROJECT_SOURCE_DIR}/examples/quickstart.c)
add_executable(example_quickstart_c ${example})
target_link_libraries(example_quickstart_c PRIVATE flexattn::flexattn)
set_target_properties(example_quickstart_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(example_quickstart_c PRIVATE
  -Wall -Wextra -pedantic-errors -Werror=padded -Werror=strict-prototypes
  $<$<BOOL:${FLEXATTN_WARNINGS_AS_ERRORS}>:-Werror>)
add_test(NAME example_quickstart_c
  COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:example_quickstart_c> -DSOURCE=${example}
    -P ${PROJECT_SOURCE_DIR}/tests/docs/run_example.cmake)
