#!/usr/bin/env bash
# Runs the tests that need a GPU, each in a process of its own, since most of their time goes to
# compiling kernels.
#
#   run_gpu.sh [OPTION...] FOLDER    FOLDER holds cuda_gpu_test, dispatch_test and gradients_test,
#                                    at any depth
#
#   --targets LIST   default: cuda-portable,cuda-hopper; one that the GPU lacks is skipped
#   --filter TESTS   a GoogleTest filter, such as 'Values.*:Gpu.*'
#   --steps LIST     default: suite,alone,memcheck,racecheck,synccheck
#   --jobs N         default: the number of cores
#   --timeout S      for one process; default: 300
#   --logs FOLDER    default: a new temporary folder
set -euo pipefail

targets=cuda-portable,cuda-hopper filter='*' steps=suite,alone,memcheck,racecheck,synccheck
jobs=$(getconf _NPROCESSORS_ONLN) timeout=300 logs=
while [[ $# -gt 1 ]]; do
  case $1 in
    --targets | --filter | --steps | --jobs | --timeout | --logs) declare "${1#--}=$2" ;;
    *) echo "unknown option $1" >&2 && exit 2 ;;
  esac
  shift 2
done
folder=${1:?give the folder of the test programs}
logs=${logs:-$(mktemp -d)}
mkdir -p "$logs"
: >"$logs/results"
export FLEXATTN_CUDA_CACHE=${FLEXATTN_CUDA_CACHE:-$folder/cuda-cache} OMP_NUM_THREADS=2 logs timeout

program() {
  find "$folder" -type f -name "$1" | grep -m1 . || { echo "$folder has no $1" >&2 && exit 2; }
}
dispatch=$(program dispatch_test)
gpu=$(program cuda_gpu_test)
gradients=$(program gradients_test)

tests_of() {
  "$1" --gtest_list_tests --gtest_filter="$filter" |
    awk '/^[A-Za-z_]+\.$/ { suite = $1 } /^  / { print suite $1 }'
}

# run_one TOOL TARGET PROGRAM TEST PART PARTS
run_one() {
  local name="$4.$2.$1.$5" start=$SECONDS result=passed wrapper=()
  [[ $1 == plain ]] || wrapper=(compute-sanitizer --tool "$1" --error-exitcode 1)
  FLEXATTN_TEST_TARGETS=$2 FLEXATTN_TEST_PART=$5 FLEXATTN_TEST_PARTS=$6 \
    timeout -k 5 "$timeout" "${wrapper[@]}" "$3" --gtest_filter="$4" >"$logs/$name.log" 2>&1 &
  # timeout leaves our process group, so without this the test would outlive an interrupted run.
  trap 'kill $!; wait; echo "interrupted after $((SECONDS - start))s: $name"; exit 1' INT TERM HUP
  wait $! || result="FAILED($?)"
  echo "$result $((SECONDS - start))s $name" >>"$logs/results"
  [[ $result == passed ]] || echo "$result $name"
}
export -f run_one

# Prints one line of arguments for run_one per process of a step.
jobs_of() {
  local binary target test tool parts part
  # One target after the other, so that the second finds the kernels that they share in the cache.
  for target in "${usable[@]}"; do
    for binary in "$gradients" "$dispatch" "$gpu"; do
      for test in $(tests_of "$binary"); do
        case $1:$test in
          alone:Alone.*) tool=plain ;;
          *check:Sanitized.*) tool=$1 ;;
          suite:Alone.* | suite:Merge.* | suite:Threads.*) continue ;;
          suite:Gradients.BitsDoNot* | suite:HugeBias.BitsDoNot*) continue ;; # CPU only.
          suite:Derivatives.* | suite:Reference*) continue ;;
          suite:ManyThreads.* | suite:RecentPlans.* | suite:BackwardPlan.*) continue ;;
          suite:*) tool=plain ;;
          *) continue ;;
        esac
        # These call takes_turn().
        case $test in
          Accuracy.ReadyMade* | Accuracy.RandomProblems | Gpu.EveryScoreMod*) parts=6 ;;
          Ragged.RandomBatches* | Mods.IntegersFollow*) parts=6 ;;
          Mods.UsedFaults*) parts=13 ;;
          Gradients.ReadyMade* | Gradients.RandomProblems | Mods.EveryRow*) parts=10 ;;
          Gradients.TileEdges* | Gradients.OfCaptured* | GpuGradients.HeadSizes*) parts=5 ;;
          Hidden.KeysAndValues* | Hidden.Trees*) parts=4 ;;
          GpuGradients.ARequest* | Gpu.DecodeIn*) parts=6 ;;
          Gpu.ManyItems* | GpuGradients.FewQueries | Sanitized.*) parts=3 ;;
          *) parts=1 ;;
        esac
        for ((part = 0; part < parts; ++part)); do
          printf '%s\n' "$tool" "$target" "$binary" "$test" "$part" "$parts"
        done
      done
    done
  done
}

usable=()
for target in ${targets//,/ }; do
  status=0
  FLEXATTN_TEST_TARGETS=$target "$gpu" --gtest_filter=Gpu.IsThere >"$logs/probe.log" 2>&1 ||
    status=$?
  case $status in
    0) usable+=("$target") ;;
    77) grep Skipped "$logs/probe.log" ;;
    *) cat "$logs/probe.log" && exit 1 ;;
  esac
done
[[ ${#usable[@]} -gt 0 ]] || exit 1

for step in ${steps//,/ }; do
  [[ $step == alone ]] && width=1 || width=$jobs
  jobs_of "$step" | xargs -r -d '\n' -n 6 -P "$width" bash -c 'run_one "$@"' run_one
  echo "$step: done after $SECONDS s"
done

awk '/^FAILED/ && ++shown <= 8 { print $3 }' "$logs/results" | while read -r name; do
  echo "--- $name"
  grep -v -m 12 -E '^(\[[-= ]|Running main|Note:|$)' "$logs/$name.log" | cut -c1-200 || true
done
passed=$(grep -c ^passed "$logs/results" || true)
failed=$(grep -c ^FAILED "$logs/results" || true)
echo "$passed passed, $failed failed on ${usable[*]}; the logs are in $logs"
[[ $failed == 0 && $passed -gt 0 ]]
