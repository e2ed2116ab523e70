"""Which examples make each step, each micro-batch and each rank's part of it. Every rank computes the same split."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dist_pref.errors import UsageError

# The indices of each rank's examples.
MicroBatch = list[np.ndarray]

Layout = Literal["shared_prompt", "padded", "encoder_decoder"]

# What a micro-batch may take for each of its examples before it is split: a pair of two sequences of 1024 tokens.
_TOKENS_PER_EXAMPLE = 2048
# A micro-batch's time, in tokens: launching its kernels takes as long as the first figure, and adding its gradients to
# the step's as long as the second. Regrouping has to save more than the given fraction.
_LAUNCH_TOKENS, _ACCUMULATION_TOKENS, _MIN_SAVING = 2048, 256, 0.05


def steps_per_epoch(examples: int, per_step: int) -> int:
    return -(-examples // per_step)


def epoch_order(examples: int, seed: int | None, epoch: int, *window: int) -> np.ndarray:
    """Shuffled unless `seed` is None."""
    return np.arange(examples) if seed is None else np.random.default_rng([seed, epoch, *window]).permutation(examples)


def step_indices(examples: int, per_step: int, seed: int | None) -> Iterator[np.ndarray]:
    """Epoch after epoch. An epoch's last step may be short."""
    for epoch in itertools.count():
        yield from split(epoch_order(examples, seed, epoch), per_step)


def split(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


@dataclass(frozen=True)
class Batching:
    """A micro-batch has `per_device` examples for each rank, unless it is regrouped."""

    per_device: int
    # Regroups a step into the fewest micro-batches in which no rank has more tokens than this.
    max_tokens: int | None = None
    accumulation: int = 1  # micro-batches in a step
    # Without `max_tokens`: splits a micro-batch whose examples are long, and leaves the others as they are.
    splits_long: bool = False
    # Without `max_tokens`: regroups a padded step by length, where that saves time and takes no more memory.
    sorts_padded: bool = False
    # Whether a model with experts would add their balancing loss, which depends on who shares a micro-batch.
    may_balance: bool = True

    @property
    def may_pad_rows(self) -> bool:
        return self.max_tokens is None

    def plan(
        self,
        indices: np.ndarray,
        lengths: np.ndarray,
        ranks: int,
        layouts: Collection[Layout],
        *,
        has_experts: bool = False,
    ) -> list[MicroBatch]:
        layout: Layout = next((each for each in layouts if each != "shared_prompt"), "shared_prompt")
        sorts = self.sorts_padded and layout != "shared_prompt" and not (has_experts and self.may_balance)
        batches = []
        for step in split(indices, self.per_device * self.accumulation * ranks):
            if self.max_tokens:
                batches += _pack(step, lengths, ranks, layout, self.max_tokens)
            else:
                in_order = self._in_order(step, lengths, ranks, layout)
                batches += _sorted_if_faster(in_order, lengths, layout, self.per_device) if sorts else in_order
        return batches

    def _in_order(self, step: np.ndarray, lengths: np.ndarray, ranks: int, layout: Layout) -> list[MicroBatch]:
        budget, batches = self.per_device * _TOKENS_PER_EXAMPLE, []
        for pool in split(step, self.per_device * ranks):
            even = np.array_split(pool, ranks)
            if self.splits_long and any(len(part) > 1 and tokens_of(lengths[part], layout) > budget for part in even):
                batches += _pack(pool, lengths, ranks, layout, max(budget, _largest(lengths[pool], layout)))
            else:
                batches.append(even)
        return batches

    def check_fits(self, lengths: np.ndarray, layout: Layout) -> None:
        if self.max_tokens is not None and (largest := _largest(lengths, layout)) > self.max_tokens:
            raise UsageError(
                f"max_tokens_per_batch is {self.max_tokens}, but the largest row takes {largest} tokens in the "
                f"{layout} layout; raise it to that, or lower max_length."
            )


def tokens_of(lengths: np.ndarray, layout: Layout) -> int:
    """That these examples take as one batch, padding included."""
    rows, widths = _shapes(lengths, layout)
    return int(rows.sum(0) @ widths.max(0, initial=0))


def _largest(lengths: np.ndarray, layout: Layout) -> int:
    return int(np.multiply(*_shapes(lengths, layout)).sum(1).max())


def _shapes(lengths: np.ndarray, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The rows that each example adds, and how wide they are, with a column for each tensor that is padded by itself.

    A batch is as wide as its widest row. Packed tokens count as rows of one token, which need no padding.
    """
    prompts, answers = lengths[:, :1], lengths[:, 1:]
    if layout == "shared_prompt":
        return lengths.sum(1, keepdims=True), np.ones_like(prompts)
    count, longest = (answers > 0).sum(1, keepdims=True), answers.max(1, keepdims=True)
    if layout == "padded":
        return count, prompts + longest
    return np.hstack([np.ones_like(count), count]), np.hstack([prompts, longest])


def _time(tokens: np.ndarray) -> np.ndarray:
    return np.maximum(tokens, _LAUNCH_TOKENS) + _ACCUMULATION_TOKENS


def _sorted_if_faster(
    given: list[MicroBatch], lengths: np.ndarray, layout: Layout, per_device: int
) -> list[MicroBatch]:
    """Deals the examples out to the ranks, longest first, and cuts the rounds into the fastest micro-batches."""
    loads = np.array([max(tokens_of(lengths[part], layout) for part in batch) for batch in given])
    ranks, step = len(given[0]), np.concatenate([part for batch in given for part in batch])
    step = step[np.argsort(-_shapes(lengths[step], layout)[1].sum(1), kind="stable")]
    rows, widths = (np.maximum.reduceat(each, range(0, len(step), ranks)) for each in _shapes(lengths[step], layout))
    # For each round: the least time of those from it on, and where its micro-batch then ends.
    times, ends = np.zeros(len(rows) + 1), np.zeros(len(rows), np.int64)
    for start in reversed(range(len(rows))):
        taken = slice(start, start + per_device)
        tokens = (rows[taken].cumsum(0) * np.maximum.accumulate(widths[taken])).sum(1)
        choices = np.where(tokens <= loads.max(), _time(tokens) + times[1:][taken], np.inf)
        times[start], ends[start] = choices.min(), start + 1 + choices.argmin()
    if times[0] > (1 - _MIN_SAVING) * _time(loads).sum():
        return given
    cuts = [0]
    while cuts[-1] < len(rows):
        cuts.append(ends[cuts[-1]])
    return [[step[rank::ranks][start:end] for rank in range(ranks)] for start, end in itertools.pairwise(cuts)]


def _pack(pool: np.ndarray, lengths: np.ndarray, ranks: int, layout: Layout, max_tokens: int) -> list[MicroBatch]:
    """Bin packing: largest first, each into the emptiest bin, with more bins until all fit. A rank gets a bin."""
    rows, widths = _shapes(lengths[pool], layout)
    sizes = (rows * widths).sum(1)
    bins = ranks * -(-int(sizes.sum()) // (ranks * max_tokens))
    while True:
        loads, owners = np.zeros(bins, np.int64), np.empty(len(pool), np.int64)
        bin_rows, bin_widths = np.zeros((2, bins, rows.shape[1]), np.int64)
        for example in np.argsort(-sizes, kind="stable"):
            longer, wider = bin_rows + rows[example], np.maximum(bin_widths, widths[example])
            grown = (longer * wider).sum(1)
            owners[example] = owner = grown.argmin()
            loads[owner], bin_rows[owner], bin_widths[owner] = grown[owner], longer[owner], wider[owner]
        if loads.max() <= max_tokens or bins >= len(pool):
            break
        bins += ranks
    # Ranks wait for each other at every micro-batch, so bins of similar load go together.
    by_load = np.argsort(-loads, kind="stable").reshape(-1, ranks)
    return [[pool[owners == owner] for owner in row] for row in by_load if loads[row].any()]
