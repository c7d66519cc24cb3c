#!/bin/bash
# Usage: aarch64.sh [GTEST_FILTER]
# Cross-compiles the attention suite, and runs part of it on the NEON kernels under qemu.

# shellcheck source=tests/emulated/common.sh
source "$(dirname "$0")/common.sh"
need arm

folder=$root/build-aarch64
mkdir -p "$folder"
unpack arm64 "$folder/sysroot" libhwy-dev libhwy1 libgtest-dev libgmock-dev
build "$folder" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ "-DCMAKE_PREFIX_PATH=$folder/sysroot/usr"
# A plain Armv8.0 core, so that an instruction from a later extension is an error.
FLEXATTN_TEST_TARGETS=${FLEXATTN_TEST_TARGETS:-neon} \
  FLEXATTN_TEST_PROBLEMS=${FLEXATTN_TEST_PROBLEMS:-20} \
  qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu "$folder/tests/dispatch/dispatch_test" \
  "--gtest_filter=${1:-$small_tests:Values.*:Accuracy.Layouts*:Accuracy.RandomProblems}"
