# shellcheck shell=bash
# Sourced by the tests here: builds and runs the outside program, with no help from the environment.

unset LD_LIBRARY_PATH CMAKE_PREFIX_PATH PKG_CONFIG_PATH CPATH CPLUS_INCLUDE_PATH LIBRARY_PATH DESTDIR
export UCX_NET_DEVICES=lo
consumer=$(dirname "${BASH_SOURCE[0]}")/consumer

fail() { echo "$*" >&2 && exit 1; }

expect_result() {
  local output
  output=$("$@") || fail "$* failed: $output"
  [[ $output == *"sum 3, names rank-0 rank-1, caught corrupt_data and non_finite"* ]] || fail "unexpected output: $output"
}

# run_on_two_ranks PREFIX PROGRAM
run_on_two_ranks() {
  local libraries
  libraries=$(ldd "$2")
  [[ $libraries == *"=> $1/"*libdictcomm* ]] || fail "$2 does not load the library in $1: $libraries"
  expect_result "$1/bin/dictcomm" run -n 2 "$2"
}

# use_by_cmake PREFIX BUILD
use_by_cmake() {
  "$CMAKE" -S "$consumer" -B "$2" -DCMAKE_PREFIX_PATH="$1"
  "$CMAKE" --build "$2"
  run_on_two_ranks "$1" "$2/consumer"
  expect_result "$CMAKE" --build "$2" --target launch
}

# publish_working_tree REPOSITORY [MORE_PATHS...]: one of its own, so that changes not yet committed are tested too.
publish_working_tree() {
  local top=${BASH_SOURCE[0]%/*}/../..
  local git=(git --git-dir "$1" --work-tree "$top" -C "$top")
  git -c init.defaultBranch=main init --quiet --bare "$1"
  "${git[@]}" add CMakeLists.txt cmake include base serialization transports runtime tools "${@:2}"
  "${git[@]}" -c user.name=test -c user.email=test@localhost -c commit.gpgSign=false commit --quiet --message snapshot
}
