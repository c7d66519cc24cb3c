#!/bin/bash
# Usage: avx512.sh [GTEST_FILTER]
# Runs part of the attention suite on the two AVX-512 kernel sets, on an x86-64 host without them.

# shellcheck source=tests/emulated/common.sh
source "$(dirname "$0")/common.sh"
need bochs

folder=$root/build-avx512
# The assembler macros need GCC: Clang assembles each inline statement by itself.
build "$folder" -DCMAKE_CXX_COMPILER=g++ "-DCMAKE_CXX_FLAGS=-include $here/soft_bf16.h"
export FLEXATTN_TEST_TARGETS=${FLEXATTN_TEST_TARGETS:-avx512_bf16,avx512}
export FLEXATTN_TEST_PROBLEMS=${FLEXATTN_TEST_PROBLEMS:-3}
run() { "$here/bochs.sh" "$folder/bochs" "$folder/tests/$1" "--gtest_filter=$2" --gtest_color=no; }
run dispatch/dispatch_test "${1:-$small_tests}"
run dispatch/gradients_test "${1:-$small_gradient_tests}"
