#!/usr/bin/env bash
# Builds a C project with add_subdirectory and a C++ one with FetchContent, and checks that neither
# is polluted. With $OBJECTS empty, each compiles the library.
# shellcheck source=tests/package/common.sh
source "$(dirname "$0")/common.sh"

# A repository of the working tree, so that this tests no older commit and needs no checkout.
git() { command git -C "$work/source" -c user.name=test -c user.email=test@localhost "$@"; }
mkdir source
cp -r "$root"/{CMakeLists.txt,cmake,include,src,templates,third_party} source
quietly git init
quietly git add .
quietly git commit --no-gpg-sign --no-verify -m Snapshot
quietly git tag --no-sign release

# check METHOD LANGUAGE CMAKE_OPTION...
check() {
  local method=$1 language=$2
  shift 2
  configure -S consumer -B "$method" "-DMETHOD=$method" "-DLANGUAGE=$language" \
    "-DSOURCE=$work/source" "${library_options[@]}" "$@"
  expect "the log" "$(<log)" "No build type is set"
  quietly cmake --build "$method" --verbose --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-1}"
  local compile cache
  compile=$(grep -E -- ' -c .*/main\.cc?$' log)
  expect "the parent's command" "$compile" ' -I[^ ]*/include '
  reject "the parent's command" "$compile" ' -[WOf]| -DHWY| -isystem| -I.* -I'
  check_consumer "$language" "$(find "$method" -type f -name server)"

  cache=$(<"$method/CMakeCache.txt")
  reject "the parent's cache" "$cache" \
    '^(CMAKE_BUILD_TYPE:STRING=.|BUILD_SHARED_LIBS:BOOL|BUILD_TESTING|CPACK_|CMAKE_CXX_FLAGS:.*=.)'
  reject "the parent's cache" "$cache" '^CMAKE_PROJECT_VERSION.*=.'
  reject "the parent's build tree" "$(ls "$method")" 'compile_commands|CPack|CTest'
  quietly diff <(sort "$method/targets.txt" | grep -v '^flexattn') \
    <(printf '%s\n' bench options server tests)
  reject "the parent's targets" "$(<"$method/targets.txt")" 'tool|_bench|_test'

  quietly cmake --install "$method" --prefix "$work/$method-prefix"
  quietly diff <(cd "$method-prefix" && find . -type f) <(echo ./share/CMakeLists.txt)
}

check add_subdirectory C
check FetchContent CXX -DBUILD_SHARED_LIBS=ON
