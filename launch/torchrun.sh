#!/usr/bin/env bash
# One process per GPU, under torchrun. On several nodes, run it on each with NODES, NODE_RANK and MASTER_ADDR set.
#   launch/torchrun.sh train launch/examples/fsdp2.yaml --beta 0.05
set -euo pipefail
source "$(dirname "$0")/cluster.sh"
exec torchrun --nnodes "$NODES" --node-rank "$NODE_RANK" --nproc-per-node "$PROCESSES" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" -m dist_pref "$@"
