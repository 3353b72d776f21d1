#!/usr/bin/env bash
# Usage: named.sh HOSTS COMMAND... Runs a rank of `dictcomm run` under a host name of its own, which is enough for it
# to count as on another host. HOSTS has each rank's, as in 0,0,1.
set -euo pipefail
IFS=, read -ra hosts <<<"$1"
unshare --uts true || { echo "this user cannot make namespaces" && exit 0; }
# shellcheck disable=SC2016 # for the inner shell
exec unshare --uts sh -c 'hostname "$0" && exec "$@"' "host${hosts[DICTCOMM_RANK]}" "${@:2}"
