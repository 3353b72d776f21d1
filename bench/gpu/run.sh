#!/usr/bin/env bash
# The `run` of a folder that `./dev gpu-bundle` makes.
set -uo pipefail

usage() {
  cat <<'END'
Usage: run [--logs FOLDER] [STAGE...]

Stages, all by default; one that fails does not stop the others. The first four end within 4 minutes:
  machine    the GPUs, and the libraries that will be loaded
  doctor     dictcomm doctor, at 2 ranks
  tests      the device tests, at 2 ranks
  python     the Python package with torch's CUDA tensors and NCCL, with and without expandable segments

The whole run ends within 10 minutes:
  sanitizer  the device tests under compute-sanitizer's memcheck, at 2 ranks
  bench      the benchmark against NCCL, at 2 ranks
  ranks      the device tests, at 3 ranks and at 1

Each stage's output goes to FOLDER/STAGE.log; FOLDER is gpu-logs by default.

Environment:
  DICTCOMM_NCCL_LIBRARY  NCCL's path; by default it is looked for, in Python's packages too
  DICTCOMM_BUNDLE_LIMIT  seconds for each program, in place of all the limits above
  GTEST_FILTER           the device tests to run
  PYTHON                 one with torch and pytest, of the version in python/dictcomm/_native.*; default: python3
END
}

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
logs=gpu-logs
stages=()
summary=()
status=0
while (($#)); do
  case $1 in
    machine | doctor | tests | python | sanitizer | bench | ranks) stages+=("$1") ;;
    --logs) logs=${2:?--logs needs a folder} && shift ;;
    -h | --help) usage && exit 0 ;;
    *) usage >&2 && echo "run: unknown stage '$1'" >&2 && exit 2 ;;
  esac
  shift
done
((${#stages[@]})) || stages=(machine doctor tests python sanitizer bench ranks)
last_second=590
last_second_of_first_four=235
mkdir -p "$logs" || exit 2

export PATH=$here/bin:$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
export LD_LIBRARY_PATH=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export UCX_MODULE_DIR=$here/lib/ucx UCX_NET_DEVICES=lo
export DICTCOMM_TEST_DEVICE=${DICTCOMM_TEST_DEVICE:-cuda} DICTCOMM_TEST_DIRECT=1 DICTCOMM_TIMEOUT=${DICTCOMM_TIMEOUT:-60s}
export NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo PYTHONUNBUFFERED=1
export CUDA_DEVICE_MAX_CONNECTIONS=32 # streams that share a connection would wait for the one that a test holds

# step NAME SECONDS COMMAND...: runs it with its output in the stage's log, and prints how it went.
step() {
  local name=$1 left=$((deadline - SECONDS)) start=$SECONDS limit code=124 outcome=passed output
  limit=${DICTCOMM_BUNDLE_LIMIT:-$(($2 < left ? $2 : left))}
  shift 2
  output=$(mktemp) || exit 2
  echo "== $name: $*" | tee -a "$log"
  if ((limit > 0)); then
    timeout --foreground --kill-after=4 "$limit" "$@" </dev/null &>"$output"
    code=$?
  fi
  case $code in
    0) if grep -Eq 'as there is no GPU|No GPU to test|^[0-9]+ skipped in' "$output"; then outcome="FAILED (no GPU)"; fi ;;
    124) outcome="FAILED ($( ((limit > 0)) && echo "over the limit of $limit s" || echo "no time was left"))" ;;
    *) outcome="FAILED (exit status $code)" ;;
  esac
  cat "$output" >>"$log"
  if [[ $stage =~ tests|python|sanitizer|ranks ]]; then
    tail -n "$([[ $outcome == passed ]] && echo 4 || echo 20)" "$output"
  else
    cat "$output"
  fi
  rm -f "$output"
  [[ $outcome == passed ]] || status=1
  summary+=("$(printf '%-26s %4d s  %s' "$name" $((SECONDS - start)) "$outcome")")
}

nccl_candidates() {
  local python folder folders
  for python in "${PYTHON:-python3}" python; do
    timeout 2 "$python" -c 'import sys; print("\n".join(p + "/nvidia/nccl/lib/libnccl.so.2" for p in sys.path if p))'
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
  deadline=$last_second
  if [[ $stage =~ machine|doctor|tests|python && ${stages[*]} =~ ^machine ]]; then deadline=$last_second_of_first_four; fi
  case $stage in
    machine)
      step gpus 10 nvidia-smi --query-gpu=index,name,driver_version,compute_mode --format=csv
      # shellcheck disable=SC2016 # for the inner shell
      step libraries 10 bash -c 'found=$(ldd "$0"/bin/* "$0"/lib/ucx/* | grep -Eo "lib(uc|cuda|nvidia)\S* => [^(]*")
        sort -u <<<"$found"; [[ $found != *"not found"* ]] && ! grep ^libuc <<<"$found" | grep -qvF "$0/lib/"' "$here"
      ;;
    doctor) step doctor 30 dictcomm run -n 2 dictcomm doctor ;;
    tests) step "tests, -n 2" 110 dictcomm run -n 2 dictcomm_device_tests ;;
    python)
      for expandable in False True; do
        PYTHONPATH=$here/python${PYTHONPATH:+:$PYTHONPATH} PYTORCH_CUDA_ALLOC_CONF=expandable_segments:$expandable \
          step "python, expandable=$expandable" 60 dictcomm run -n 2 "${PYTHON:-python3}" -B -m pytest -q -x \
          -p no:cacheprovider "$here/python/test_cuda.py"
      done
      ;;
    ranks)
      for ranks in 3 1; do step "tests, -n $ranks" 120 dictcomm run -n "$ranks" dictcomm_device_tests; done
      ;;
    bench)
      find_nccl
      echo "NCCL: ${DICTCOMM_NCCL_LIBRARY:-not found}" | tee -a "$log"
      NCCL_DEBUG=${NCCL_DEBUG:-WARN} step bench 150 dictcomm run -n 2 dictcomm_gpu_bench --json "$logs/bench.json"
      ;;
    sanitizer)
      # UCX learns what a pointer is from calls that fail, so API errors are no sign of a fault.
      # The sanitizer may make a launch wait for other streams, so the tests that hold one are left out.
      GTEST_FILTER=${GTEST_FILTER:--Neighbour.*:*AnotherStream*:Results.OneThat*} step sanitizer 150 dictcomm run -n 2 \
        compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 9 dictcomm_device_tests
      ;;
  esac
done

printf '%s\n' "" "== Summary; the logs are in $logs" "${summary[@]}" | tee "$logs/summary.log"
exit "$status"
