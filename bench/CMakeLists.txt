# What `flexattn bench` runs. Programs that link it also link flexattn_objects.
add_library(flexattn_bench STATIC ceiling_loops.cc gpu_case.cc)
flexattn_add_joined_sources(flexattn_bench
  attention_case.cc backward_case.cc ceiling.cc freeze_case.cc inputs.cc layer_case.cc
  linear_case.cc makespan.cc mask_case.cc measure.cc neighbours.cc paged_case.cc report.cc
  scaling.cc selection.cc simulate.cc visible.cc workloads.cc)
target_link_libraries(flexattn_bench
  PUBLIC flexattn_options
  PRIVATE hwy::hwy nlohmann_json::nlohmann_json)
flexattn_precompile(flexattn_bench)
# A ceiling must not drop with the build type.
set_source_files_properties(ceiling_loops.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-sanitize=all" SKIP_PRECOMPILE_HEADERS ON)

if(FLEXATTN_WITH_CUDA)
  set_source_files_properties(gpu_case.cc PROPERTIES
    COMPILE_DEFINITIONS FLEXATTN_WITH_CUDA COMPILE_OPTIONS "${FLEXATTN_CUDA_FLAGS}")
endif()
