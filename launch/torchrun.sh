#!/usr/bin/env bash
# One process per GPU, under torchrun. On several nodes, run it on each with NODES, NODE_RANK and MASTER_ADDR set.
#   launch/torchrun.sh train launch/examples/fsdp2.yaml --beta 0.05
set -euo pipefail
source "$(dirname "$0")/cluster.sh"
if [ -n "${MASTER_PORT:-}" ]; then
    where=(--nnodes "$NODES" --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT")
else
    where=(--standalone --local-addr 127.0.0.1)
fi
exec torchrun "${where[@]}" --nproc-per-node "$PROCESSES" -m dist_pref "$@"
