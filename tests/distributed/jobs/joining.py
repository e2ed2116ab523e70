"""Run on each test host: joins in several ways, and prints the interface that gloo was given and a sum over it."""

import json
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from dist_pref.parallel.world import World

SETTING = "GLOO_SOCKET_IFNAME"


def join(address, port, setting="", callers_interface=None):
    rank = int(os.environ["RANK"])
    if callers_interface:  # stands for an NCCL group, which finds its own way, and has no MASTER_ADDR
        os.environ[SETTING] = callers_interface
        dist.init_process_group("gloo", f"tcp://{address}:{port}", timedelta(seconds=60), 2, rank)
        os.environ.pop("MASTER_ADDR", None)
    else:
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    os.environ[SETTING] = setting
    world = World.join(on_gpu=False, timeout_seconds=60).in_sequence_groups(2)
    total = torch.tensor(rank + 1)
    dist.all_reduce(total, group=world.sequence.group)
    dist.all_reduce(total, group=world.host_group)
    dist.destroy_process_group()
    return os.environ[SETTING], total.item()


if __name__ == "__main__":
    cases = json.loads(sys.argv[1])
    print(json.dumps({name: join(port=29500 + index, **case) for index, (name, case) in enumerate(cases.items())}))
