"""Splits a step's pairs into micro-batches, and each of those among the ranks. Every rank makes the same plan."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from dist_pref.data.layout import Layout, tokens_of
from dist_pref.data.order import split
from dist_pref.errors import UsageError

# The indices of each rank's pairs.
MicroBatch = list[np.ndarray]


@dataclass(frozen=True)
class Batching:
    """Pairs are pooled in runs of `pairs_per_device` for each rank. A pool is one micro-batch, or under a token
    budget as few as will do."""

    pairs_per_device: int
    most_tokens: int | None = None

    @property
    def may_fill_rows(self) -> bool:
        return self.most_tokens is None

    def plan(
        self, indices: np.ndarray, lengths: np.ndarray, ranks: int, layouts: Collection[Layout]
    ) -> list[MicroBatch]:
        pools = split(indices, self.pairs_per_device * ranks)
        if self.most_tokens is None:
            return [np.array_split(pool, ranks) for pool in pools]
        layout: Layout = next((each for each in layouts if each != "shared_prompt"), "shared_prompt")
        return [batch for pool in pools for batch in _pack(pool, lengths, ranks, layout, self.most_tokens)]

    def check_fits(self, lengths: np.ndarray, layout: Layout) -> None:
        largest = int(tokens_of(lengths, layout).sum(1).max())
        if self.most_tokens is not None and largest > self.most_tokens:
            raise UsageError(
                f"max_tokens_per_batch is {self.most_tokens}, but the largest pair takes {largest} tokens in the "
                f"{layout} layout; raise it to that, or lower max_length."
            )


def _pack(pool: np.ndarray, lengths: np.ndarray, ranks: int, layout: Layout, most_tokens: int) -> list[MicroBatch]:
    """Longest pair first, each into the emptiest share, with more shares until none is over the budget."""
    sizes = tokens_of(lengths[pool], layout)
    order = np.argsort(-sizes.sum(1), kind="stable")
    shares = ranks * -(-int(sizes.sum()) // (ranks * most_tokens))
    while True:
        loads, counts, owners = np.zeros(shares, np.int64), np.zeros(shares, np.int64), np.empty(len(pool), np.int64)
        widths = np.zeros((shares, sizes.shape[1]), np.int64)
        for pair in order:
            wider = np.maximum(widths, sizes[pair])
            # With padding, every pair of a share takes as much as its longest.
            grown = loads + sizes[pair, 0] if layout == "shared_prompt" else (counts + 1) * wider.sum(1)
            owners[pair] = owner = grown.argmin()
            loads[owner], counts[owner], widths[owner] = grown[owner], counts[owner] + 1, wider[owner]
        if loads.max() <= most_tokens or shares >= len(pool):
            break
        shares += ranks
    # Ranks wait for each other at every micro-batch, so like loads go together.
    by_load = np.argsort(-loads, kind="stable").reshape(-1, ranks)
    return [[pool[owners == owner] for owner in row] for row in by_load if loads[row].any()]
