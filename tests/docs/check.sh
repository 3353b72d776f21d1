#!/usr/bin/env bash
# check.sh compile FOLDER: extracts and compiles the C++ blocks of README.md and docs/, with FOLDER/settings.sh.
# check.sh plain|mpi|cuda|nccl FOLDER: runs those that need this, on 2 ranks, and compares what rank 0 prints.
# check.sh links FOLDER: follows the links between the pages.
set -euo pipefail

step=$1
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
work=$2/work
declare root launcher mpirun
declare -a compiler library mpi cuda nccl
# shellcheck source=/dev/null
source "$2/settings.sh"

fail() { echo "$*" >&2 && exit 1; }

is_present() {
  case $1 in
    mpi) ((${#mpi[@]})) ;;
    cuda) ((${#cuda[@]})) ;;
    nccl) ((${#nccl[@]})) ;;
  esac
}

# compile NAME FLAGS...
compile() {
  "${compiler[@]}" -std=c++20 -O0 -Wall -Wextra -Wno-unused-{variable,parameter,but-set-variable} -pthread \
    -I"$root/include" "$work/$1.cpp" -o "$work/$1" "${library[@]}" -Wl,--allow-shlib-undefined "${@:2}"
}

compile_all() {
  local page pages=() name needs form extra=() status=0
  rm -rf "$work"
  mkdir -p "$work/scratch"
  for page in "$root/README.md" "$root"/docs/*.md; do
    [[ $page == */torch.md ]] || pages+=("$page") # its blocks need LibTorch
  done
  awk -v out="$work" -f "$here/extract.awk" "${pages[@]}" >"$work/blocks"
  grep -q '^README.* program$' "$work/blocks" || fail "found no program in README.md"

  while read -r name needs form; do
    if [[ $form != program ]] || ! is_present "$needs"; then continue; fi
    case $needs in
      plain) extra=() ;;
      mpi) extra=("${mpi[@]}") ;;
      *) extra=("${mpi[@]}" "${cuda[@]}" "${nccl[@]}") ;;
    esac
    compile "$name" -DOMPI_SKIP_MPICXX "${extra[@]}" || status=1
  done <"$work/blocks"

  extra=()
  for needs in mpi cuda nccl; do
    if is_present $needs; then extra+=("-DWITH_${needs^^}"); fi
  done
  compile fragments -I"$here" -DOMPI_SKIP_MPICXX "${extra[@]}" "${mpi[@]}" "${cuda[@]}" "${nccl[@]}" || status=1
  return $status
}

run_all() {
  local name needs form command output status=0 start=("$launcher" run -n 2)
  export UCX_NET_DEVICES=lo DICTCOMM_TIMEOUT=30s NCCL_SOCKET_IFNAME=lo
  if [[ $step == mpi ]]; then
    start=("$mpirun" -n 2)
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
    export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  fi
  # shellcheck disable=SC2016 # each rank expands these
  start+=(sh -c 'exec "$@" >"stdout.${DICTCOMM_RANK:-${OMPI_COMM_WORLD_RANK:-$PMI_RANK}}"' sh)
  cd "$(mktemp -d "$work/scratch/XXXXXX")"
  while read -r name needs form; do
    [[ $needs == "$step" ]] || continue
    if [[ $form == program ]]; then command=("$work/$name"); else command=("$work/fragments" "$name" "$needs"); fi
    rm -f stdout.*
    if ! is_present "$needs"; then
      output="skipped: this build has not found $needs, so the block was not compiled"
    elif ! output=$("${start[@]}" "${command[@]}" 2>&1 </dev/null); then
      output+=$'\nFAILED'
      status=1
    elif [[ $needs != plain && $(<stdout.0) == "skipped: "* || ! -f $work/$name.expected ]]; then
      output=$(<stdout.0)
    elif ! output=$(diff -u --label page --label printed "$work/$name.expected" stdout.0); then
      status=1
    fi
    printf '%s\n%s\n' "== $name" "$output"
    if [[ $status == 0 && $needs != plain && $output == *"skipped: "* ]]; then status=77; fi
  done <"$work/blocks"
  return $status
}

# shellcheck disable=SC2016 # the backquotes are Markdown's
prose_of() { sed -E '/^```/,/^```/d; /^#/!s/`[^`]*`//g' "$1"; }

# The anchors that GitHub gives to a page's headings.
anchors_of() { prose_of "$1" | sed -nE 's/^#+ //p' | tr 'A-Z ' 'a-z-' | tr -cd 'a-z0-9_\n-'; }

follow_links() {
  local page link target status=0
  cd "$root"
  for page in README.md docs/*.md; do
    while read -r link; do
      target=$(dirname "$page")/${link%%#*}
      [[ $link != "#"* ]] || target=$page
      if [[ ! -e $target ]] || { [[ $link == *"#"* ]] && ! grep -qxF "${link#*#}" <(anchors_of "$target"); }; then
        echo "$page: the link to $link leads nowhere" && status=1
      fi
    done < <(prose_of "$page" | grep -oP '\]\(\K[^):]+(?=\))')
    [[ $page == README.md ]] || grep -q "^| .*]($page)" README.md || { echo "README.md does not list $page" && status=1; }
  done
  return $status
}

case $step in
  links) follow_links ;;
  compile) compile_all ;;
  plain | mpi | cuda | nccl) run_all ;;
  *) fail "unknown step '$step'" ;;
esac
