"""Which pairs make each step. It depends only on the seed and the step's number."""

import itertools
from collections.abc import Iterator

import numpy as np


def steps_per_epoch(pairs: int, pairs_per_step: int) -> int:
    return -(-pairs // pairs_per_step)


def epoch_order(pairs: int, seed: int | None, epoch: int, *window: int) -> np.ndarray:
    """Shuffled unless `seed` is None."""
    return np.arange(pairs) if seed is None else np.random.default_rng([seed, epoch, *window]).permutation(pairs)


def step_indices(pairs: int, pairs_per_step: int, seed: int | None) -> Iterator[np.ndarray]:
    """Epoch after epoch. An epoch's last step may be short."""
    for epoch in itertools.count():
        yield from split(epoch_order(pairs, seed, epoch), pairs_per_step)


def split(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
