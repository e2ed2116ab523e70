"""Launchers give each rank one thread, which is too few for an optimizer step on the host."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def on_fair_share_of_cores() -> Iterator[None]:
    """Run torch's CPU ops on this rank's share of the cores that the node's ranks may use."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1"))  # the latter is DeepSpeed's
    before = torch.get_num_threads()
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    try:
        yield
    finally:
        torch.set_num_threads(before)
