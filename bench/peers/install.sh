#!/usr/bin/env bash
# Usage: PYTHON=... install.sh packages|ggml|vllm FOLDER
#
# Installs one of the optional peers in FOLDER, which appears only if that succeeds.
set -euo pipefail

# A source archive is asked for by version, or pip would try every older one after a failure.
vllm_version=0.35.0

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
scratch=$(mktemp -d "$2.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
prefix=$scratch/prefix

pip() { "$PYTHON" -m pip --quiet --disable-pip-version-check "$@"; }

# Usage: fetch_source NAME VERSION [PIP_OPTION...]
fetch_source() {
  pip download --no-deps --no-binary "$1" --dest "$scratch" "${@:3}" "$1==$2"
  mkdir "$scratch/source"
  tar -xf "$scratch"/*.tar.gz -C "$scratch/source" --strip-components 1
}

# Without their dependencies, so that they hide none of PYTHON's own packages.
install_packages() {
  pip install --no-deps --target "$prefix" openvino onnxruntime onnx protobuf ml_dtypes
}

# conda-forge's llama.cpp is compiled without AVX, so this builds its source, with its defaults.
install_ggml() {
  bash "$here/../../third_party/fetch_llama_cpp.sh"
  cmake -S "$here/../../.llama.cpp" -B "$scratch/build" --log-level=ERROR \
    -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=ON -DLLAMA_BUILD_COMMON=OFF \
    -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_RPATH="\$ORIGIN"
  cmake --build "$scratch/build" --target ggml --parallel "${JOBS:-$(nproc)}"
  cmake --install "$scratch/build/ggml"
}

# vLLM's packages on PyPI and conda-forge are for GPUs, so this builds from its source archive.
install_vllm() {
  pip install --no-deps --target "$scratch/tools" setuptools-scm vcs-versioning setuptools-rust \
    semantic-version wheel
  PYTHONPATH=$scratch/tools VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$vllm_version \
    fetch_source vllm "$vllm_version" --no-build-isolation
  local source=$scratch/source/csrc torch
  # Only the head sizes of the workloads.
  PYTHONPATH=$source/cpu "$PYTHON" -c 'import generate_cpu_attn_dispatch as g
g.HEAD_DIMS_32, g.HEAD_DIMS_16 = [64, 128, 256], []
g.main()'
  torch=$("$PYTHON" -c 'import torch; print(torch.__path__[0])')
  local flags=(-std=gnu++20 -O3 -DNDEBUG -march=native -fopenmp -w)
  flags+=(-DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED)
  if grep -qw amx_bf16 /proc/cpuinfo; then
    flags+=(-DCPU_CAPABILITY_AMXBF16)
  fi
  mkdir "$prefix"
  "${CXX:-c++}" "${flags[@]}" -shared -fPIC "$here/vllm_ops.cc" -o "$prefix/vllm_ops.so" \
    -I"$source" -I"$torch/include" -I"$torch/include/torch/csrc/api/include" \
    -L"$torch/lib" -ltorch_cpu -lc10
  echo "$vllm_version" >"$prefix/version"
}

"install_$1"
mv -T "$prefix" "$2"
