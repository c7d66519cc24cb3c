# The plugin for llama.cpp: one file that holds the library. It needs only headers of the host, which
# has ggml's functions loaded when it opens the plugin.
set(ggml ${FLEXATTN_LLAMA_CPP_DIR}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "FLEXATTN_LLAMA_CPP_DIR is ${FLEXATTN_LLAMA_CPP_DIR}, which is not a source "
    "tree of llama.cpp: it has no ggml/src/ggml-backend-impl.h")
endif()

# Without oneDNN and hwloc, so that it loads no library that the host has not.
add_library(ggml-flexattn MODULE backend.cc node.cc runner.cc settings.cc
  "$<FILTER:$<TARGET_OBJECTS:flexattn_objects>,EXCLUDE,onednn_(matmul|absent)|/topology(_absent)?.cc>"
  ../core/topology_absent.cc ../cpu/engines/onednn_absent.cc)
add_dependencies(ggml-flexattn flexattn_objects)
target_include_directories(ggml-flexattn SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_link_libraries(ggml-flexattn PRIVATE flexattn_options OpenMP::OpenMP_CXX hwy::hwy)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(ggml-flexattn PRIVATE LINKER:--version-script=${exports},--as-needed,-z,nodelete)
set_target_properties(ggml-flexattn PROPERTIES LINK_DEPENDS ${exports}
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
