# A project of its own: it needs oneDNN 3, whichever version flexattn is built with.
cmake_minimum_required(VERSION 3.22)
project(flexattn_peers LANGUAGES CXX)

find_package(dnnl 3.8 REQUIRED CONFIG)

add_executable(onednn_sdpa onednn_sdpa.cc)
target_compile_features(onednn_sdpa PRIVATE cxx_std_20)
target_compile_options(onednn_sdpa PRIVATE -Wall -Wextra)
target_link_libraries(onednn_sdpa PRIVATE DNNL::dnnl)
# conda-forge's oneDNN needs the C++ library that lies beside it, which may be newer than the
# system's.
target_link_options(onednn_sdpa PRIVATE LINKER:--allow-shlib-undefined)
