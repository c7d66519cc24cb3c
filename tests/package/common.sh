# shellcheck shell=bash
# What the package tests share. CMakeLists.txt sets the variables in capitals.

set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$here/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
# The tests look at the flags that the library adds.
unset CFLAGS CXXFLAGS CMAKE_BUILD_TYPE CMAKE_EXPORT_COMPILE_COMMANDS DESTDIR

cp -r "$here/consumer" consumer
cp "$root/examples/quickstart.c" consumer/main.c

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# quietly COMMAND...: shows the output only if it fails.
quietly() { "$@" >log 2>&1 || fail "$*"$'\n'"$(<log)"; }

# expect WHAT TEXT PATTERN, and its opposite.
expect() { grep -qE -- "$3" <<<"$2" || fail "$1 lacks '$3':"$'\n'"$2"; }
reject() { ! grep -E -- "$3" <<<"$2" || fail "$1 has '$3'"; }

configure() { quietly cmake -C "$BUILD/tests/package/cache.cmake" "$@"; }

# For a build that includes the library's own CMake files.
library_options=("-DFLEXATTN_WITH_ONEDNN=$ONEDNN")
if [[ -n $OBJECTS ]]; then
  library_options+=("-DCMAKE_PROJECT_flexattn_INCLUDE=$here/prebuilt.cmake")
fi

# check_consumer LANGUAGE PROGRAM
check_consumer() {
  local output
  output=$("$2") || fail "$2 failed: $output"
  if [[ $1 == C ]]; then
    expect "$2" "$output" '^62% skipped, out = 0\.38$'
  else
    expect "$2" "$output" "^flexattn $VERSION: mean 1\.5, caught code 1$"
  fi
}
