#!/usr/bin/env bash
# Usage: run.sh [TARGET...]      (targets: parser, safetensors, capi; by default all)
#
# Runs build-fuzz's fuzzer on each target for FLEXATTN_FUZZ_SECONDS of CPU time, by default 600.
# build-fuzz/TARGET holds the log, the input of a finding, and the corpus, from which the next run
# goes on. To run one input: FLEXATTN_FUZZ_TARGET=capi build-fuzz/tests/fuzz/fuzzer FILE
set -euo pipefail
cd "$(dirname "$0")/../../build-fuzz"
(($# > 0)) || set -- parser safetensors capi

# The targets write many small files, which is quickest in memory.
TMPDIR=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
trap 'rm -rf "$TMPDIR"' EXIT
export TMPDIR OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive UBSAN_OPTIONS=print_stacktrace=1
export ASAN_OPTIONS=allocator_may_return_null=1:malloc_context_size=8:quarantine_size_mb=64
ASAN_OPTIONS+=:max_uar_stack_size_log=16
export FLEXATTN_FUZZ_SECONDS=${FLEXATTN_FUZZ_SECONDS:-600}

for target in "$@"; do
  mkdir -p "$target/corpus"
  echo "Fuzzing $target for $FLEXATTN_FUZZ_SECONDS s of CPU time"
  if ! FLEXATTN_FUZZ_TARGET=$target FLEXATTN_FUZZ_FOLDER=$target tests/fuzz/fuzzer "$target/corpus" \
    "-dict=$target/words" "-artifact_prefix=$target/" -max_len=512 -entropic=0 \
    -report_slow_units=1200 -print_funcs=0 \
    -print_final_stats=1 -print_coverage=1 >"$target/log" 2>&1; then
    grep -vE '^(#[0-9]|(UN)?COVERED_|  UNCOVERED_PC)' "$target/log" | tail -n 80
    exit 1
  fi
  # Another signal may have ended it early.
  seconds=$(grep '^stat::cpu_seconds' "$target/log")
  inputs=$(grep '^stat::number_of_executed_units' "$target/log")
  echo "$target: no finding in ${inputs##* } inputs and ${seconds##* } s"
  # Lines such as "COVERED_FUNC: hits: 5 edges: 3/4 NAME FILE:LINE", summed by the library's folder.
  awk '/^(UN)?COVERED_FUNC/ && match($NF, /(src\/[a-z]+|templates)\//) {
         folder = substr($NF, RSTART, RLENGTH - 1)
         split($5, edges, "/")
         covered[folder] += edges[1]
         all[folder] += edges[2]
       }
       END {
         for (folder in all) if (covered[folder] > 0)
           printf "  %-14s %5d of %5d edges\n", folder, covered[folder], all[folder]
       }' "$target/log" | sort
done
