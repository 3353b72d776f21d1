#!/usr/bin/env bash
# launch.sh CASE COMPILER_FLAGS...: runs job.cpp under a real launcher. CMakeLists.txt sets the variables below.
# Each case has a network and processes of its own, so nothing that it starts can be reached or can outlive it.
set -euo pipefail
shopt -s extglob
: "${JOB:?}" "${CLI:?}" "${MPIRUN:?}" "${CXX:?}" "${DEPS:?}" "${HAS_PMIX:?}"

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

# run_to_fail COMMAND...: the same for one that must fail, and by itself.
run_to_fail() {
  # shellcheck disable=SC2016 # for the inner shell
  run sh -c '! "$@"' - "$@"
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

# with_absent_rank LAUNCHER_OF_2_RANKS... JOB
with_absent_rank() {
  DICTCOMM_CONNECT_TIMEOUT=' 300 MS' run "$@" init absent interrupted other-version mpi-sum finalize
  expect 2 'bootstrap: .*not every rank of the MPI communicator .* within the connect timeout.*'
  expect 1 'bootstrap: connect() was interrupted'
  expect 1 'bootstrap: .*version [0-9]* on rank 0, but version 99 on rank 1.*'
  expect 2 'MPI has 2 ranks'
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

# Writes ./loop FIRST_RANK SIZE PORT COMMAND..., a launcher of two ranks.
write_loop() {
  cat >loop <<'END'
#!/bin/sh
first=$1
export WORLD_SIZE=$2 MASTER_ADDR=localhost MASTER_PORT=$3
shift 3
RANK=$((first + 1)) "$@" &
RANK=$first "$@" && wait $!
END
  chmod +x loop
}

# Makes host0 and host1 beside this one, "head", and writes ./on HOST COMMAND..., which stands in for ssh.
make_hosts() {
  hostname head
  printf '%s\n' '127.0.0.1 localhost' '10.77.0.1 head' '10.77.0.10 host0' '10.77.0.11 host1' >hosts
  mount --bind hosts /etc/hosts
  mount -t tmpfs tmpfs /run # where ip keeps its namespaces
  ip link add switch type bridge
  ip address add 10.77.0.1/24 dev switch
  ip link set switch up
  for i in 0 1; do
    ip netns add host$i
    ip link add port$i type veth peer name eth0 netns host$i
    ip link set port$i master switch up
    ip -n host$i address add 10.77.0.1$i/24 dev eth0
    ip -n host$i link set lo up
    ip -n host$i link set eth0 up
  done
  for _ in {1..250}; do
    if [[ $(ip -n host0 link show eth0 && ip -n host1 link show eth0) == *"state UP"*"state UP"* ]]; then break; fi
    sleep 0.02
  done
  cat >on <<'END'
#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts --ipc sh -c "hostname $host; $*"
END
  chmod +x on
  export UCX_NET_DEVICES=eth0
}

build_for_open_mpi() {
  find_program "Open MPI $1" "Open( MPI|RTE)\) $1\." "$MPIRUN" mpirun.openmpi "$DEPS/openmpi/bin/mpirun"
  build_job
}

open_mpi() {
  build_for_open_mpi "$1"
  beside_mpi "$program" --oversubscribe -n 3 ./job
  with_absent_rank "$program" --oversubscribe -n 2 ./job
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

test_Nested() {
  write_loop
  local mpirun=("$MPIRUN" --oversubscribe --bind-to none)
  for outer in "${mpirun[*]} -n 1" "$CLI run -n 1" "env RANK=0 WORLD_SIZE=1"; do
    for inner in "./loop 0 2 29500" "${mpirun[*]} -n 2" "$CLI run -n 2"; do
      [[ ${outer%% *} != "${inner%% *}" ]] || continue
      # shellcheck disable=SC2086 # each is several words
      run $outer $inner "$JOB" connect
      expect_sums 2 1
    done
  done
  # Each of two tasks starts a half of one world, and then a world of its own.
  # shellcheck disable=SC2016 # for the inner shell
  run "${mpirun[@]}" -n 2 sh -c './loop $((2 * OMPI_COMM_WORLD_RANK)) 4 29500 "$0" connect &&
    ./loop 0 2 $((29501 + OMPI_COMM_WORLD_RANK)) "$0" connect' "$JOB"
  expect_sums 4 1
  expect_sums 2 2
  # shellcheck disable=SC2016 # for the inner shell
  local stray=(sh -c 'RANK=0 WORLD_SIZE=1 "$0" connect; exit' "$JOB")
  run "$CLI" run -n 2 "${stray[@]}"
  expect_sums 2 1
  run "${mpirun[@]}" -n 2 "${stray[@]}"
  expect 2 'dictcomm: warning: connect: WORLD_SIZE=1 .*OMPI_COMM_WORLD_SIZE=2.*'
  run_to_fail "${mpirun[@]}" -n 2 env RANK=0 WORLD_SIZE=1 "$JOB" connect
  grep -q '^failed: .*OMPI_COMM_WORLD_SIZE=2.* WORLD_SIZE=1' output || fail "no error shows both launchers"
  expect 0 'rank .*'
}

test_MpiHeader() {
  run "$MPIRUN" --oversubscribe -n 3 "$JOB" wrong-time init halves null finalize wrong-time
  expect_halves
  expect 6 'bootstrap: .* between MPI_Init and MPI_Finalize'
  expect 3 'bootstrap: .* MPI_COMM_NULL'
  with_absent_rank "$MPIRUN" --oversubscribe -n 2 "$JOB"
}

test_Pmix() { through_pmix "$MPIRUN" "$JOB"; }
test_OpenMpi4() { open_mpi 4; }

test_OpenMpi5() {
  open_mpi 5
  run "$program" --with-ft ulfm --oversubscribe -n 3 ./job survive
  expect_sums 2 1
}

test_Mpich() {
  find_program MPICH HYDRA "$DEPS/mpich/bin/mpirun" mpirun.mpich
  build_job
  beside_mpi "$program" -n 3 ./job
  # Two jobs at once, whose ranks are grandchildren of the launcher.
  # shellcheck disable=SC2016 # for the inner shell
  run sh -c '"$0" -n 2 timeout 60 ./job connect & "$0" -n 3 timeout 60 ./job connect && wait $!' "$program"
  expect_sums 2 1
  expect_sums 3 1
  with_absent_rank "$program" -n 2 ./job
}

test_MpichPort() {
  find_program MPICH HYDRA "$DEPS/mpich/bin/mpirun" mpirun.mpich
  build_job
  for size in 1 2; do
    run "$program" -pmi-port -n $size ./job connect
    expect_sums $size 1
  done
  run "$program" -n 1 "$program" -pmi-port -n 2 ./job connect
  expect_sums 2 1
  beside_mpi "$program" -pmi-port -n 3 ./job
  run "$program" -pmi-port -n 2 ./job init refused mpi-sum finalize
  expect 2 'bootstrap: .*-pmi-port.*connect(MPI_Comm).*'
  expect 2 'MPI has 2 ranks'
}

test_MpichHosts() {
  find_program MPICH HYDRA "$DEPS/mpich/bin/mpirun" mpirun.mpich
  build_job
  make_hosts
  # No rank shares a host with mpirun.
  local spread=("$program" -launcher rsh -launcher-exec "$scratch/on" -hosts 'host1:2,host0:1' -n 3)
  for mode in "" -pmi-port; do
    run "${spread[@]}" $mode ./job connect connect
    expect_sums 3 2
    beside_mpi "${spread[@]}" $mode ./job
  done
  run "${spread[@]}" ./job init connect mpi-sum finalize connect
  expect_sums 3 2
  expect 3 'MPI has 3 ranks'
  # shellcheck disable=SC2016 # for the inner shell
  run "${spread[@]}" bash -c './job refused {PMI_FD}>&-'
  expect 3 'bootstrap: .*PMI_FD has been closed.*DICTCOMM_RENDEZVOUS.*'
}

find_torchrun() {
  program=$(command -v "$DEPS/torch/bin/torchrun" torchrun | head -n 1 || true)
  [[ -n $program ]] || skip "found no torchrun; ./dev test -L launchers gets it"
}

test_TorchrunHosts() {
  find_torchrun
  make_hosts
  local node="$program --no-python --nnodes 2 --nproc_per_node 2" job="$JOB connect connect"
  run sh -c "./on host1 $node --node_rank 1 --master_addr host0 $job &
    ./on host0 $node --node_rank 0 --master_addr localhost $job && wait \$!"
  expect_sums 4 2
  node+=" --rdzv_backend c10d --rdzv_endpoint host0:29400"
  run sh -c "./on host1 $node $job & ./on host0 $node $job && wait \$!"
  expect_sums 4 2
}

test_Torchrun() {
  find_torchrun
  run "$program" --no-python --nproc_per_node 1 "$MPIRUN" --oversubscribe -n 2 "$JOB" connect
  expect_sums 2 1
  run "$CLI" run -n 1 "$program" --no-python --nproc_per_node 2 "$JOB" connect
  expect_sums 2 1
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
  run_to_fail srun --kill-on-bad-exit=0 -N 2 -n 3 "$JOB" survive # srun gives the worst exit code
  expect_sums 2 1
  write_loop
  # shellcheck disable=SC2016 # for the inner shell
  run srun -N 2 -n 2 sh -c './loop $((2 * SLURM_PROCID)) 4 29500 "$0" connect' "$JOB"
  expect_sums 4 1
  # The nodes' names differ, so MPI takes them for two hosts.
  export OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo
  build_for_open_mpi 4
  for job in "$JOB" ./job; do beside_mpi srun --mpi=pmix -N 2 -n 3 "$job"; done
}

"test_$case_name"
