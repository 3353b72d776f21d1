#!/usr/bin/env bash
# check.sh STEP BUILD: installs BUILD and builds outside projects on it. ctest sets CXX, CMAKE, TORCH and GTEST.
set -euo pipefail

step=$1
build=$2
here=$(dirname "${BASH_SOURCE[0]}")
work=$build/tests/torch/work
prefix=$work/prefix
unset LD_LIBRARY_PATH CMAKE_PREFIX_PATH CMAKE_BUILD_TYPE DESTDIR
export UCX_NET_DEVICES=lo DICTCOMM_TIMEOUT=120s

skip() {
  if [[ -n ${DICTCOMM_REQUIRE_TORCH:-} ]]; then echo "$*" >&2 && exit 1; fi
  echo "skipped: $*; ./dev test -L torch gets it" && exit 77
}

need_torch() {
  [[ -f $TORCH/share/cmake/Torch/TorchConfig.cmake ]] || skip "found no LibTorch in $TORCH"
  [[ -f $TORCH/include/zlib.h ]] || skip "found no zlib.h in $TORCH"
}

# conda's libraries use a newer libstdc++ than the linker sees. Programs load that one through their rpath.
build_project() {
  local source=$1
  shift
  "$CMAKE" -S "$source" -B "$work/$step" --log-level=WARNING -DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined "$@"
  "$CMAKE" --build "$work/$step"
}

case $step in
  install)
    rm -rf "$work"
    "$CMAKE" --install "$build" --prefix "$prefix"
    ;;
  example)
    need_torch
    digits=$(compgen -G "$TORCH/lib/python3*/site-packages/sklearn/datasets/data/digits.csv.gz") ||
      skip "found no scikit-learn in $TORCH"
    build_project "$here/../../examples/torch" "-DCMAKE_PREFIX_PATH=$prefix;$TORCH"
    "$TORCH/bin/python" "$here/follow.py" "$prefix/bin/dictcomm" "$work/$step/train_digits" "${digits%%$'\n'*}"
    ;;
  headers)
    need_torch
    build_project "$here/headers" "-DCMAKE_PREFIX_PATH=$prefix;$TORCH" "-DGTest_DIR=$GTEST"
    "$prefix/bin/dictcomm" run -n 2 "$work/$step/header_tests" --gtest_brief=1
    ;;
  old-dlpack)
    "$CXX" -E -x c++ - <<<'#include <dlpack/dlpack.h>' &>/dev/null || skip "found no dlpack/dlpack.h"
    build_project "$here/headers" "-DCMAKE_PREFIX_PATH=$prefix" "-DGTest_DIR=$GTEST" -DOLD_DLPACK=ON
    "$work/$step/header_tests" --gtest_brief=1
    ;;
  *) echo "unknown step '$step'" >&2 && exit 1 ;;
esac
