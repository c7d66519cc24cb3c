# A project of its own: it needs oneDNN 3, whichever version flexattn is built with, and compiles
# for this very CPU.
cmake_minimum_required(VERSION 3.22)
project(flexattn_peers LANGUAGES CXX)

option(WITH_ONEDNN "Build oneDNN's programs" ON)

function(add_peer name)
  add_executable(${name} ${name}.cc)
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

find_package(Eigen3 REQUIRED CONFIG)
find_package(OpenMP REQUIRED COMPONENTS CXX)
add_peer(eigen_linear Eigen3::Eigen OpenMP::OpenMP_CXX)
# GCC 12 warns thousands of times about its own AVX-512 intrinsics in Eigen.
target_compile_options(eigen_linear PRIVATE -march=native -Wno-uninitialized
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

if(WITH_ONEDNN)
  find_package(dnnl 3.8 REQUIRED CONFIG)
  foreach(name onednn_sdpa onednn_linear)
    add_peer(${name} DNNL::dnnl)
    # conda-forge's oneDNN needs the C++ library that lies beside it, which may be newer than the
    # system's.
    target_link_options(${name} PRIVATE LINKER:--allow-shlib-undefined)
  endforeach()
endif()
