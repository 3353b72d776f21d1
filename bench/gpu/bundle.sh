#!/usr/bin/env bash
# Usage: bundle.sh BUILD FOLDER. Copies the built GPU programs, and all that they load, into a folder that can be moved.
set -euo pipefail

die() { echo "gpu-bundle: $*" >&2 && exit 1; }

(($# == 2)) || die "usage: bundle.sh BUILD FOLDER"
build=$1
folder=$(realpath -m "$2")
marker=.dictcomm-gpu-bundle
limit_bytes=60000000
# glibc's and the driver's libraries must be the machine's own.
foreign='^(ld-linux.*|lib(c|m|dl|rt|pthread|util|resolv|cuda|nvidia-.*)\.so.*)$'

# Prints "NAME PATH" for each library that a file loads; PATH is "not" for one that is missing.
needs() { ldd "$1" | sed -nE 's/^\s*(\S+) => (.*) (\(0x.*|found)$/\1 \2/p'; }

copy_needs() {
  local name path
  while read -r name path; do
    [[ $name =~ $foreign || -e $folder/lib/$name ]] && continue
    [[ $path != not ]] || die "$1 needs $name, which was not found; put its folder on LD_LIBRARY_PATH"
    install -s "$path" "$folder/lib/$name"
  done < <(needs "$1")
}

if [[ -e $folder && ! -f $folder/$marker && -n $(ls -A "$folder") ]]; then
  die "$folder is neither empty nor an earlier bundle"
fi
rm -rf "${folder:?}"/{bin,lib,etc,python}
mkdir -p "$folder"/{bin,lib/ucx,etc/ucx,python/dictcomm}
touch "$folder/$marker"
here=$(dirname "${BASH_SOURCE[0]}")
install "$here/run.sh" "$folder/run"

for program in dictcomm-doctor dictcomm_device_tests dictcomm_gpu_bench dictcomm; do
  [[ -x $build/bin/$program ]] || die "$build/bin/$program has not been built"
  install -s "$build/bin/$program" "$folder/bin/"
  copy_needs "$build/bin/$program"
done

cp -L "$build"/python/dictcomm/*.{py,so} "$folder/python/dictcomm/"
copy_needs "$folder"/python/dictcomm/*.so
cp "$here"/../../tests/python/{checks,conftest,test_cuda}.py "$folder/python/"

# UCX looks for its modules, and for its settings, relative to libucs.
ucx=$(dirname "$(needs "$build/bin/dictcomm-doctor" | sed -n 's/^libucs\.so\.0 //p')")
for module in libuct_cuda.so.0 libucm_cuda.so.0 libuct_cma.so.0; do
  [[ -f $ucx/ucx/$module ]] || die "the UCX in $ucx has no $module; DICTCOMM_DEPS=conda gets one that has"
  install -s "$ucx/ucx/$module" "$folder/lib/ucx/"
  copy_needs "$ucx/ucx/$module"
done
if [[ -f $ucx/../etc/ucx/ucx.conf ]]; then install -m 644 "$ucx/../etc/ucx/ucx.conf" "$folder/etc/ucx/"; fi

bytes=$(du -scb "$folder"/{bin,lib,etc,python,run} | tail -n 1 | cut -f 1)
((bytes < limit_bytes)) || die "$folder holds $bytes bytes, which is over the limit of $limit_bytes"
echo "gpu-bundle: $folder holds $((bytes / 1000000)) MB; copy it to a machine with a GPU, and start its ./run" >&2
