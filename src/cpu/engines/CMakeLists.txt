flexattn_add_vector_sources(
  f32.cc f32_backward.cc f32_decode_codes.cc f32_decode_floats.cc f32_linear.cc f32_prefill.cc
  bf16.cc bf16_decode.cc bf16_prefill.cc amx.cc onednn.cc integer.cc vnni.cc bfmmla.cc sdot.cc
  bytes.cc)
target_sources(flexattn_objects PRIVATE
  onednn_tiles.cc prefetcher.cc provider.cc registers.cc registry.cc)

if(FLEXATTN_HAS_ONEDNN)
  target_sources(flexattn_objects PRIVATE onednn_matmul.cc)
  if(NOT ONEDNN_INCLUDE_DIR IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
    set_source_files_properties(onednn_matmul.cc TARGET_DIRECTORY flexattn_objects
      PROPERTIES COMPILE_OPTIONS -isystem${ONEDNN_INCLUDE_DIR})
  endif()
else()
  target_sources(flexattn_objects PRIVATE onednn_absent.cc)
endif()
