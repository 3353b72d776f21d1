# shellcheck shell=bash
# Sourced by ./dev, which sets $root: gets the packages that a machine lacks, from conda-forge or apt.

say() { echo "dev: $*" >&2; }
die() { say "$*" && exit 1; }
have() { command -v "$1" >/dev/null; }
have_header() { "${CXX:-c++}" -E -x c++ - <<<"#include <$1>" &>/dev/null; }

deps_dir=${root:?}/.deps
conda=$(command -v micromamba mamba conda | head -n 1 || true)
route=${DICTCOMM_DEPS:-$([[ -n $conda ]] && echo conda || echo apt)}
package_cmake_args=()
python_cmake_args=()

# conda_install PREFIX SPEC...: PREFIX/specs lists what has been asked for, so that a second run costs nothing.
conda_install() (
  local prefix=$1 spec action=create missing=()
  shift
  mkdir -p "$deps_dir"
  if have flock; then exec 9>"$deps_dir/lock" && flock 9; fi
  for spec; do grep -qsxF "$spec" "$prefix/specs" || missing+=("$spec"); done
  ((${#missing[@]})) || return 0
  [[ -n $conda ]] || die "DICTCOMM_DEPS=conda needs micromamba, mamba or conda on PATH"
  if [[ -f $prefix/specs ]]; then action=install; else rm -rf "$prefix"; fi
  say "installing from conda-forge into $prefix: ${missing[*]}"
  "$conda" "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 ||
    die "$conda failed; DICTCOMM_DEPS=apt takes the packages from apt instead"
  printf '%s\n' "${missing[@]}" >>"$prefix/specs"
)

apt_install() {
  local package missing=() as_root=()
  have apt-get || die "found neither micromamba, mamba, conda nor apt-get. Install one of them, or install" \
    "the equivalents of these packages and set DICTCOMM_DEPS=system: $*"
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    have sudo || die "run this as root, then try again: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing from apt: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

get_conda_packages() {
  local prefix=$deps_dir/build specs=('ucx>=1.22' 'openmpi>=5' cereal xxhash cli11 fmt nlohmann_json)
  # The solver takes UCX's CUDA 13 build unless told otherwise. Asking for 13 by name would hold Open MPI back at 4.
  if have nvcc && [[ $(nvcc --version) == *"release 12."* ]]; then specs+=(cuda-version=12); fi
  have "${CXX:-c++}" || specs+=(cxx-compiler)
  have cmake || specs+=(cmake)
  have ninja || have make || specs+=(ninja)
  have pkg-config || specs+=(pkg-config)
  have_header gmock/gmock.h || specs+=(gtest gmock)
  have_header benchmark/benchmark.h || specs+=(benchmark)
  specs+=(libboost-devel) # Boost.Context, for the simulator
  conda_install "$prefix" "${specs[@]}"

  # conda's mpicc and mpicxx would otherwise look for conda's compilers.
  export PATH=$prefix/bin:$PATH OMPI_CC=${CC:-cc} OMPI_CXX=${CXX:-c++}
  # conda's C++ libraries use a newer libstdc++ than the linker sees. Programs load that one through their rpath.
  # shellcheck disable=SC2034 # read by ./dev
  package_cmake_args=("-DCMAKE_PREFIX_PATH=$prefix" "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined ${LDFLAGS:-}")
}

get_apt_packages() {
  local packages=(libucx-dev libpmix-dev libopenmpi-dev openmpi-bin libcereal-dev libxxhash-dev libcli11-dev libfmt-dev
    nlohmann-json3-dev)
  have "${CXX:-c++}" || packages+=(g++)
  have cmake || packages+=(cmake)
  have ninja || have make || packages+=(ninja-build)
  have pkg-config || packages+=(pkg-config)
  have_header gmock/gmock.h || packages+=(libgtest-dev libgmock-dev)
  have_header benchmark/benchmark.h || packages+=(libbenchmark-dev)
  packages+=(libboost-context-dev)
  apt_install "${packages[@]}"
}

get_build_packages() {
  case $route in
    conda) get_conda_packages ;;
    apt) get_apt_packages ;;
    system) ;;
    *) die "DICTCOMM_DEPS is '$route'; it must be conda, apt or system" ;;
  esac
}

get_fuzz_packages() {
  if have clang++ && compgen -G "$(clang++ -print-runtime-dir)/libclang_rt.fuzzer*" >/dev/null; then return 0; fi
  if [[ $route == system ]] || ! have apt-get; then die "fuzz needs clang++ with libFuzzer (compiler-rt)"; fi
  apt_install clang libclang-rt-dev
}

# For the tests that make hosts out of namespaces. Only root can, and they skip for anybody else.
get_network_packages() {
  local PATH=$PATH:/usr/sbin:/sbin
  if ((EUID != 0)) || { have ip && have nft; }; then return 0; fi
  if [[ $route != system ]] && have apt-get; then
    apt_install iproute2 nftables
  else
    say "the tests labelled 'hosts' need ip (iproute2) and nft (nftables); install them, or pass -LE 'hosts|long'"
  fi
}

# Debian has Slurm and Open MPI 4, and conda-forge the rest. Each MPI needs a prefix of its own.
get_launcher_packages() {
  [[ $route != system ]] || return 0
  [[ -n $conda ]] || die "the launcher tests need micromamba, mamba or conda on PATH, or DICTCOMM_DEPS=system"
  apt_install iproute2 libpmix-dev libopenmpi-dev openmpi-bin slurm-client slurmctld slurmd
  [[ $route == conda ]] || conda_install "$deps_dir/openmpi" openmpi=5
  conda_install "$deps_dir/mpich" mpich
  get_torch_packages
}

can_get_torch() { [[ $route != system && -n $conda ]]; }

# get_torch_packages [SPEC...]: Debian 12's LibTorch is too old, so it comes from conda-forge on either route.
get_torch_packages() { conda_install "$deps_dir/torch" 'pytorch=*=cpu_generic*' zlib "$@"; }

# scikit-learn ships the example's data. Debian's DLPack is the oldest that <dictcomm/dlpack.hpp> serves.
get_torch_test_packages() {
  [[ $route != system ]] || return 0
  can_get_torch || die "the torch tests need micromamba, mamba or conda on PATH, or DICTCOMM_DEPS=system"
  get_torch_packages scikit-learn
  have_header dlpack/dlpack.h || apt_install libdlpack-dev
}

# The Python package is built for the Python that has torch.
get_binding_packages() {
  python_cmake_args=(-DDICTCOMM_BUILD_PYTHON=ON)
  [[ $route != system ]] || return 0
  can_get_torch || die "the Python tests need micromamba, mamba or conda on PATH, or DICTCOMM_DEPS=system"
  get_torch_packages scikit-learn nanobind dlpack pytest hypothesis pycocotools python-xxhash "$@"
  python_cmake_args+=("-DPython_EXECUTABLE=$deps_dir/torch/bin/python")
}

get_packaging_packages() {
  local missing=()
  have g++ || missing+=(g++)
  have clang++ || missing+=(clang)
  have git || missing+=(git)
  # CPack finds a .deb's dependencies with these two.
  if have dpkg-deb && ! have dpkg-shlibdeps; then missing+=(dpkg-dev); fi
  if have dpkg-deb && ! have file; then missing+=(file); fi
  if ((${#missing[@]})) && [[ $route != system ]]; then apt_install "${missing[@]}"; fi
}

get_python_packages() {
  local prefix=$deps_dir/python
  if [[ $route == conda ]]; then
    conda_install "$prefix" matplotlib-base mypy ruff
  elif [[ $route == apt && ! -x $prefix/bin/ruff ]]; then
    apt_install python3-venv
    say "installing from PyPI into $prefix: matplotlib mypy ruff" # Debian has no ruff
    python3 -m venv "$prefix" && "$prefix/bin/pip" install --quiet matplotlib mypy ruff >&2
  fi
  export PATH=$PATH:$prefix/bin
  # shellcheck disable=SC2034 # read by ./dev
  python=$([[ $route == system ]] && echo python3 || echo "$prefix/bin/python")
}

get_peer_packages() {
  [[ $route == conda ]] || die "the comparison takes MPICH and UCC from conda-forge, so it needs micromamba, mamba or conda"
  conda_install "$deps_dir/mpich" mpich
  if have apt-get && ((EUID == 0)); then apt_install libgloo-dev; fi
  get_network_packages
  get_python_packages
}

get_lint_packages() {
  local tool missing=()
  clang_tidy=clang-tidy
  for tool in clang-format clang-tidy shellcheck; do have "$tool" || missing+=("$tool"); done
  if [[ $route == conda ]]; then
    # This clang-tidy skips the system's headers, which halves its time. Only clang-format 14 gives this code's layout.
    conda_install "$deps_dir/tidy" clang-tools=22 clang-22
    # shellcheck disable=SC2034 # read by ./dev
    clang_tidy=$deps_dir/tidy/bin/clang-tidy
    if [[ $(clang-format --version 2>/dev/null) != *"version 14."* ]] || ! have shellcheck; then
      conda_install "$deps_dir/lint" clang-tools=14 shellcheck
      export PATH=$deps_dir/lint/bin:$PATH
    fi
  elif ((${#missing[@]})); then
    [[ $route == apt ]] || die "lint needs ${missing[*]}"
    apt_install "${missing[@]}"
  fi
}
