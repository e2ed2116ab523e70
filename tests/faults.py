"""Real runs in which something goes wrong."""

import itertools
import math
import os
import resource
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import dist_pref
from dist_pref.training import loop as steps
from dist_pref.training import step as passes
from dist_pref.training.output import summary


@dist_pref.register_loss("fails_on_rank_1")
def fails_on_rank_1(pairs, options):
    """A loss. Rank 0 notices nothing, as inside an NCCL collective."""
    if os.environ["RANK"] == "1":
        raise ArithmeticError("a fault of mine")
    time.sleep(3600)


@dist_pref.register_loss("kills_rank_1_once")
def kills_rank_1_once(pairs, options):
    """A loss that acts after the first checkpoint. Rank 0 notices nothing, so its launcher counts no restart."""
    mark = Path(f"hit-{os.environ['RANK']}")
    if Path("out/checkpoint-2").exists() and not mark.exists():
        mark.touch()
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(3600)
    return pairs.rejected - pairs.chosen


@dist_pref.register_loss("hangs_in_step_2")
def hangs_in_step_2(pairs, options):
    """A loss. Rank 0 waits for rank 1, if there is one, inside a collective."""
    if Path("out/metrics.jsonl").read_text() and os.environ.get("RANK") != "0":
        Path("hanging").touch()
        time.sleep(3600)
    return pairs.rejected - pairs.chosen


@contextmanager
def in_evaluation(micro_batch, action):
    """Acts in that micro-batch, counted over all evaluations. Yields a list with an entry for each so far."""
    real, seen = passes.pair_losses, []

    def pair_losses(*args):
        if not torch.is_grad_enabled():
            seen.append(None)
            if len(seen) == micro_batch:
                action()
        return real(*args)

    with mock.patch.object(passes, "pair_losses", pair_losses):
        yield seen


@contextmanager
def before_step(number, action):
    real, count = steps.queue_pairs, itertools.count(1)

    def queue_pairs(*args):
        if next(count) == number:
            action()
        return real(*args)

    with mock.patch.object(steps, "queue_pairs", queue_pairs), mock.patch.object(summary, "_draw_curves"):
        yield


def train_on_a_small_disk(most_bytes=20_000, from_step=4, **keys):
    """The kernel fails writes past a file size, which needs no privilege, as a full disk would."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with before_step(from_step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))):
            return dist_pref.train(dist_pref.Config(**keys))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def train_with_a_nan(**keys):
    """It enters the first micro-batch of step 2, on rank 1 alone, and reaches only the embedding's gradient."""
    armed = []

    def spoil(module, _, output):
        if armed and isinstance(module, torch.nn.Embedding) and output.requires_grad:
            output.register_hook(lambda gradient: gradient * math.nan)
            armed.clear()

    with (
        torch.nn.modules.module.register_module_forward_hook(spoil),
        before_step(2, lambda: armed.extend([True] * int(os.environ["RANK"]))),
    ):
        dist_pref.train(dist_pref.Config(**keys))
    return {}
