#!/bin/bash
# Usage: avx512.sh [GTEST_FILTER]
# Runs part of the attention suite on AMX and the two AVX-512 sets, on an x86-64 host without them.
# One that has AVX-512 needs software only for the tiles and bf16, and runs the tests itself.

# shellcheck source=tests/emulated/common.sh
source "$(dirname "$0")/common.sh"
need bochs

folder=$root/build-avx512
# The assembler macros need GCC: Clang assembles each inline statement by itself.
build "$folder" -DCMAKE_CXX_COMPILER=g++ "-DCMAKE_CXX_FLAGS=-include $here/soft_amx.h"
export FLEXATTN_TEST_TARGETS=${FLEXATTN_TEST_TARGETS:-amx,avx512_bf16,avx512}
export FLEXATTN_TEST_PROBLEMS=${FLEXATTN_TEST_PROBLEMS:-3}
run() {
  local emulator=("$here/bochs.sh" "$folder/bochs")
  if grep -q avx512_vbmi /proc/cpuinfo; then
    emulator=()
  fi
  "${emulator[@]}" "$folder/tests/$1" "--gtest_filter=$2" --gtest_color=no
}
run dispatch/dispatch_test "${1:-$small_tests:Values.ScoresThatRise*:Stored.Large*:Stored.AHidden*:Int8.TakesAnyMod}"
run dispatch/gradients_test "${1:-$small_gradient_tests:Selected.EachWay*}"
run cpu/cpu_test "${1:-Provider.KeysBetween*}"
run weights/linear_test "${1:-Linear.AnInfiniteWeight*:Linear.OutMayBeX*:Freeze.ZeroBlocks*}"
