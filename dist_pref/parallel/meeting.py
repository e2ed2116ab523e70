"""How the processes of a launch find each other, after a restart too."""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from dist_pref.errors import UsageError


def meet(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The launcher's store, this process's rank, and the number of processes."""
    if "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    # torchrun's store outlives a restart, with the dead processes' addresses in it.
    return dist.PrefixStore(_name_of_attempt(store, rank, size, timeout), store), rank, size


def _name_of_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Launchers count restarts each for itself. So rank 0 chooses a name, which it tells to whoever asks, until all
    have confirmed it. An answer is stored under its asker's own random word, so none can be an earlier attempt's."""
    word, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"asks/{rank}", word)
        word = store.get(f"answer/{word}").decode()
        store.set(f"{word}/heard/{rank}", "")
        return word
    waiting = set(range(1, size))
    while waiting := {other for other in waiting if not store.check([f"{word}/heard/{other}"])}:
        if time.monotonic() > deadline:
            raise UsageError(f"Rank {min(waiting)} did not join within ddp_timeout; see its node's log.")
        for key in (f"asks/{other}" for other in waiting):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", word)
        time.sleep(0.02)
    return word
