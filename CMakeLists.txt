cmake_minimum_required(VERSION 3.22)
set(parent_version "${CMAKE_PROJECT_VERSION}")
project(flexattn VERSION 0.2.0 LANGUAGES CXX
  DESCRIPTION "FlexAttention for CPU servers: programmable, fused, block-sparse attention")

# CMake gives a parent that has no version ours, and the parent's packages would then carry it.
if(NOT PROJECT_IS_TOP_LEVEL AND parent_version STREQUAL "")
  foreach(part "" _MAJOR _MINOR _PATCH _TWEAK)
    unset(CMAKE_PROJECT_VERSION${part} CACHE)
  endforeach()
endif()

option(FLEXATTN_BUILD_TOOL "Build the flexattn command-line tool" ${PROJECT_IS_TOP_LEVEL})
option(FLEXATTN_BUILD_TESTS "Build the tests and examples" OFF)
option(FLEXATTN_WITH_CUDA "Build the CUDA backend" OFF)
option(FLEXATTN_WITH_MPI "Build flexattn::mpi, which shards a context over MPI ranks" OFF)
option(FLEXATTN_BUILD_PYTHON "Build the Python package, with nanobind" OFF)
option(FLEXATTN_ENABLE_INSTALL "Add install rules, and at the top level packaging"
  ${PROJECT_IS_TOP_LEVEL})
option(FLEXATTN_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)
set(FLEXATTN_LLAMA_CPP_DIR "" CACHE PATH "A source tree of llama.cpp, to build the plugin for it")
set(FLEXATTN_SANITIZE OFF CACHE STRING
  "ON, QUICK or FUZZ for ASan and UBSan, THREAD for TSan, or OFF")

if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_SHARED_LIBS "Build a shared library in place of a static one" OFF)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
elseif(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND NOT CMAKE_CXX_FLAGS MATCHES "-O")
  message(WARNING "No build type is set, so flexattn's kernels will be unoptimised and very slow. "
    "Configure with -DCMAKE_BUILD_TYPE=Release.")
endif()
set(CMAKE_CXX_EXTENSIONS OFF)

include(third_party/dependencies.cmake)

# What every target of this project is compiled with. Contraction is off because results must not
# depend on which multiplications and additions a compiler chooses to fuse.
add_library(flexattn_options INTERFACE)
target_compile_features(flexattn_options INTERFACE cxx_std_20)
target_compile_options(flexattn_options INTERFACE -Wall -Wextra -Wshadow -ffp-contract=off
  $<$<BOOL:${FLEXATTN_WARNINGS_AS_ERRORS}>:-Werror>)
# Clang 19 warns that libstdc++ 12's own std::stable_sort calls a deprecated function.
target_compile_options(flexattn_options INTERFACE $<$<CXX_COMPILER_ID:Clang>:-U__DEPRECATED>)
target_include_directories(flexattn_options INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})

include(cmake/joined.cmake)
include(cmake/precompiled.cmake)
include(cmake/sanitizers.cmake)

add_subdirectory(src)
if(FLEXATTN_BUILD_TOOL)
  add_subdirectory(bench)
endif()

# A wheel holds the Python package alone.
if(FLEXATTN_ENABLE_INSTALL AND NOT SKBUILD)
  include(cmake/install.cmake)
  if(PROJECT_IS_TOP_LEVEL)
    include(cmake/packaging.cmake)
  endif()
endif()

if(FLEXATTN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
