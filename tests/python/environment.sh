#!/usr/bin/env bash
# Usage: environment.sh base|torch|flags
#
# Makes .venv-test, the environment of the Python tests, from $PYTHON (python3).
#   base   what builds the extension, in seconds
#   torch  PyTorch and transformers, which is gigabytes; FLEXATTN_TEST_TORCH=0 leaves them out
#   flags  prints the CMake flags for what there is
# A stage that fails only makes its tests skip, unless CI or FLEXATTN_REQUIRE_TORCH is set.
set -euo pipefail
cd "$(dirname "$0")/../.."

venv=$PWD/.venv-test
python=${PYTHON:-python3}

is_set() { [[ -n $1 && ! $1 =~ ^(0|[Ff]alse|FALSE)$ ]]; }

# A copy of a requirements file in the environment says that it is installed.
is_installed() { cmp -s "tests/python/$1" "$venv/$1" && "$venv/bin/python" -c '' 2>/dev/null; }

# uv is much quicker, but does not read pip's configuration: pip serves where it names an index.
install() {
  local pip=("$venv/bin/python" -m pip --disable-pip-version-check)
  if ! "${pip[@]}" config list | grep -qE 'index|proxy' && [[ -x $venv/bin/uv ]] &&
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" -r "tests/python/$1"; then
    :
  else
    "${pip[@]}" install --quiet -r "tests/python/$1" || return 1
  fi
  cp "tests/python/$1" "$venv/"
}

can_build() {
  "$python" - 2>/dev/null <<'END'
import ensurepip, os, sys, sysconfig
header = os.path.join(sysconfig.get_path("include"), "Python.h")
sys.exit(sys.platform != "linux" or sys.version_info < (3, 10) or not os.path.exists(header))
END
}

base() {
  is_installed requirements.txt && return
  can_build || { bash third_party/install_packages.sh python && can_build; } || return 1
  echo "Making .venv-test"
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    "$python" -m venv --clear "$venv" || return 1
  fi
  "$venv/bin/python" -m pip --disable-pip-version-check install --quiet --retries 1 uv || return 1
  install requirements.txt
}

torch() {
  is_installed requirements-torch.txt && return
  is_installed requirements.txt && is_set "${FLEXATTN_TEST_TORCH:-1}" || return 1
  echo "Installing PyTorch and transformers into .venv-test (about 6 GB)"
  install requirements-torch.txt
}

case ${1:-} in
  flags)
    if is_installed requirements.txt; then
      echo "-DFLEXATTN_BUILD_PYTHON=ON -DPython_EXECUTABLE='$venv/bin/python'"
    else
      echo -DFLEXATTN_BUILD_PYTHON=OFF
    fi
    ;;
  base | torch)
    if ! "$1"; then
      echo "The $1 part of .venv-test is not installed: the tests that need it cannot run" >&2
      ! is_set "${CI:-}" && ! is_set "${FLEXATTN_REQUIRE_TORCH:-}"
    fi
    ;;
  *)
    echo "Usage: $0 base|torch|flags" >&2
    exit 2
    ;;
esac
