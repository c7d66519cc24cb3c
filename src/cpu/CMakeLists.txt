flexattn_add_vector_sources(backward_loops.cc decode.cc merge.cc mod_loops.cc prefill.cc)
target_sources(flexattn_objects PRIVATE
  amx.cc backend.cc context.cc isa.cc key_stream.cc mod.cc mod_program.cc mod_runner.cc
  mod_runner_tables.cc panels.cc onednn_tiles.cc prefetcher.cc provider.cc visibility.cc
  backward.cc backward_item.cc backward_schedule.cc mod_backward.cc table_gradients.cc
  finite_copy.cc row_softmaxes.cc value_filter.cc)

if(FLEXATTN_HAS_ONEDNN)
  target_sources(flexattn_objects PRIVATE onednn.cc)
  if(NOT ONEDNN_INCLUDE_DIR IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
    set_source_files_properties(onednn.cc TARGET_DIRECTORY flexattn_objects
      PROPERTIES COMPILE_OPTIONS -isystem${ONEDNN_INCLUDE_DIR})
  endif()
else()
  target_sources(flexattn_objects PRIVATE onednn_absent.cc)
endif()

# They read and write the kernels' buffers.
set_source_files_properties(mod_runner.cc mod_runner_tables.cc TARGET_DIRECTORY flexattn_objects
  PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing SKIP_PRECOMPILE_HEADERS ON)
