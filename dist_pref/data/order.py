"""Which pairs make each step. It depends only on the seed and the step's number."""

import itertools
from collections.abc import Iterator

import numpy as np


def steps_per_epoch(pairs: int, pairs_per_step: int) -> int:
    return -(-pairs // pairs_per_step)


def step_indices(pairs: int, pairs_per_step: int, seed: int | None) -> Iterator[np.ndarray]:
    """Epoch after epoch, shuffled unless `seed` is None. An epoch's last step may be short."""
    for epoch in itertools.count():
        order = np.arange(pairs) if seed is None else np.random.default_rng([seed, epoch]).permutation(pairs)
        yield from split(order, pairs_per_step)


def split(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
