#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
# Usage: sbatch examples/train.slurm train.py [arguments]

# Each task is one rank. They meet at the first host, on a port that other jobs are unlikely to use.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# If a host's name does not resolve to an address that the others reach, name the interface.
# export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0

srun --kill-on-bad-exit python "$@"
