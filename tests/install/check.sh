#!/usr/bin/env bash
# check.sh STEP BUILD: installs BUILD and uses the result as an outside project would. ctest sets CXX, CMAKE, NM, LIBDIR.
set -euo pipefail

step=$1
build=$2
work=$build/tests/install/work
prefix=$work/prefix
# shellcheck source=tests/install/outsider.sh
source "$(dirname "${BASH_SOURCE[0]}")/outsider.sh"

case $step in
  install)
    rm -rf "$work"
    "$CMAKE" --install "$build" --prefix "$work/before-moving"
    mv "$work/before-moving" "$prefix"
    ;;
  cmake) use_by_cmake "$prefix" "$work/by-cmake" ;;
  pkg-config)
    # Without -r, read undoes the backslashes that pkg-config puts before spaces.
    # shellcheck disable=SC2162
    read -a flags <<<"$(PKG_CONFIG_PATH=$prefix/$LIBDIR/pkgconfig pkg-config --cflags --libs dictcomm)"
    "$CXX" -std=c++20 "$consumer/main.cpp" "${flags[@]}" -o "$work/by-pkg-config"
    run_on_two_ranks "$prefix" "$work/by-pkg-config"
    ;;
  settings)
    # shellcheck disable=SC2162
    read -a flags <<<"$(PKG_CONFIG_PATH=$prefix/$LIBDIR/pkgconfig pkg-config --cflags dictcomm)"
    refuses() { # HEADER WORDS FLAGS...
      output=$("$CXX" "${flags[@]}" "${@:3}" -fsyntax-only -x c++ - <<<"#include <dictcomm/$1>" 2>&1) &&
        fail "$1 builds with ${*:3}"
      [[ $(grep -c 'error:' <<<"$output") == 1 && $output == *"$2"* ]] || fail "$1 with ${*:3} gives: $output"
    }
    for header in dictcomm.hpp value.hpp config.hpp archive.hpp tensor.hpp options.hpp; do
      refuses "$header" "dictcomm needs C++20" -std=c++17
      refuses "$header" "differ in _GLIBCXX_USE_CXX11_ABI" -std=c++20 -D_GLIBCXX_USE_CXX11_ABI=0
    done
    ;;
  symbols)
    symbols=$("$NM" --dynamic --defined-only --demangle "$prefix/$LIBDIR/libdictcomm.so" | cut -d ' ' -f 3- |
      sed -E 's/^(typeinfo|typeinfo name|vtable) for //')
    [[ $symbols == *dictcomm::Communicator::connect* ]] || fail "Communicator::connect is not exported"
    # A template's return type comes first, so the name that counts is the last one before the arguments.
    while read -r symbol; do
      name=$(sed -E 's/\[abi:[^]]*\]//g; s/operator.*/operator/; :inner; s/<[^<>]*>//; t inner; s/\(.*//; s/.* //' <<<"$symbol")
      [[ $name == dictcomm::* ]] || fail "exported, but not in namespace dictcomm: $symbol"
      # Inline code of the public headers may call into dictcomm::detail, but only to what they declare.
      for part in ${name//::/ }; do
        grep -rqw --exclude-dir=third_party -e "${part#\~}" "$prefix/include/dictcomm" ||
          fail "exported, but in no public header: $symbol"
      done
    done <<<"$symbols"
    ;;
  *) fail "unknown step '$step'" ;;
esac
