set(vector_sources backward_loops.cc decode.cc mod_loops.cc prefill.cc)
target_sources(flexattn_objects PRIVATE ${vector_sources}
  backend.cc context.cc isa.cc key_stream.cc mod.cc mod_program.cc mod_runner.cc panels.cc
  onednn_tiles.cc provider.cc visibility.cc)

if(FLEXATTN_HAS_ONEDNN)
  target_sources(flexattn_objects PRIVATE onednn.cc)
  if(NOT ONEDNN_INCLUDE_DIR IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
    set_source_files_properties(onednn.cc TARGET_DIRECTORY flexattn_objects
      PROPERTIES COMPILE_OPTIONS -isystem${ONEDNN_INCLUDE_DIR})
  endif()
else()
  target_sources(flexattn_objects PRIVATE onednn_absent.cc)
endif()

# Kernels keep floats, integers and pairs of bf16 in the same buffers.
set_source_files_properties(${vector_sources} mod_runner.cc TARGET_DIRECTORY flexattn_objects
  PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)

# These checks keep every inlined lambda and vector in memory, which makes the kernels take many
# minutes to compile. Out-of-bounds accesses and integer overflow are still found.
if(FLEXATTN_SANITIZE)
  set_property(SOURCE ${vector_sources} TARGET_DIRECTORY flexattn_objects APPEND PROPERTY
    COMPILE_OPTIONS -fno-sanitize-address-use-after-scope
    -fno-sanitize=alignment,null,object-size,pointer-overflow,vptr)
endif()
target_sources(flexattn_objects PRIVATE backward.cc backward_item.cc backward_schedule.cc mod_backward.cc
  table_gradients.cc)
