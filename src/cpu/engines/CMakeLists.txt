flexattn_add_vector_sources(backward_loops.cc)
target_sources(flexattn_objects PRIVATE amx_registers.cc onednn_tiles.cc prefetcher.cc provider.cc)

if(FLEXATTN_HAS_ONEDNN)
  target_sources(flexattn_objects PRIVATE onednn_matmul.cc)
  if(NOT ONEDNN_INCLUDE_DIR IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
    set_source_files_properties(onednn_matmul.cc TARGET_DIRECTORY flexattn_objects
      PROPERTIES COMPILE_OPTIONS -isystem${ONEDNN_INCLUDE_DIR})
  endif()
else()
  target_sources(flexattn_objects PRIVATE onednn_absent.cc)
endif()
