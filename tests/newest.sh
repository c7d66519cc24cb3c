#!/usr/bin/env bash
# Usage: newest.sh [CMAKE_OPTION...]
#
# Builds the library, the tool and the C++ tests in build-newest, with Clang and warnings as errors,
# against conda-forge's newest Highway, oneDNN and Eigen, and runs the tests. It needs micromamba,
# unless FLEXATTN_NEWEST_PREFIX names a prefix that holds the three.
set -euo pipefail
cd "$(dirname "$0")/.."
bash third_party/install_packages.sh build test clang

build=$PWD/build-newest
prefix=${FLEXATTN_NEWEST_PREFIX:-$build/conda}
if [[ -z ${FLEXATTN_NEWEST_PREFIX:-} ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "Install micromamba, or set FLEXATTN_NEWEST_PREFIX to a conda environment" \
      "that holds libhwy, onednn and eigen" >&2
    exit 1
  fi
  action=$([[ -d $prefix/conda-meta ]] && echo update || echo create)
  micromamba "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    libhwy eigen 'onednn=*=omp*'
fi

CXXFLAGS="${CXXFLAGS:-} $(bash third_party/llvm_openmp.sh compile || true)"
LDFLAGS="${LDFLAGS:-} $(bash third_party/llvm_openmp.sh link || true)"
export CXXFLAGS LDFLAGS
# The packaging tests are off, since a package must not name a prefix inside its build tree.
cmake -S . -B "$build" -G Ninja --log-level=WARNING "-DCMAKE_PREFIX_PATH=$prefix" \
  -DCMAKE_C_COMPILER=clang-19 -DCMAKE_CXX_COMPILER=clang++-19 -DFLEXATTN_WARNINGS_AS_ERRORS=ON \
  -DFLEXATTN_BUILD_TESTS=ON -DFLEXATTN_WITH_ONEDNN=ON -DFLEXATTN_ENABLE_INSTALL=OFF "$@"
# CMake takes the system's copy of whatever the prefix lacks.
for found in hwy_DIR Eigen3_DIR ONEDNN_INCLUDE_DIR ONEDNN_LIBRARY; do
  if ! grep "^$found:" "$build/CMakeCache.txt" | grep -qF "=$prefix"; then
    echo "$found is not in $prefix. If the prefix has changed, remove $build/CMakeCache.txt" >&2
    exit 1
  fi
done
cmake --build "$build"
OMP_WAIT_POLICY=passive ctest --test-dir "$build" --output-on-failure --no-tests=error
