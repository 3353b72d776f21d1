#!/usr/bin/env bash
# Usage: run.sh BUILD_DIR SECONDS TARGET...
# Runs the fuzzers side by side. Each keeps its corpus, log and findings in BUILD_DIR/fuzz/TARGET.
set -euo pipefail
build_dir=$1 seconds=$2
shift 2
findings=$(dirname "${BASH_SOURCE[0]}")/findings

declare -A process
trap 'kill "${process[@]}" 2>/dev/null' INT TERM
for target; do
  work=$build_dir/fuzz/$target
  mkdir -p "$work/corpus"
  if [[ -d $findings/$target ]]; then cp "$findings/$target"/* "$work/corpus"; fi
  UBSAN_OPTIONS=print_stacktrace=1 "$build_dir/bin/fuzz_$target" "--write-seeds=$work/corpus" "$work/corpus" \
    "-max_total_time=$seconds" "-artifact_prefix=$work/" -max_len=4096 -malloc_limit_mb=16 -timeout=60 \
    -print_final_stats=1 &>"$work/log" &
  process[$target]=$!
done

status=0
for target; do
  log=$build_dir/fuzz/$target/log
  if wait "${process[$target]}"; then
    echo "$target: nothing found. $(grep '^Done' "$log")"
  else
    status=1
    echo "$target: FAILED; see $log. Once it is mended, keep the input in $findings/$target."
    grep -E 'runtime error|SUMMARY|what\(\)|Test unit written|executed_units' "$log" || true
  fi
done
exit "$status"
