#!/usr/bin/env bash
# launch.sh CASE COMPILER_FLAGS...: runs job.cpp under a real launcher. CMakeLists.txt sets the variables below.
# Each case has a network and processes of its own, so nothing that it starts can be reached or can outlive it.
set -euo pipefail
shopt -s extglob
: "${JOB:?}" "${MPIRUN:?}" "${CXX:?}" "${DEPS:?}" "${HAS_PMIX:?}"

fail() { echo "FAILED: $*" && exit 1; }

skip() {
  [[ -z ${DICTCOMM_REQUIRE_LAUNCHERS:-} ]] || fail "$*"
  echo "skipped: $*" && exit 77
}

if [[ -z ${scratch:-} || $$ != 1 ]]; then
  isolate=(unshare --net --mount --uts --pid --fork --kill-child --mount-proc)
  ((EUID == 0)) || isolate+=(--map-root-user)
  reason=$("${isolate[@]}" ip link set lo up 2>&1) || skip "cannot make a network namespace: $reason"
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  scratch=$scratch "${isolate[@]}" "$0" "$@"
  exit
fi

case_name=$1
flags=("${@:2}")
here=$(dirname "$(realpath "$0")")
ip link set lo up
mount -t tmpfs tmpfs /dev/shm # MPI names files there after process ids
cd "$scratch"
unset RANK WORLD_SIZE "${!MASTER_@}" "${!LOCAL_@}" "${!SLURM_@}" "${!PMI@}" "${!TORCHELASTIC_@}"
unset DICTCOMM_{RANK,SIZE,RENDEZVOUS,TOKEN}
export TMPDIR=$scratch DICTCOMM_TIMEOUT=45s UCX_NET_DEVICES=lo LSAN_OPTIONS=detect_leaks=0 # MPI frees little
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader

# run COMMAND...: it must succeed, and what it prints is kept for `expect`.
run() {
  local status=0
  echo "+ $*"
  timeout -k 5 90 "$@" </dev/null &>output || status=$?
  cat output
  ((status == 0)) || fail "it exited with $status"
}

# expect COUNT PATTERN: that many whole lines match.
expect() { [[ $(grep -cx -- "$2" output) == "$1" ]] || fail "expected $1 of: $2"; }

# expect_sums RANKS CONNECTS
expect_sums() { for ((r = 0; r < $1; r++)); do expect "$2" "rank $r of $1: sum $(($1 * ($1 + 1) / 2))"; done; }

# For 3 ranks.
expect_halves() {
  expect 1 'world rank 0 is 1 of 2: sum 2'
  expect 1 'world rank 1 is 0 of 1: sum 1'
  expect 1 'world rank 2 is 0 of 2: sum 2'
}

# find_program DESCRIPTION VERSION_PATTERN CANDIDATE...: sets $program.
find_program() {
  for program in "${@:3}"; do
    if [[ $("$program" --version 2>/dev/null) =~ $2 ]]; then return; fi
  done
  skip "found no $1; ./dev test -L launchers gets it"
}

# Builds ./job with the compiler wrapper that belongs to $program.
build_job() {
  local name=${program##*/}
  local wrapper=${program%"$name"}${name/@(mpirun|mpiexec)/mpicxx}
  command -v "$wrapper" >/dev/null || skip "found $program but no $wrapper"
  OMPI_CXX=$CXX MPICH_CXX=$CXX run "$wrapper" -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX "$here/job.cpp" -o job \
    "-Wl,-rpath,$(dirname "$(command -v "$wrapper")")/../lib" "${flags[@]}"
}

# beside_mpi LAUNCHER_OF_3_RANKS... JOB: before, inside and after the program's own MPI.
beside_mpi() {
  run "$@" connect init mpi-sum connect halves finalize connect count-pmix
  expect_sums 3 3
  expect 3 'MPI has 3 ranks'
  expect_halves
}

# through_pmix MPIRUN JOB: ranks that aren't told how many share their host take it that there are several.
through_pmix() {
  ((HAS_PMIX)) || skip "dictcomm was built without pmix.h"
  local spread=(env -u OMPI_COMM_WORLD_LOCAL_SIZE "$2")
  beside_mpi "$1" --oversubscribe -n 3 "${spread[@]}"
  expect 3 'copies of libpmix: 1'
  run "$1" --oversubscribe -n 2 "${spread[@]}" init late mpi-sum finalize count-pmix
  expect 1 'bootstrap: .*PMIx: not every rank called connect() within the connect timeout.*DICTCOMM_RENDEZVOUS.*'
  expect_sums 2 1
  expect 2 'MPI has 2 ranks'
  expect 2 'copies of libpmix: 1'
}

build_for_open_mpi() {
  find_program "Open MPI $1" "Open( MPI|RTE)\) $1\." "$MPIRUN" mpirun.openmpi "$DEPS/openmpi/bin/mpirun"
  build_job
}

open_mpi() {
  build_for_open_mpi "$1"
  beside_mpi "$program" --oversubscribe -n 3 ./job
  through_pmix "$program" ./job
  run "$program" --oversubscribe -n 2 env -u OMPI_COMM_WORLD_LOCAL_SIZE ./job init finalize connect
  expect_sums 2 1
  # A program that was linked with the MPI of the build, which may be another.
  run "$program" --oversubscribe -n 2 env -u OMPI_COMM_WORLD_LOCAL_SIZE "$JOB" connect connect count-pmix
  expect_sums 2 2
  expect 2 'copies of libpmix: 1'
}

test_Variables() {
  # shellcheck disable=SC2016 # for the inner shell
  local two_ranks='RANK=1 "$0" connect & RANK=0 "$0" connect && wait $!'
  run env WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500 sh -c "$two_ranks" "$JOB"
  expect_sums 2 1
}

test_MpiHeader() {
  run "$MPIRUN" --oversubscribe -n 3 "$JOB" wrong-time init halves null finalize wrong-time
  expect_halves
  expect 6 'bootstrap: .* between MPI_Init and MPI_Finalize'
  expect 3 'bootstrap: .* MPI_COMM_NULL'
}

test_Pmix() { through_pmix "$MPIRUN" "$JOB"; }
test_OpenMpi4() { open_mpi 4; }
test_OpenMpi5() { open_mpi 5; }

test_Mpich() {
  find_program MPICH HYDRA "$DEPS/mpich/bin/mpirun" mpirun.mpich
  build_job
  beside_mpi "$program" -n 3 ./job
  # Two jobs at once, whose ranks are grandchildren of the launcher.
  # shellcheck disable=SC2016 # for the inner shell
  run sh -c '"$0" -n 2 timeout 60 ./job connect & "$0" -n 3 timeout 60 ./job connect && wait $!' "$program"
  expect_sums 2 1
  expect_sums 3 1
}

test_Torchrun() {
  program=$(command -v "$DEPS/torch/bin/torchrun" torchrun | head -n 1 || true)
  [[ -n $program ]] || skip "found no torchrun; ./dev test -L launchers gets it"
  run "$program" --no-python --nproc_per_node 1 "$JOB" batches
  expect 1 'of 1: x 2, xx 4'
  run "$program" --no-python --nproc_per_node 3 --max_restarts 1 "$JOB" abort-first-attempt batches connect
  expect 3 'peer_aborted: .*rank 1.*bad batch.*'
  expect 3 'of 3: x 3, xx 12.5'
  expect_sums 3 1
}

# Two nodes, which are two daemons on this host.
start_slurm() {
  export SLURM_CONF=$scratch/slurm.conf
  hostname controller
  echo '127.0.0.1 localhost controller node1 node2' >hosts
  mount --bind hosts /etc/hosts
  # Slurm looks up no name on a host that has only loopback addresses.
  ip address add 192.0.2.1/32 dev lo
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=controller
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
StateSaveLocation=$scratch
SlurmctldPidFile=$scratch/controller.pid
SlurmdPidFile=$scratch/%n.pid
SlurmdSpoolDir=$scratch/%n
TmpFS=$scratch/%n
NodeName=node1 NodeHostname=controller Port=7001 CPUs=4
NodeName=node2 NodeHostname=controller Port=7002 CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
  mkdir node1 node2
  slurmctld -D &>controller.log &
  for node in node1 node2; do slurmd -D -N "$node" &>"$node.log" & done
  for _ in {1..100}; do
    if [[ $(sinfo -h -t idle -o %D 2>/dev/null) == 2 ]]; then return; fi
    sleep 0.2
  done
  fail "the cluster did not start: $(tail ./*.log)"
}

test_Srun() {
  PATH=$PATH:/usr/sbin
  for program in srun sinfo slurmd slurmctld; do
    command -v $program >/dev/null || skip "found no $program; ./dev test -L launchers gets it"
  done
  ((HAS_PMIX)) || skip "dictcomm was built without pmix.h"
  start_slurm
  for nodes in 1 2; do
    for mpi in none pmi2 pmix; do
      run srun --mpi=$mpi -N $nodes -n 3 "$JOB" connect connect
      expect_sums 3 2
    done
  done
  # The nodes' names differ, so MPI takes them for two hosts.
  export OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo
  build_for_open_mpi 4
  for job in "$JOB" ./job; do beside_mpi srun --mpi=pmix -N 2 -n 3 "$job"; done
}

"test_$case_name"
