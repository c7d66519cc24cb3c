#!/usr/bin/env bash
# Usage: installed.sh LAUNCHER...
#
# Installs flexattn::mpi, static and shared, and builds and runs the example against each.
# shellcheck source=tests/package/common.sh
source "$(dirname "$0")/../package/common.sh"

mkdir user
cat >user/CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.22)
project(user CXX)
find_package(flexattn REQUIRED)
if(TARGET MPI::MPI_CXX OR TARGET flexattn::mpi)
  message(FATAL_ERROR "The core library brought MPI in")
endif()
add_executable(server "$root/examples/mpi/long_context.cc")
include("$BUILD/tests/docs/blocks/mpi_1.cmake")
END

for shared in 0 1; do
  configure -S "$root" -B "tree$shared" "-DBUILD_SHARED_LIBS=$shared" -DFLEXATTN_WITH_MPI=ON \
    -DFLEXATTN_BUILD_TOOL=OFF "${library_options[@]}"
  quietly cmake --build "tree$shared"
  quietly cmake --install "tree$shared" --prefix "$work/first"
  mv first "prefix$shared"
  configure -S user -B "user$shared" "-Dflexattn_ROOT=$work/prefix$shared"
  quietly cmake --build "user$shared"
  expect "the example" "$("$@" "user$shared/server")" 'prefill 499\.5, decode 699\.5'
done
reject "the core library" "$(readelf -d "$(find prefix1 -name libflexattn.so)")" 'NEEDED.*mpi'
