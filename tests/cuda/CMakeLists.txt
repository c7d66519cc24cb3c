if(NOT FLEXATTN_WITH_CUDA)
  return()
endif()

# These two need NVRTC, but no GPU.
flexattn_add_test(cuda_codegen codegen_test.cc work_lists_test.cc backward_lists_test.cc)
target_link_libraries(cuda_codegen_test PRIVATE flexattn_test_support)
set_source_files_properties(codegen_test.cc PROPERTIES COMPILE_DEFINITIONS
  "FLEXATTN_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\";FLEXATTN_ROOT=\"${PROJECT_SOURCE_DIR}\"")

# A program that links this has it loaded already when the library asks for libcuda.so.1.
add_library(fake_driver SHARED fake_driver.cc)
target_link_libraries(fake_driver PRIVATE flexattn_options)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/fake)
flexattn_add_test(cuda_devices devices_test.cc)
target_link_libraries(cuda_devices_test PRIVATE fake_driver flexattn_test_support)

add_library(fake_nvrtc SHARED fake_nvrtc.cc)
target_link_libraries(fake_nvrtc PRIVATE flexattn_options)
set(fake_toolkit ${CMAKE_CURRENT_BINARY_DIR}/fake_toolkit)
set_target_properties(fake_nvrtc PROPERTIES OUTPUT_NAME nvrtc SOVERSION 13
  LIBRARY_OUTPUT_DIRECTORY $<1:${fake_toolkit}/lib>)
flexattn_add_test(cuda_nvrtc nvrtc_test.cc)
target_link_libraries(cuda_nvrtc_test PRIVATE fake_driver)
add_dependencies(cuda_nvrtc_test fake_nvrtc)
set_source_files_properties(nvrtc_test.cc PROPERTIES COMPILE_DEFINITIONS
  FLEXATTN_FAKE_TOOLKIT="${fake_toolkit}")

# These need a GPU, and are skipped without one. run_gpu.sh runs them much faster than CTest.
flexattn_add_test(cuda_gpu gpu_test.cc gpu_faults_test.cc gpu_gradients_test.cc)
target_link_libraries(cuda_gpu_test PRIVATE flexattn_test_support)
add_test(NAME cuda_gpu_hopper COMMAND cuda_gpu_test --gtest_brief=1)
add_test(NAME dispatch_cuda COMMAND dispatch_test --gtest_brief=1)
add_test(NAME dispatch_cuda_hopper COMMAND dispatch_test --gtest_brief=1)
add_test(NAME gradients_cuda COMMAND gradients_test --gtest_brief=1)
add_test(NAME gradients_cuda_hopper COMMAND gradients_test --gtest_brief=1)
set(needs_gpu SKIP_RETURN_CODE 77 LABELS gpu RESOURCE_LOCK gpu TIMEOUT 7200)
set_tests_properties(cuda_gpu dispatch_cuda gradients_cuda PROPERTIES ${needs_gpu}
  ENVIRONMENT FLEXATTN_TEST_TARGETS=cuda-portable)
set_tests_properties(cuda_gpu_hopper dispatch_cuda_hopper gradients_cuda_hopper
  PROPERTIES ${needs_gpu} ENVIRONMENT FLEXATTN_TEST_TARGETS=cuda-hopper)

foreach(target cuda_codegen_test cuda_devices_test cuda_gpu_test cuda_nvrtc_test fake_driver
    fake_nvrtc)
  target_compile_options(${target} PRIVATE ${FLEXATTN_CUDA_FLAGS})
endforeach()
