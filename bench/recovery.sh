#!/usr/bin/env bash
# recovery.sh [KILLS]: what a commit and a recovery cost, the latter beside Open MPI's ULFM. `./dev bench-recovery` puts
# the programs on the path.
set -euo pipefail
kills=${1:-40}
[[ $kills =~ ^[1-9][0-9]{0,3}$ ]] || { echo "usage: ./dev bench-recovery [KILLS]" >&2 && exit 2; }
export UCX_NET_DEVICES=lo OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# row TITLE COMMAND...: a job for each kill, with each of the 8 ranks as the victim in turn.
row() {
  for ((kill = 0; kill < kills; kill++)); do
    timeout -k 2 10 "${@:2}" $((kill % 8)) 2>/dev/null </dev/null || true
  done | sort -n | awk -v title="$1" -v kills="$kills" '
    / ms for 7 survivors$/ { times[++count] = $1 }
    END { printf "%s: median %s ms, worst %s ms; %d of %d jobs gave a time\n", title, times[int(count / 2) + 1], times[count], count, kills }'
}

for ranks in 2 8; do dictcomm run -n "$ranks" dictcomm_recovery_bench commit; done
ours=(dictcomm run -n 8 --min-ranks 7 dictcomm_recovery_bench dictcomm)
ulfm=(mpirun --with-ft ulfm --oversubscribe --bind-to none -n 8 --mca mpi_yield_when_idle 1 --mca pml ob1)
row "dictcomm, shared memory" "${ours[@]}"
row "ULFM, shared memory" "${ulfm[@]}" --mca btl self,sm dictcomm_recovery_bench ulfm
row "dictcomm, TCP" env UCX_TLS=tcp "${ours[@]}"
row "ULFM, TCP" "${ulfm[@]}" --mca btl self,tcp --mca btl_tcp_if_include lo dictcomm_recovery_bench ulfm
