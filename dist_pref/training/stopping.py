"""Lets a run end its step and save when it is asked to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from dist_pref.parallel.world import World


@contextmanager
def deferring_sigterm(world: World) -> Iterator[Callable[[], bool]]:
    """Yields a collective call that tells whether any rank has had SIGTERM."""
    received = threading.Event()
    # Reading a flag on the GPU would wait for the optimizer, when the next batch could be prepared meanwhile.
    device = "cpu" if world.size == 1 or "gloo" in dist.get_backend() else world.device

    def is_asked_to_stop() -> bool:
        flag = torch.tensor(int(received.is_set()), device=device)
        if world.size > 1:
            dist.all_reduce(flag)
        return bool(flag)

    if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
        yield is_asked_to_stop
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield is_asked_to_stop
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
