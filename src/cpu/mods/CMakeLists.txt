flexattn_add_vector_sources(loops.cc)
target_sources(flexattn_objects PRIVATE
  backward.cc mod.cc program.cc runner.cc runner_tables.cc table_gradients.cc)

# They read and write the kernels' buffers.
set_source_files_properties(runner.cc runner_tables.cc TARGET_DIRECTORY flexattn_objects
  PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing SKIP_PRECOMPILE_HEADERS ON)
