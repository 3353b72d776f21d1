#!/usr/bin/env bash
# The `run` of a folder that `./dev gpu-bundle` makes.
set -uo pipefail

usage() {
  cat <<'END'
Usage: run [--logs FOLDER] [STAGE...]

Stages, all by default; one that fails does not stop the others:
  machine    the GPUs, and the libraries that will be loaded
  doctor     dictcomm doctor, at 2 ranks
  tests      the device tests on CUDA, at 1, 2 and 3 ranks
  bench      the benchmark against NCCL, at 2 ranks
  sanitizer  the device tests, but for those of faulty links, under compute-sanitizer's memcheck, at 2 ranks

Each stage's output goes to FOLDER/STAGE.log; FOLDER is gpu-logs by default.

Environment:
  DICTCOMM_NCCL_LIBRARY  NCCL's path; by default it is looked for, in Python's packages too
  DICTCOMM_BUNDLE_LIMIT  seconds for each program, in place of the built-in limits
  GTEST_FILTER           the device tests to run, in `tests` and `sanitizer`
END
}

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
logs=gpu-logs
stages=()
summary=()
status=0
while (($#)); do
  case $1 in
    machine | doctor | tests | bench | sanitizer) stages+=("$1") ;;
    --logs) logs=${2:?--logs needs a folder} && shift ;;
    -h | --help) usage && exit 0 ;;
    *) usage >&2 && echo "run: unknown stage '$1'" >&2 && exit 2 ;;
  esac
  shift
done
((${#stages[@]})) || stages=(machine doctor tests bench sanitizer)
mkdir -p "$logs" || exit 2

export PATH=$here/bin:$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
export LD_LIBRARY_PATH=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export UCX_MODULE_DIR=$here/lib/ucx UCX_NET_DEVICES=lo
export DICTCOMM_TEST_DEVICE=cuda DICTCOMM_TIMEOUT=${DICTCOMM_TIMEOUT:-60s}

# step NAME SECONDS COMMAND...: runs it with its output in the stage's log, and prints how it went.
step() {
  local name=$1 limit=${DICTCOMM_BUNDLE_LIMIT:-$2} start=$SECONDS code outcome=passed output
  shift 2
  output=$(mktemp) || exit 2
  echo "== $name: $*" | tee -a "$log"
  timeout --foreground --kill-after=10 "$limit" "$@" </dev/null &>"$output"
  code=$?
  case $code in
    0) if grep -Eq 'as there is no GPU|No GPU to test' "$output"; then outcome="FAILED (no GPU)"; fi ;;
    124) outcome="FAILED (over the limit of $limit s)" ;;
    *) outcome="FAILED (exit status $code)" ;;
  esac
  cat "$output" >>"$log"
  if [[ $stage == tests || $stage == sanitizer ]]; then
    tail -n "$([[ $outcome == passed ]] && echo 4 || echo 20)" "$output"
  else
    cat "$output"
  fi
  rm -f "$output"
  [[ $outcome == passed ]] || status=1
  summary+=("$(printf '%-20s %4d s  %s' "$name" $((SECONDS - start)) "$outcome")")
}

nccl_candidates() {
  local python folder folders
  for python in python3 python; do
    timeout 10 "$python" -c 'import sys; print("\n".join(p + "/nvidia/nccl/lib/libnccl.so.2" for p in sys.path if p))'
  done
  IFS=: read -ra folders <<<"$LD_LIBRARY_PATH"
  for folder in "${folders[@]}" "${CUDA_HOME:-/usr/local/cuda}"/lib{64,} "${CONDA_PREFIX:-/opt/conda}/lib" \
    {/usr,/usr/local,/opt/*,"${HOME:-}"/.local}/lib/python3*/{site,dist}-packages/nvidia/nccl/lib; do
    echo "$folder/libnccl.so.2"
  done
  PATH=$PATH:/sbin ldconfig -p | sed -n 's/^\s*libnccl\.so\.2 .* => //p'
}

find_nccl() {
  local path
  [[ -z ${DICTCOMM_NCCL_LIBRARY:-} ]] || return 0
  while read -r path; do
    if [[ -f $path ]]; then export DICTCOMM_NCCL_LIBRARY=$path && return; fi
  done <<<"$(nccl_candidates 2>/dev/null)"
}

for stage in "${stages[@]}"; do
  log=$logs/$stage.log
  : >"$log" || exit 2
  case $stage in
    machine)
      step gpus 20 nvidia-smi --query-gpu=index,name,driver_version,compute_mode --format=csv
      # shellcheck disable=SC2016 # for the inner shell
      step libraries 20 bash -c 'found=$(ldd "$0"/bin/* "$0"/lib/ucx/* | grep -Eo "lib(uc|cuda|nvidia)\S* => [^(]*")
        sort -u <<<"$found"; [[ $found != *"not found"* ]] && ! grep ^libuc <<<"$found" | grep -qvF "$0/lib/"' "$here"
      ;;
    doctor) step doctor 60 dictcomm run -n 2 dictcomm doctor ;;
    tests)
      for ranks in 1 2 3; do
        step "tests, -n $ranks" 90 dictcomm run -n "$ranks" dictcomm_device_tests
      done
      ;;
    bench)
      find_nccl
      echo "NCCL: ${DICTCOMM_NCCL_LIBRARY:-not found}" | tee -a "$log"
      NCCL_DEBUG=${NCCL_DEBUG:-WARN} step bench 150 dictcomm run -n 2 dictcomm_gpu_bench
      ;;
    sanitizer)
      # UCX learns what a pointer is from calls that fail, so API errors are no sign of a fault.
      # The tests of faulty links mostly wait for deadlines, and launch no kernel that the others do not.
      GTEST_FILTER=${GTEST_FILTER:--*EveryFault*:FaultyLink.*} step sanitizer 150 dictcomm run -n 2 \
        compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 9 dictcomm_device_tests
      ;;
  esac
done

printf '%s\n' "" "== Summary; the logs are in $logs" "${summary[@]}" | tee "$logs/summary.log"
exit "$status"
