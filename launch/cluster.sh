# Sourced by the launch scripts: the shape of the job, from the environment or by default this node's GPUs.
: "${NODES:=1}" "${NODE_RANK:=0}" "${MASTER_ADDR:=127.0.0.1}"
# Several nodes must agree on a port. One node takes a free one, so that jobs can share a machine.
if ((NODES > 1)) || [ -n "${HOSTFILE:-}" ]; then
    : "${MASTER_PORT:=29500}"
fi
: "${PROCESSES:=$(python -c 'import torch; print(max(1, torch.cuda.device_count()))')}"  # on each node

# Starts the calling script again with a MASTER_PORT, unless it has one.
reserve_port() {
    [ -n "${MASTER_PORT:-}" ] || PROCESSES=$PROCESSES exec python "$(dirname "$0")/reserve_port.py" bash "$0" "$@"
}
