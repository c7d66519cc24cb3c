flexattn_add_vector_sources(loops.cc)
target_sources(flexattn_objects PRIVATE
  backward.cc mod.cc program.cc runner.cc runner_tables.cc table_gradients.cc)
