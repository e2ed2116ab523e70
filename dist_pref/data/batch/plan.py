"""Which pairs make each step, each micro-batch and each rank's part of it. Every rank computes the same split."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dist_pref.errors import UsageError

# The indices of each rank's pairs.
MicroBatch = list[np.ndarray]

Layout = Literal["shared_prompt", "padded", "encoder_decoder"]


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


@dataclass(frozen=True)
class Batching:
    """Takes `pairs_per_device` pairs for each rank at a time. They make one micro-batch or, with `max_tokens`, the
    fewest micro-batches in which no rank has more tokens than that."""

    pairs_per_device: int
    max_tokens: int | None = None

    @property
    def may_pad_rows(self) -> bool:
        return self.max_tokens is None

    def plan(
        self, indices: np.ndarray, lengths: np.ndarray, ranks: int, layouts: Collection[Layout]
    ) -> list[MicroBatch]:
        pools = split(indices, self.pairs_per_device * ranks)
        if self.max_tokens is None:
            return [np.array_split(pool, ranks) for pool in pools]
        layout: Layout = next((each for each in layouts if each != "shared_prompt"), "shared_prompt")
        return [batch for pool in pools for batch in _pack(pool, lengths, ranks, layout, self.max_tokens)]

    def check_fits(self, lengths: np.ndarray, layout: Layout) -> None:
        largest = int(tokens_of(lengths, layout).sum(1).max())
        if self.max_tokens is not None and largest > self.max_tokens:
            raise UsageError(
                f"max_tokens_per_batch is {self.max_tokens}, but the largest pair takes {largest} tokens in the "
                f"{layout} layout; raise it to that, or lower max_length."
            )


def _pack(pool: np.ndarray, lengths: np.ndarray, ranks: int, layout: Layout, max_tokens: int) -> list[MicroBatch]:
    """Bin packing: longest pair first, each into the emptiest bin, with more bins until all fit. A rank gets a bin."""
    sizes = tokens_of(lengths[pool], layout)
    order = np.argsort(-sizes.sum(1), kind="stable")
    bins = ranks * -(-int(sizes.sum()) // (ranks * max_tokens))
    while True:
        loads, counts, owners = np.zeros(bins, np.int64), np.zeros(bins, np.int64), np.empty(len(pool), np.int64)
        widths = np.zeros((bins, sizes.shape[1]), np.int64)
        for pair in order:
            wider = np.maximum(widths, sizes[pair])
            # With padding, every pair in a bin takes as much as its longest.
            grown = loads + sizes[pair, 0] if layout == "shared_prompt" else (counts + 1) * wider.sum(1)
            owners[pair] = owner = grown.argmin()
            loads[owner], counts[owner], widths[owner] = grown[owner], counts[owner] + 1, wider[owner]
        if loads.max() <= max_tokens or bins >= len(pool):
            break
        bins += ranks
    # Ranks wait for each other at every micro-batch, so bins of similar load go together.
    by_load = np.argsort(-loads, kind="stable").reshape(-1, ranks)
    return [[pool[owners == owner] for owner in row] for row in by_load if loads[row].any()]


def tokens_of(lengths: np.ndarray, layout: Layout) -> np.ndarray:
    """The tokens that each pair takes alone, with a column for each tensor that is padded separately."""
    prompts, answers = lengths[:, :1], lengths[:, 1:].max(1, keepdims=True)
    if layout == "shared_prompt":
        return lengths.sum(1, keepdims=True)
    return 2 * (prompts + answers) if layout == "padded" else np.hstack([prompts, 2 * answers])
