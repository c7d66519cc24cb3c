#!/usr/bin/env bash
# Sets the peers up under build/peers and times them beside flexattn. Arguments go to compare.py.
#
#   PYTHON       a Python with the packages of requirements.txt, in place of a new environment
#   ONEDNN_ROOT  an installation of oneDNN 3.8 or later, in place of conda-forge's
#   BUILD        flexattn's build tree (default: build)
#   TORCHINDUCTOR_CACHE_DIR  where compiled kernels are kept (default: build/peers/inductor)
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(dirname "$(dirname "$here")")
build=${BUILD:-$root/build}
work=$build/peers

say() { echo "peers: $*" >&2; }

if [[ ! -f $build/CMakeCache.txt ]]; then
  cmake -S "$root" -B "$build" >&2
fi
cmake --build "$build" --target flexattn_tool --parallel "$(nproc)" >&2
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
