#!/bin/sh
# Runs a command in a network namespace of its own, whose loopback is held to 2 Gbit/s.
# Needs Linux with iproute2, and either root or unprivileged user namespaces.
set -eu
PATH=$PATH:/usr/sbin:/sbin
for tool in unshare ip tc; do
  command -v $tool >/dev/null || { echo "$0 needs $tool: install util-linux and iproute2." >&2; exit 1; }
done
[ "$(id -u)" = 0 ] && as_root= || as_root=--map-root-user
exec unshare --net $as_root sh -ec '
  ip link set lo up
  tc qdisc add dev lo root tbf rate 2gbit burst 256kb latency 200ms
  exec "$@"' slow_loopback "$@"
