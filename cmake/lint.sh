# shellcheck shell=bash disable=SC2154 # ./dev, which sources this, sets the variables
# The linters, and which files each of them gets.

# Prints nothing where it can't be told what is new, and then everything is checked.
lint_base() {
  local upstream
  if [[ -n ${DICTCOMM_LINT_BASE:-} ]]; then
    git rev-parse --verify --quiet "$DICTCOMM_LINT_BASE^{commit}" || die "DICTCOMM_LINT_BASE is no commit"
  elif upstream=$(git merge-base HEAD '@{upstream}' 2>/dev/null) && [[ $upstream != "$(git rev-parse HEAD)" ]]; then
    echo "$upstream"
  fi
}

# changed_units UNIT...: those that have changed, and one more for each changed header that none of them includes.
changed_units() {
  local base file includers changed chosen=()
  base=$(lint_base) || exit
  if [[ -z $base ]] || ! git diff --quiet "$base" -- .clang-tidy; then printf '%s\n' "$@" && return; fi
  mapfile -t changed < <(git diff --name-only --diff-filter=d "$base" && git ls-files --others --exclude-standard)
  mapfile -t chosen < <(printf '%s\n' "$@" | grep -xFf <(printf '%s\n' "${changed[@]}"))
  for file in "${changed[@]}"; do
    [[ $file == *.hpp || $file == *.cu ]] || continue
    includers=$(units_including "$file" "$@")
    if [[ -n $includers ]] && ! grep -qxFf <(printf '%s\n' "${chosen[@]}") <<<"$includers"; then
      chosen+=("${includers%%$'\n'*}")
    fi
  done
  ((${#chosen[@]} == 0)) || printf '%s\n' "${chosen[@]}"
}

# units_including HEADER UNIT...: at any depth.
units_including() {
  local found=("$1") previous=0
  while ((${#found[@]} != previous)); do # each turn adds a file, or is the last
    previous=${#found[@]}
    mapfile -t found < <({
      printf '%s\n' "${found[@]}"
      git grep --untracked -lFf <(printf '#include "%s"\n' "${found[@]}" "${found[@]##*/}" &&
        printf '#include <%s>\n' "${found[@]#include/}") -- '*.[ch]pp' '*.cu'
    } | sort -u)
  done
  printf '%s\n' "${@:2}" | grep -xFf <(printf '%s\n' "${found[@]}") || true
}

# lint_files [--changed | FILE...]
lint_files() {
  local file selection only_changed=false files=() code=() units=() scripts=() pythons=() typed=() status=0
  if [[ $* == --changed ]]; then only_changed=true && shift; fi
  for file; do files+=("$(realpath -e --relative-to="$root" "$file")"); done
  cd "$root" || exit
  if (($# == 0)); then
    mapfile -t files < <(git ls-files --cached --others --exclude-standard)
    ((${#files[@]})) || die "lint needs a git checkout, or the names of files"
  fi
  for file in "${files[@]}"; do
    [[ -f $file ]] || continue
    case $file in
      *.cpp)
        code+=("$file")
        if [[ $file == */pmix.cpp ]] && ! grep -qF "$root/$file" "$build_dir/compile_commands.json"; then
          say "clang-tidy skips $file, as this build has not found pmix.h"
        elif [[ $file =~ transports/cuda/cuda|tests/(device|stand_in)/|bench/gpu/ ]] &&
          ! grep -qF "$root/$file" "$build_dir/compile_commands.json"; then
          say "clang-tidy skips $file, as this build has not found CUDA"
        elif [[ $file == */torch/* || $file == python/* ]] && ! can_get_torch; then
          say "clang-tidy skips $file, as LibTorch and nanobind come from conda-forge"
        else
          units+=("$file")
        fi
        ;;
      *.hpp | *.cu | *.cuh) code+=("$file") ;;
      tests/*.py) pythons+=("$file") ;;
      *.py | *.pyi) pythons+=("$file") typed+=("$file") ;;
      *.sh | dev | .ci/run) scripts+=("$file") ;;
    esac
  done
  if ((${#code[@]})); then clang-format --dry-run --Werror "${code[@]}" || status=1; fi
  if ((${#scripts[@]})); then shellcheck --external-sources "${scripts[@]}" || status=1; fi
  if ((${#pythons[@]})); then
    get_python_packages
    ruff format --no-cache --check "${pythons[@]}" && ruff check --no-cache "${pythons[@]}" || status=1
  fi
  if ((${#typed[@]})); then
    "$python" -m mypy --cache-dir "$build_dir/mypy" --python-executable "$(can_get_torch && echo "$deps_dir/torch/bin/python" || echo "$python")" \
      "${typed[@]}" || status=1
  fi
  if $only_changed; then
    selection=$(changed_units "${units[@]}") || exit
    mapfile -t units < <(grep . <<<"$selection")
  fi
  if ((${#units[@]})); then
    say "clang-tidy checks ${#units[@]} files"
    printf '%s\0' "${units[@]}" | xargs -0 -n 1 -P "$CMAKE_BUILD_PARALLEL_LEVEL" \
      "$clang_tidy" -p "$build_dir" --quiet --extra-arg=-{Wno-unknown-warning-option,Wno-deprecated-declarations,fno-caret-diagnostics} ||
      status=1
  fi
  ((status == 0)) || die "lint found the faults above"
  say "lint is clean"
}
