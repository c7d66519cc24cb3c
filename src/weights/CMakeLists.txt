set(vector_sources head_loops.cc kernels.cc lines.cc)
target_sources(flexattn_objects PRIVATE ${vector_sources}
  builtin.cc linear.cc onednn.cc pages.cc product.cc prune.cc source.cc strips.cc)
target_sources(flexattn_objects PRIVATE
  head_pass.cc layer.cc layer_load.cc layer_plan.cc layer_step.cc)

# As for the kernels of src/cpu, which gives the reasons.
set_source_files_properties(${vector_sources} TARGET_DIRECTORY flexattn_objects
  PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)
if(FLEXATTN_SANITIZE)
  set_property(SOURCE ${vector_sources} TARGET_DIRECTORY flexattn_objects APPEND PROPERTY
    COMPILE_OPTIONS -fno-sanitize-address-use-after-scope
    -fno-sanitize=alignment,null,object-size,pointer-overflow,vptr)
endif()
target_sources(flexattn_objects PRIVATE constants.cc freeze_store.cc sharing.cc)
