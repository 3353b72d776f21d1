#!/usr/bin/env bash
# packaging.sh BUILD tarball|deb: packs BUILD, unpacks it into a temporary folder, and uses it by g++ and clang++.
# packaging.sh BUILD fetch COMPILER: builds a project that takes the working tree by FetchContent.
# ctest sets CMAKE and CPACK.
set -euo pipefail

build=$1
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=tests/install/outsider.sh
source "$here/outsider.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

need() { command -v "$1" >/dev/null || fail "this test needs $1 on PATH"; }

pack() { "$CPACK" --config "$build/CPackConfig.cmake" -G "$1" -B "$work"; }

use_by_both_compilers() {
  local compiler
  for compiler in g++ clang++; do
    need $compiler
    CXX=$compiler use_by_cmake "$1" "$work/by-$compiler"
  done
  "$1/bin/dictcomm" doctor
}

check_deb_dependencies() {
  local depends library owner
  depends=", $(dpkg-deb --field "$1" Depends),"
  echo "Depends: ${depends:2:-1}"
  for library in libucp libucs libstdc++; do
    library=$(ldd "$2/bin/dictcomm-doctor" | awk -v name="$library.so" 'index($1, name) == 1 { print $3 }')
    owner=$(dpkg-query --search "$(realpath "$library")")
    [[ $depends == *", ${owner%%:*}"[\ ,]* ]] || fail "the package does not depend on $owner"
  done
  [[ -d $2/include/dictcomm/third_party/cereal || $depends == *", libcereal-dev,"* ]] ||
    fail "the package neither holds Cereal nor depends on it"
}

case $2 in
  tarball)
    pack TGZ
    mkdir "$work/prefix"
    tar -xf "$work"/dictcomm-*.tar.gz -C "$work/prefix" --strip-components 1
    use_by_both_compilers "$work/prefix"
    ;;
  deb)
    if ! grep -q '^set(CPACK_GENERATOR .*DEB' "$build/CPackConfig.cmake"; then
      echo "skipped: this build's UCX is not from dpkg; use DICTCOMM_DEPS=apt with a build folder of its own"
      exit 77
    fi
    pack DEB
    dpkg-deb --extract "$work"/dictcomm_*.deb "$work/root"
    check_deb_dependencies "$work"/dictcomm_*.deb "$work/root/usr"
    use_by_both_compilers "$work/root/usr"
    ;;
  fetch)
    need git
    need "$3"
    publish_working_tree "$work/origin.git"
    # With no build type the library compiles fastest, and it shows if dictcomm sets one.
    CMAKE_BUILD_TYPE='' CXX=$3 "$CMAKE" -S "$here/parent" -B "$work/parent" -C "$build/tests/install/dependencies.cmake" \
      -DREPOSITORY="file://$work/origin.git" -DDICTCOMM_CUDA=OFF -DDICTCOMM_WERROR=ON
    "$CMAKE" --build "$work/parent"
    expect_result "$CMAKE" --build "$work/parent" --target launch
    "$work/parent/programs/dictcomm" doctor
    "$CMAKE" --install "$work/parent" --prefix "$work/prefix"
    installed=$(cd "$work/prefix" && find . ! -type d)
    [[ $installed == ./bin/consumer ]] || fail "the parent installs more than its own program: $installed"
    [[ ! -e $work/parent/CPackConfig.cmake ]] || fail "dictcomm has set up CPack in its parent's build"
    ;;
  *) fail "unknown step '$2'" ;;
esac
