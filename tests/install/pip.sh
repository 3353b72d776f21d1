#!/usr/bin/env bash
# pip.sh folder|wheel|git: installs the working tree by that route into a new virtual environment, and uses it there.
# ctest sets OTHER_UCP to the libucp of its build, and STAND_IN.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=tests/install/outsider.sh
source "$here/outsider.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Nothing of ./dev's packages may be found.
PATH=$(tr : '\n' <<<"$PATH" | grep -v '/\.deps/\|/build[^/]*/bin$' | paste -sd :)
unset CMAKE_PREFIX_PATH LD_LIBRARY_PATH PYTHONPATH
export UCX_NET_DEVICES=lo

publish_working_tree "$work/origin.git" README.md pyproject.toml .gitignore python
git clone --quiet origin.git checkout
python3 -m venv env
case $1 in
  folder) (cd checkout && ../env/bin/pip install --quiet .) ;;
  git) env/bin/pip install --quiet "git+file://$work/origin.git" ;;
  wheel)
    # As on a machine with no nvcc, and for every GPU.
    env -u CUDAARCHS CMAKE_ARGS=-DDICTCOMM_NVCC=none env/bin/pip wheel --quiet --no-deps --wheel-dir dist ./checkout
    env/bin/pip install --quiet dist/dictcomm-*.whl
    ;;
  *) fail "unknown route '$1'" ;;
esac
rm -rf checkout origin.git

cat >job.py <<'END'
import importlib.metadata, importlib.resources, importlib.util, pathlib, sys
import dictcomm

comm = dictcomm.connect()
assert comm.all_reduce({"a": 1, comm.rank: 2.5}) == {"a": 2, 0: 2.5, 1: 2.5}
assert importlib.util.find_spec("torch") is None
(hook,) = importlib.metadata.entry_points(group="torch.backends")
hook.load()()
assert all((importlib.resources.files(dictcomm) / name).is_file() for name in ("py.typed", "_native.pyi"))
loaded = [line for line in pathlib.Path("/proc/self/maps").read_text().splitlines() if "libucp" in line]
assert loaded and all(sys.argv[1] in line for line in loaded), loaded
END
env/bin/dictcomm run -n 2 env/bin/python job.py "$(realpath env)"
env/bin/dictcomm run -n 2 env/bin/dictcomm doctor | tee report
grep -q 'built with CUDA' report || fail "the package has no CUDA"
if [[ -d ${STAND_IN:-} ]]; then
  LD_LIBRARY_PATH=$STAND_IN STAND_IN_SM=$([[ $1 == wheel ]] && echo 120 || echo 75) CUDA_DISABLE_PTX_JIT=1 \
    DICTCOMM_DEVICE_PATH=direct env/bin/dictcomm run -n 2 env/bin/dictcomm doctor | tee report
  grep -q cuda_ipc report || fail "the package's UCX does not carry CUDA memory"
fi
[[ $(env/bin/dictcomm --version) == "dictcomm $(env/bin/python -c 'import dictcomm; print(dictcomm.__version__)')" ]] ||
  fail "the command and the package differ in version"

# An MPI keeps its UCX, be it this build's or the system's.
for ucp in "$OTHER_UCP" $(PATH=$PATH:/sbin ldconfig -p | awk '$1 == "libucp.so.0" { print $NF; exit }'); do
  c++ -shared -o libmpi.so -x c++ /dev/null -x none -Wl,--no-as-needed "$ucp" -Wl,-rpath,"${ucp%/*}"
  for steps in "import connect mpi" "import mpi connect" "mpi import connect"; do
    # shellcheck disable=SC2086 # one word for each step
    env/bin/dictcomm run -n 2 env/bin/python "$here/beside_mpi.py" ./libmpi.so "${ucp%/*}" $steps ||
      fail "an MPI on $ucp does not work beside the package, with the steps: $steps"
  done
done

# A UCX that the user names takes the place of the package's.
env/bin/pip install --quiet --no-deps --target cluster 'libucx-cu12>=1.22,<2'
export LD_LIBRARY_PATH=$work/cluster/libucx/lib
env/bin/dictcomm run -n 2 env/bin/python job.py "$(realpath cluster)"
LD_DEBUG=files env/bin/dictcomm doctor 2>loaded
if grep -q libucp-dictcomm loaded; then fail "the doctor examines another UCX than the package uses"; fi
