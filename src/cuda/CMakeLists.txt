if(NOT FLEXATTN_WITH_CUDA)
  target_sources(flexattn_objects PRIVATE disabled.cc)
  return()
endif()

set(runtime_sources backend.cc codegen.cc compiler.cc device.cc disk_cache.cc driver.cc mod.cc
  mod_fields.cc nvrtc_library.cc precision.cc staging.cc)
set(kernel_sources executor.cc kernels.cc resident.cc resident_problem.cc tensor_maps.cc
  work_lists.cc backward.cc backward_kernels.cc key_lists.cc late_faults.cc launches.cc
  whole_works.cc)

# The kernels' sources become strings in the library, for NVRTC.
file(GLOB templates CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/templates/cuda/*.cuh)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/templates.cc)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${PROJECT_SOURCE_DIR}/templates/cuda -DOUTPUT=${embedded}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS ${templates} embed.cmake
  VERBATIM)
add_custom_target(flexattn_cuda_templates DEPENDS ${embedded})
add_dependencies(flexattn_objects flexattn_cuda_templates)

target_sources(flexattn_objects PRIVATE ${runtime_sources} ${kernel_sources} ${embedded})
target_link_libraries(flexattn_objects PUBLIC ${CMAKE_DL_LIBS})
set_source_files_properties(${runtime_sources} ${kernel_sources} TARGET_DIRECTORY flexattn_objects
  PROPERTIES COMPILE_OPTIONS "${FLEXATTN_CUDA_FLAGS}")
# The toolkit that gave the headers is one of the places to look for NVRTC.
set_source_files_properties(nvrtc_library.cc TARGET_DIRECTORY flexattn_objects
  PROPERTIES COMPILE_DEFINITIONS FLEXATTN_CUDA_TOOLKIT="${FLEXATTN_nvrtc_INCLUDE_DIR}/..")
