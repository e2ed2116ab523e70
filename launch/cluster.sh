# Sourced by the launch scripts: the shape of the job, from the environment or by default this node's GPUs.
: "${NODES:=1}" "${NODE_RANK:=0}" "${MASTER_ADDR:=127.0.0.1}" "${MASTER_PORT:=29500}"
: "${PROCESSES:=$(python -c 'import torch; print(max(1, torch.cuda.device_count()))')}"  # on each node
