add_executable(flexattn_tool main.cc)
flexattn_add_joined_sources(flexattn_tool
  accuracy.cc bench_command.cc info_command.cc mask_command.cc run_command.cc tables.cc)
set_target_properties(flexattn_tool PROPERTIES
  OUTPUT_NAME flexattn RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(flexattn_tool PRIVATE flexattn_bench flexattn_objects CLI11::CLI11)
target_compile_definitions(flexattn_tool PRIVATE FLEXATTN_VERSION="${PROJECT_VERSION}")
# CLI11 is slow to optimise, and parses one command line.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
