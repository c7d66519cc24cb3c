#!/bin/bash
# Usage: aarch64.sh [GTEST_FILTER]
# Cross-compiles the kernels' tests, and runs part of them on the NEON engines under qemu.

# shellcheck source=tests/emulated/common.sh
source "$(dirname "$0")/common.sh"
need arm

folder=$root/build-aarch64
mkdir -p "$folder"
unpack arm64 "$folder/sysroot" libhwy-dev libhwy1 libgtest-dev libgmock-dev
build "$folder" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ "-DCMAKE_PREFIX_PATH=$folder/sysroot/usr"
export FLEXATTN_TEST_PROBLEMS=${FLEXATTN_TEST_PROBLEMS:-20}
# A plain Armv8.0 core, so that an instruction from a later extension is an error.
cpu=cortex-a72
run() {
  qemu-aarch64 -cpu $cpu -L /usr/aarch64-linux-gnu "$folder/tests/$1" "--gtest_filter=$2"
}
run dispatch/dispatch_test "${1:-$small_tests:Values.*:Accuracy.Layouts*:Accuracy.RandomProblems}"
run dispatch/gradients_test "${1:-$small_gradient_tests:Gradients.OfCapturedTables:Negligible.*}"
run weights/linear_test "${1:-*}"
run layer/layer_test "${1:-*}"
run core/core_test "${1:-Convert.*}"
run cpu/cpu_test "${1:-ModLoops.*}"

# A core with the dot product, and one with bf16 as well.
for pair in cortex-a76,neon_dot max,neon_bf16; do
  cpu=${pair%,*}
  export FLEXATTN_TEST_TARGETS=${pair#*,}
  run cpu/cpu_test "${1:-Engines.*}"
  run dispatch/dispatch_test "${1:-$small_tests:Stored.*:Products.*:Int8.*:Values.*:Accuracy.RandomProblems}"
done
