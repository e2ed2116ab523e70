"""Which examples make each step. `planner.py` then lays a step out on ranks and micro-batches."""

import itertools
from collections.abc import Iterator

import numpy as np


def steps_per_epoch(examples: int, per_step: int) -> int:
    return -(-examples // per_step)


def epoch_order(examples: int, seed: int | None, epoch: int, *window: int) -> np.ndarray:
    """The examples' indices, shuffled unless `seed` is None."""
    return np.arange(examples) if seed is None else np.random.default_rng([seed, epoch, *window]).permutation(examples)


def step_indices(examples: int, per_step: int, seed: int | None) -> Iterator[np.ndarray]:
    """The indices of each step's examples, epoch after epoch without end. An epoch's last step may be short."""
    for epoch in itertools.count():
        yield from split(epoch_order(examples, seed, epoch), per_step)


def split(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
