#!/usr/bin/env bash
# Usage: two_hosts.sh MPIRUN_ARGUMENTS... Runs a job on two hosts made of namespaces and joined by a veth pair, with a
# core each. It needs root, and touches none of the machine's own interfaces.
#   TWO_HOSTS_RANKS  on each host; default: 1
#   TWO_HOSTS_RATE   of the link each way, such as 1gbit; default: no limit
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
self=$(realpath "${BASH_SOURCE[0]}")
isolated=(unshare --net --ipc --uts --mount)

become() {
  hostname "$1"
  mount -t sysfs sysfs /sys # where UCX looks for interfaces
  mount -t tmpfs tmpfs /dev/shm
  ip link set lo up
}

await() {
  for _ in {1..500}; do
    if "$@" 2>/dev/null; then return 0; fi
    sleep 0.02
  done
  echo "two_hosts: gave up waiting for: $*" >&2 && return 1
}

case ${TWO_HOSTS_ROLE:-} in
  '') TWO_HOSTS_ROLE=first exec "${isolated[@]}" "$self" "$@" ;;
  second) become second && exec sleep 3600 ;;
  agent) shift && exec nsenter -t "$TWO_HOSTS_SECOND" -n -i -u -m taskset -c 1 sh -c "$*" ;; # in place of ssh
esac

become first
TWO_HOSTS_ROLE=second "${isolated[@]}" "$self" &
second=$!
trap 'kill "$second"' EXIT
await grep -qx sleep "/proc/$second/comm"
ip link add eth0 type veth peer name eth0 netns "$second"
ip address add 10.77.0.1/24 dev eth0
ip link set eth0 up
nsenter -t "$second" -n sh -c 'ip address add 10.77.0.2/24 dev eth0 && ip link set eth0 up'
if [[ -n ${TWO_HOSTS_RATE:-} ]]; then
  shape=(tc qdisc add dev eth0 root tbf rate "$TWO_HOSTS_RATE" burst 128kb latency 100ms)
  "${shape[@]}"
  nsenter -t "$second" -n "${shape[@]}"
fi
await grep -qx up /sys/class/net/eth0/operstate
await nsenter -t "$second" -m grep -qx up /sys/class/net/eth0/operstate

export TWO_HOSTS_ROLE=agent TWO_HOSTS_SECOND=$second PRTE_MCA_plm_ssh_agent=$self OMPI_MCA_plm_rsh_agent=$self
ranks=${TWO_HOSTS_RANKS:-1}
taskset -c 0 mpirun -n $((2 * ranks)) --host "10.77.0.1:$ranks,10.77.0.2:$ranks" --bind-to none \
  -x UCX_NET_DEVICES=eth0 -x DICTCOMM_RENDEZVOUS=10.77.0.1:29600 "$@"
