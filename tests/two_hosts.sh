#!/bin/sh
# Usage: two_hosts.sh PYTHON RANKS_A_HOST SCRIPT [ARGUMENT...]
# Runs torchrun on two network namespaces that a veth pair joins, and that reach nothing else.
# Needs Linux with iproute2, and root.
set -eu
export PATH=$PATH:/usr/sbin:/sbin CUDA_VISIBLE_DEVICES= GLOO_SOCKET_IFNAME=cable OMP_NUM_THREADS=1
python=$1 ranks=$2 name=optimus-$$
shift 2
trap 'ip netns delete $name-1; ip netns delete $name-2' EXIT
ip netns add $name-1
ip netns add $name-2
ip link add cable netns $name-1 type veth peer name cable netns $name-2
for host in 1 2; do
  ip -n $name-$host address add 10.0.0.$host/24 dev cable
  ip -n $name-$host link set cable up
  ip -n $name-$host link set lo up
done
launch() {
  host=$1
  shift
  ip netns exec $name-$host "$python" -m torch.distributed.run --nnodes 2 --node-rank $((host - 1)) \
    --nproc-per-node "$ranks" --master-addr 10.0.0.1 --master-port 29500 "$@"
}
launch 2 "$@" &
second=$!
launch 1 "$@"
wait $second
