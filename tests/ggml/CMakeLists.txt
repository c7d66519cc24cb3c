if(NOT FLEXATTN_LLAMA_CPP_DIR)
  return()
endif()

# ggml itself, as shared libraries, which is how the plugin meets it. -O1 halves the time to build it.
include(ExternalProject)
set(folder ${CMAKE_CURRENT_BINARY_DIR}/host)
set(libraries ${folder}/bin/libggml.so ${folder}/bin/libggml-cpu.so ${folder}/bin/libggml-base.so)
ExternalProject_Add(ggml_host
  SOURCE_DIR ${FLEXATTN_LLAMA_CPP_DIR} BINARY_DIR ${folder}
  CMAKE_ARGS --log-level=ERROR -DCMAKE_BUILD_TYPE=None "-DCMAKE_C_FLAGS=-O1 -w" "-DCMAKE_CXX_FLAGS=-O1 -w"
   
    -DBUILD_SHARED_LIBS=ON -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF
  BUILD_COMMAND ${CMAKE_COMMAND} --build . --target ggml --parallel 2
  INSTALL_COMMAND ""
  BUILD_BYPRODUCTS ${libraries})

flexattn_add_test(ggml plugin_test.cc)
add_dependencies(ggml_test ggml_host ggml-flexattn)
target_include_directories(ggml_test SYSTEM PRIVATE ${FLEXATTN_LLAMA_CPP_DIR}/ggml/include)
target_link_libraries(ggml_test PRIVATE flexattn_test_support ${libraries})
set_source_files_properties(plugin_test.cc
  PROPERTIES COMPILE_DEFINITIONS PLUGIN="${PROJECT_BINARY_DIR}/libggml-flexattn.so")
