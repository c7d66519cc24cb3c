flexattn_add_test(layer layer_test.cc)
target_link_libraries(layer_test PRIVATE flexattn_test_support)

# It needs a checkpoint, so it is built but not run. docs/layer.md has the commands.
add_executable(match_layer ${PROJECT_SOURCE_DIR}/examples/checkpoint/match_layer.cc)
target_link_libraries(match_layer PRIVATE flexattn::flexattn)
target_compile_options(match_layer PRIVATE -O0 -Wall)
set_target_properties(match_layer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
