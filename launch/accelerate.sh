#!/usr/bin/env bash
# The same under accelerate launch. It only starts the processes: the run's config chooses backend and precision.
set -euo pipefail
source "$(dirname "$0")/cluster.sh"
reserve_port "$@"
several=()
((NODES * PROCESSES == 1)) || several=(--multi_gpu)
exec accelerate launch "${several[@]}" --num_machines "$NODES" --machine_rank "$NODE_RANK" \
    --num_processes $((NODES * PROCESSES)) --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" \
    --mixed_precision no --dynamo_backend no -m dist_pref "$@"
