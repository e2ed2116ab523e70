"""Makes the groups of a run, and reports the ranks and the timeout of each."""

import torch
import torch.distributed as dist

from dist_pref.parallel.world import World


def groups(sequence_size, shards, timeout):
    world = World.join(on_gpu=False, timeout_seconds=timeout).in_sequence_groups(sequence_size)
    mesh = world.sharding_mesh(shards)
    by_name = {"sequence": world.sequence.group, "shard": mesh.get_group(1), "replicate": mesh.get_group(0)}
    return {
        name: [dist.get_process_group_ranks(group), group._get_backend(torch.device("cpu")).options._timeout.seconds]
        for name, group in by_name.items()
    }
