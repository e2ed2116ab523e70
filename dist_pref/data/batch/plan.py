"""Which examples make each step, each micro-batch and each rank's part of it. Every rank computes the same split."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from dist_pref.data.lengths import Lengths
from dist_pref.errors import UsageError

# The indices of each rank's examples.
MicroBatch = list[np.ndarray]

Layout = Literal["shared_prompt", "padded", "encoder_decoder"]

# A micro-batch is split if its examples have more tokens than this on average: two sequences of 1024 tokens.
_TOKENS_PER_EXAMPLE = 2048
# Time is measured in tokens here. However short a micro-batch is, launching its kernels takes as long as this many.
_LAUNCH_TOKENS = 2048
# Adding a micro-batch's gradients to the step's takes as long as this many.
_ACCUMULATION_TOKENS = 256
# A padded step is regrouped only if that saves this fraction of its time.
_MIN_SAVING = 0.05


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
    # Whether a model with experts would add their balancing loss, which depends on how examples are grouped.
    may_balance: bool = True

    @property
    def may_pad_rows(self) -> bool:
        return self.max_tokens is None

    def plan(
        self,
        indices: np.ndarray,
        lengths: Lengths,
        ranks: int,
        layouts: Collection[Layout],
        *,
        has_experts: bool = False,
    ) -> list[MicroBatch]:
        """Splits the examples at `indices` into micro-batches. `lengths` are those of the whole dataset."""
        layout: Layout = next((each for each in layouts if each != "shared_prompt"), "shared_prompt")
        sorts = self.sorts_padded and layout != "shared_prompt" and not (has_experts and self.may_balance)
        # The helpers number the examples by their positions in `indices`.
        shapes, batches = _Shapes.of(lengths[indices], layout), []
        for step in split(np.arange(len(indices)), self.per_device * self.accumulation * ranks):
            if self.max_tokens:
                batches += _pack(step, shapes, ranks, self.max_tokens)
            else:
                in_order = self._in_order(step, shapes, ranks)
                batches += _sorted_if_faster(in_order, shapes, self.per_device) if sorts else in_order
        return [[indices[part] for part in batch] for batch in batches]

    def _in_order(self, step: np.ndarray, shapes: "_Shapes", ranks: int) -> list[MicroBatch]:
        budget, batches = self.per_device * _TOKENS_PER_EXAMPLE, []
        for pool in split(step, self.per_device * ranks):
            even = np.array_split(pool, ranks)
            if self.splits_long and any(len(part) > 1 and shapes.take(part).tokens > budget for part in even):
                batches += _pack(pool, shapes, ranks, max(budget, shapes.take(pool).largest))
            else:
                batches.append(even)
        return batches

    def check_fits(self, lengths: Lengths, layout: Layout) -> None:
        if self.max_tokens is not None and (largest := _Shapes.of(lengths, layout).largest) > self.max_tokens:
            raise UsageError(
                f"max_tokens_per_batch is {self.max_tokens}, but the largest row takes {largest} tokens in the "
                f"{layout} layout; raise it to that, or lower max_length."
            )


def tokens_of(lengths: Lengths, layout: Layout) -> int:
    """The tokens that these examples take as one batch, padding included."""
    return _Shapes.of(lengths, layout).tokens


class _Shapes(NamedTuple):
    """How many rows each example adds to the model's input, and how wide. Both fields are [examples, tensors].

    Each tensor is padded to its widest row. An encoder-decoder has two tensors, and other models have one. Packed
    tokens count as rows of one token, which need no padding.
    """

    rows: np.ndarray
    widths: np.ndarray

    @classmethod
    def of(cls, lengths: Lengths, layout: Layout) -> "_Shapes":
        ones = np.ones_like(lengths.prompts)
        if layout == "shared_prompt":
            return cls(lengths.tokens[:, None], ones[:, None])
        if layout == "padded":
            return cls(lengths.answer_counts[:, None], lengths.longest_sequences[:, None])
        rows = np.column_stack([ones, lengths.answer_counts])
        return cls(rows, np.column_stack([lengths.prompts, lengths.longest_answers]))

    def take(self, examples: np.ndarray) -> "_Shapes":
        return _Shapes(self.rows[examples], self.widths[examples])

    @property
    def tokens(self) -> int:
        return int(self.rows.sum(0) @ self.widths.max(0, initial=0))

    @property
    def largest(self) -> int:
        """The tokens of the largest example."""
        return int((self.rows * self.widths).sum(1).max())


def _time(tokens: np.ndarray) -> np.ndarray:
    return np.maximum(tokens, _LAUNCH_TOKENS) + _ACCUMULATION_TOKENS


def _sorted_if_faster(given: list[MicroBatch], shapes: _Shapes, per_device: int) -> list[MicroBatch]:
    """Regroups a padded step by length, or returns `given` if that saves too little time.

    The examples are dealt out longest first, in rounds of one for each rank. Dynamic programming then cuts the rounds
    into the fastest micro-batches, none of them larger than the largest of `given`.
    """
    loads = np.array([max(shapes.take(part).tokens for part in batch) for batch in given])
    ranks, step = len(given[0]), np.concatenate([part for batch in given for part in batch])
    step = step[np.argsort(-shapes.widths[step].sum(1), kind="stable")]
    rows, widths = (np.maximum.reduceat(each, range(0, len(step), ranks)) for each in shapes.take(step))
    # For each round: the least time that it and all later rounds need, and where a micro-batch that it starts ends.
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


def _pack(pool: np.ndarray, shapes: _Shapes, ranks: int, max_tokens: int) -> list[MicroBatch]:
    """Bin packing: largest first, each into the emptiest bin, with more bins until all fit. A bin is a rank's part."""
    rows, widths = shapes.take(pool)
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
