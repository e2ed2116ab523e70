#!/usr/bin/env bash
# The same under DeepSpeed's launcher, with any backend. On several nodes, run it once with HOSTFILE set; it uses ssh.
set -euo pipefail
source "$(dirname "$0")/cluster.sh"
reserve_port "$@"
if [ -n "${HOSTFILE:-}" ]; then
    where=(--hostfile "$HOSTFILE")
elif ((NODES > 1)); then
    echo "DeepSpeed's launcher finds the nodes in a file: set HOSTFILE in place of NODES." >&2
    exit 2
elif [ -n "${CUDA_VISIBLE_DEVICES:-}" ]; then
    where=()  # given a count, the launcher would ignore the choice of GPUs
else
    where=(--num_accelerators "$PROCESSES" --master_addr "$MASTER_ADDR")
fi
exec deepspeed "${where[@]}" --master_port "$MASTER_PORT" --module dist_pref "$@"
