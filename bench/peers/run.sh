#!/usr/bin/env bash
# Sets the peers up under build/peers and times them beside flexattn. Arguments go to compare.py.
#
#   PYTHON       a Python with the packages of requirements.txt, in place of a new environment
#   ONEDNN_ROOT  an installation of oneDNN 3.8 or later, in place of conda-forge's
#   PEER_PACKAGES  a folder with the Python packages openvino, onnxruntime and onnx
#   GGML_ROOT    an installation of ggml, as shared libraries
#   VLLM_LIBRARY  vLLM's CPU extension, built for PYTHON's PyTorch
#   BUILD        flexattn's build tree (default: build)
#   TORCHINDUCTOR_CACHE_DIR  where compiled kernels are kept (default: build/peers/inductor)
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(dirname "$(dirname "$here")")
build=${BUILD:-$root/build}
work=$(realpath -m "$build/peers")

say() { echo "peers: $*" >&2; }

if [[ ! -x $build/flexattn ]]; then
  say "there is no $build/flexattn: run make first"
  exit 1
fi
mkdir -p "$work"

if [[ -z ${PYTHON:-} ]]; then
  PYTHON=$work/venv/bin/python
  if ! cmp -s "$here/requirements.txt" "$work/venv/requirements.txt"; then
    say "installing PyTorch's official wheel in $work/venv (several GB; set PYTHON to use your own)"
    python3 -m venv "$work/venv"
    "$PYTHON" -m pip install --quiet -r "$here/requirements.txt" >&2
    cp "$here/requirements.txt" "$work/venv/"
  fi
fi

if [[ -z ${ONEDNN_ROOT:-} ]]; then
  if [[ ! -d $work/onednn/lib/cmake/dnnl ]] && command -v micromamba >/dev/null; then
    say "installing conda-forge's oneDNN in $work/onednn (set ONEDNN_ROOT to use your own)"
    micromamba create --yes --quiet --prefix "$work/onednn" --override-channels \
      --channel conda-forge 'onednn>=3.8=omp*' >&2
  fi
  if [[ -d $work/onednn/lib/cmake/dnnl ]]; then
    ONEDNN_ROOT=$work/onednn
  fi
fi

# Usage: provide VARIABLE PART [FILE]. Unless the variable is set, even to nothing, this installs
# the part and points the variable to it.
provide() {
  [[ ! -v $1 ]] || return 0
  if [[ ! -d $work/$2 ]]; then
    say "installing $2 in $work/$2 (set $1 to use your own, or to nothing to do without)"
    if ! PYTHON=$PYTHON "$here/install.sh" "$2" "$work/$2" >"$work/$2.log" 2>&1; then
      say "$2 did not install: see $work/$2.log"
      return 0
    fi
  fi
  export "$1=$work/$2${3:+/$3}"
}
provide PEER_PACKAGES packages
provide GGML_ROOT ggml
provide VLLM_LIBRARY vllm vllm_ops.so
if [[ -n ${PEER_PACKAGES:-} ]]; then
  export PYTHONPATH=$PEER_PACKAGES${PYTHONPATH:+:$PYTHONPATH}
fi
export ORT_DISABLE_TELEMETRY=1
# flexattn's large tensors lie in huge pages, so the peers' do too.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1

with_onednn=ON
without=()
if [[ -z ${ONEDNN_ROOT:-} ]]; then
  say "leaving oneDNN out: install micromamba, or set ONEDNN_ROOT"
  with_onednn=OFF
  without=(--without-onednn)
fi
# -U forgets an installation that an earlier run found.
cmake -S "$here" -B "$work/programs" -DCMAKE_BUILD_TYPE=Release -DWITH_ONEDNN=$with_onednn \
  -Udnnl_DIR -DCMAKE_PREFIX_PATH="${ONEDNN_ROOT:-}" >/dev/null
cmake --build "$work/programs" >&2

export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$work/inductor}
exec "$PYTHON" "$here/compare.py" --tool "$build/flexattn" --work "$work" "${without[@]}" "$@"
