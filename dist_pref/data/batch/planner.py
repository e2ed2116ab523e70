"""Plans a step: which of its rows run on which rank, in which micro-batch.

The recipe's batch size and accumulation say which rows make a step. How those rows are laid out does not change the
update, so the planner chooses what is fastest. A plan depends only on the rows' lengths and on values that the ranks
have agreed on. So every rank computes the same plan, and a resumed run repeats it.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from dist_pref.data.batch.shapes import Layout, Shapes, attended_keys
from dist_pref.data.batch.steps import split
from dist_pref.data.lengths import Lengths
from dist_pref.errors import UsageError

# The indices of each rank's rows.
MicroBatch = list[np.ndarray]

# What a loss that is taken over each of the recipe's micro-batches allows. Such a group of rows must run together:
# with `merged`, it may share a micro-batch with other groups, and with `alone` it may not.
Groups = Literal["none", "merged", "alone"]

# Without `max_length`, a recipe's batch size is taken to mean rows of this many tokens: two sequences of 1024.
_TOKENS_PER_ROW = 2048


class Capacity(NamedTuple):
    """The tokens that one rank's part of a micro-batch may have."""

    tokens: int  # the most that fit in memory
    # The most for which no layer is recomputed: in a step's only micro-batch, and beside an earlier one's gradients.
    kept_alone: float = math.inf
    kept: float = math.inf


class PlannerCosts(NamedTuple):
    """What the planner knows of the models. Its unit of time is one token's way through the layers' matmuls."""

    capacity: Capacity | None = None  # None if the memory cannot be predicted
    scored_token: float = 0.1  # the head's work
    attended_key: float = 5e-5  # one query's attention to one key
    windows: tuple[float, ...] = (math.inf,)  # of the attention layers, which share `attended_key` equally
    recomputed_token: float = 0.2
    launch: float = 2048  # the least that a micro-batch takes, since the host must launch its kernels
    micro_batch: float = 256  # adding up the gradients, and any gathers and reductions

    def of_rows(self, lengths: Lengths) -> np.ndarray:
        keys = attended_keys(lengths, self.windows, "shared_prompt") / max(len(self.windows), 1)
        return lengths.tokens + self.scored_token * lengths.answer_tokens + self.attended_key * keys

    def of_micro_batch(self, tokens: np.ndarray | float) -> np.ndarray:
        return np.maximum(tokens, self.launch) + self.micro_batch


def as_written(rows: np.ndarray, per_device: int, ranks: int) -> list[MicroBatch]:
    """The recipe's own micro-batches: the rows in order, and as many for each rank."""
    return [np.array_split(group, ranks) for group in split(rows, per_device * ranks)]


@dataclass(frozen=True)
class Planner:
    """The fields are the recipe. In it, a step is `accumulation` micro-batches of `per_device` rows for each rank."""

    per_device: int
    accumulation: int = 1
    regroups: bool = True  # false runs the recipe's own micro-batches
    max_tokens: int | None = None  # for one rank's part of a micro-batch
    splits_long: bool = False  # whether the recipe leaves the rows' length open
    groups: Groups = "none"

    def plan(
        self,
        indices: np.ndarray,
        lengths: Lengths,
        ranks: int,
        layout: Layout,
        costs: PlannerCosts,
        *,
        images: bool = False,
    ) -> list[MicroBatch]:
        """Plans the rows at `indices`, one step after another. `lengths` are those of the whole dataset."""
        batches = []
        for rows in split(indices, self.per_device * self.accumulation * ranks):
            written = as_written(np.arange(len(rows)), self.per_device, ranks)
            planned = _Step(self, lengths[rows], layout, costs, written, images).best() if self.regroups else written
            batches += [[rows[part] for part in batch] for batch in planned]
        return batches

    def with_balancing_loss(self) -> "Planner":
        """The experts' balancing loss is taken over each of the recipe's micro-batches."""
        return replace(self, groups="merged") if self.groups == "none" else self

    def check_fits(self, lengths: Lengths, layout: Layout) -> None:
        if self.max_tokens is not None and (largest := Shapes.of(lengths, layout).sizes.max()) > self.max_tokens:
            raise UsageError(
                f"max_tokens_per_batch is {self.max_tokens}, but the largest row takes {largest} tokens in the "
                f"{layout} layout; raise it to that, or lower max_length."
            )


class _Step:
    """The search for one step's plan. Rows are numbered by their places in the step."""

    def __init__(
        self,
        recipe: Planner,
        lengths: Lengths,
        layout: Layout,
        costs: PlannerCosts,
        written: list[MicroBatch],
        images: bool,
    ) -> None:
        self._recipe, self._costs, self._written, self._ranks = recipe, costs, written, len(written[0])
        self._shapes, self._is_packed = Shapes.of(lengths, layout), layout == "shared_prompt"
        self._tokens, self._work = self._shapes.sizes, costs.of_rows(lengths)
        largest_row, capacity = int(self._tokens.max()), costs.capacity
        self._capacity = capacity if capacity and largest_row <= capacity.tokens else None
        # Where memory cannot be predicted, a part may be only as large as the recipe's own largest.
        self._largest_written = max(self._shapes.take(part).tokens for batch in written for part in batch)
        self._limit = self._capacity.tokens if self._capacity else self._largest_written
        if recipe.splits_long and not self._capacity and recipe.groups == "none":
            self._limit = min(self._limit, max(recipe.per_device * _TOKENS_PER_ROW, largest_row))
        if recipe.max_tokens:
            self._limit = min(self._limit, recipe.max_tokens) if self._capacity else recipe.max_tokens
        self._limit = max(self._limit, largest_row)
        # A vision tower's memory follows the number of images.
        self._most_rows = recipe.per_device if images and not (self._capacity or recipe.max_tokens) else len(lengths)

    def best(self) -> list[MicroBatch]:
        rows = np.arange(len(self._tokens))
        if self._recipe.groups != "none":
            return self._in_groups()
        planned = self._packed(rows, count := self._fastest_count()) if self._is_packed else self._padded(rows)
        if self._is_packed and len(planned) > count:  # a few rows were left over, so spread them all more thinly
            planned = min(planned, self._packed(rows, len(planned)), key=self._time)
        may_keep_written = self._largest_written <= self._limit
        # A second micro-batch runs beside the first one's gradients, for which only a prediction can show the room.
        is_risky = len(planned) > len(self._written) == 1 and not self._capacity
        if may_keep_written and (is_risky or self._time(self._written) <= self._time(planned)):
            return self._written
        return planned

    def _fastest_count(self) -> int:
        """The number of micro-batches with the least time, if the rows could be divided evenly."""
        tokens, work = self._tokens.sum() / self._ranks, self._work.sum() / self._ranks
        fewest = math.ceil(tokens / self._limit)
        counts = np.arange(fewest, max(fewest, math.ceil(len(self._tokens) / self._ranks)) + 1)
        recomputing = self._recomputing(tokens / counts, counts)
        return int(counts[np.argmin(counts * self._costs.of_micro_batch(work / counts + recomputing))])

    def _recomputing(self, tokens: np.ndarray, micro_batches: np.ndarray | int) -> np.ndarray:
        """The time that parts of so many `tokens` spend on recomputing."""
        capacity = self._capacity or Capacity(0)
        kept = np.where(micro_batches == 1, capacity.kept_alone, capacity.kept)
        return self._costs.recomputed_token * np.maximum(tokens - kept, 0)

    def _time(self, plan: list[MicroBatch]) -> float:
        """The ranks meet in every micro-batch, so each takes as long as its slowest rank."""
        tokens = np.array([[self._shapes.take(part).tokens for part in batch] for batch in plan])
        work = np.array([[self._work[part].sum() for part in batch] for batch in plan]) if self._is_packed else tokens
        slowest = (work + self._recomputing(tokens, len(plan))).max(1)
        # Below the launch time, the better balance still breaks a tie.
        return float((self._costs.of_micro_batch(slowest) + 1e-3 * slowest).sum())

    def _packed(self, rows: np.ndarray, count: int) -> list[MicroBatch]:
        """Fills about `count` micro-batches, one after another. Rows that do not fit those make further ones."""
        rows, batches = rows[np.argsort(-self._work[rows], kind="stable")], list[MicroBatch]()
        while len(rows):
            left = count - len(batches)
            # A row cannot be divided, so the micro-batch with the longest one gives every rank that much work.
            share = max(self._work[rows[0]], self._work[rows].sum() / (self._ranks * left)) if left > 1 else math.inf
            batch, rows = self._dealt(rows, share)
            batches.append(batch)
        return batches

    def _dealt(self, rows: np.ndarray, share: float) -> tuple[MicroBatch, np.ndarray]:
        """Gives each row, in order, to the rank with the least work. Returns the parts, and the rows left over."""
        parts, left_over = [list[int]() for _ in range(self._ranks)], []
        ranks = [(0.0, 0, rank) for rank in range(self._ranks)]  # a heap of their work, tokens and number
        for row, work, tokens in zip(
            rows.tolist(), self._work[rows].tolist(), self._tokens[rows].tolist(), strict=True
        ):
            if not ranks or ranks[0][0] + work > share or ranks[0][1] + tokens > self._limit:
                left_over.append(row)
                continue
            own_work, own_tokens, rank = heapq.heappop(ranks)
            parts[rank].append(row)
            if len(parts[rank]) < self._most_rows:
                heapq.heappush(ranks, (own_work + work, own_tokens + tokens, rank))
        return [np.array(sorted(part), int) for part in parts], np.array(left_over, int)

    def _padded(self, rows: np.ndarray) -> list[MicroBatch]:
        """Puts rows of like length together, so that they need little padding.

        The rows are dealt out longest first, in rounds of one for each rank. Dynamic programming then cuts the rounds
        into the fastest micro-batches.
        """
        rows, ranks = rows[np.argsort(-self._shapes.widths[rows].sum(1), kind="stable")], self._ranks
        heights, widths = (np.maximum.reduceat(each, range(0, len(rows), ranks)) for each in self._shapes.take(rows))
        # For each round: the least time that it and all later rounds need, and where a micro-batch that it starts ends.
        times, ends = np.zeros(len(heights) + 1), np.zeros(len(heights), np.int64)
        for start in reversed(range(len(heights))):
            taken = slice(start, start + self._most_rows)
            tokens = (heights[taken].cumsum(0) * np.maximum.accumulate(widths[taken])).sum(1)
            fits = (tokens <= self._limit) | (np.arange(len(tokens)) == 0)  # one row always fits
            choices = np.where(fits, self._costs.of_micro_batch(tokens) + times[1:][taken], np.inf)
            times[start], ends[start] = choices.min(), start + 1 + choices.argmin()
        cuts = [0]
        while cuts[-1] < len(heights):
            cuts.append(ends[cuts[-1]])
        return [[rows[rank::ranks][start:end] for rank in range(ranks)] for start, end in itertools.pairwise(cuts)]

    def _in_groups(self) -> list[MicroBatch]:
        """Each of the recipe's micro-batches stays whole. Its rows may change ranks, and it may join its neighbours."""
        if not self._is_packed:
            return self._written
        count = len(self._written) if self._recipe.groups == "alone" else min(self._fastest_count(), len(self._written))
        runs = np.array_split(np.arange(len(self._written)), count)
        return [batch for run in runs for batch in self._merged([self._written[group] for group in run])]

    def _merged(self, groups: list[MicroBatch]) -> list[MicroBatch]:
        """One micro-batch of all the `groups` if that fits, or else those of each half."""
        planned = self._packed(np.concatenate([part for batch in groups for part in batch]), 1)
        if len(planned) == 1:
            return min(planned, groups, key=self._time) if len(groups) == 1 else planned
        half = len(groups) // 2
        return self._merged(groups[:half]) + self._merged(groups[half:]) if half else groups
