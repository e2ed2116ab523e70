#!/usr/bin/env bash
# One torchrun per node of a Slurm job. Submit it from the repository's root, with dist_pref's environment active:
#   sbatch --nodes 4 --gpus-per-node 8 launch/slurm.sh train launch/examples/fsdp2-hybrid.yaml
#SBATCH --job-name dist-pref
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --mem 0
set -euo pipefail
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
export NODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${hosts[0]}
# A node's ranks share its one task, which therefore needs all the job's CPUs there. Each of these would narrow them.
unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_EXACT
exec srun --nodes "$NODES" --ntasks "$NODES" --ntasks-per-node 1 --cpu-bind=none --kill-on-bad-exit=1 \
    bash -c 'NODE_RANK=$SLURM_NODEID exec bash launch/torchrun.sh "$@"' torchrun "$@"
