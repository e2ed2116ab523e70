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

from dist_pref.data.batch.micro_batch import CHOSEN, REJECTED, MicroBatch, answers_run, as_written
from dist_pref.data.batch.shapes import Layout, Shapes, attended_keys
from dist_pref.data.batch.steps import split
from dist_pref.data.lengths import Lengths
from dist_pref.errors import UsageError

# A micro-batch during the search. For each rank it has the numbers of its pieces, which `_Step` explains.
_Parts = list[np.ndarray]

# Some losses are taken over each of the recipe's micro-batches, which is then a *group* of rows. With `alone`, each
# group must be one micro-batch. With `merged`, groups may share a micro-batch. One that is too large may also be
# divided, at the cost of an extra forward.
Groups = Literal["none", "merged", "alone"]

# Without `max_length`, a recipe's batch size is taken to mean rows of this many tokens: two sequences of 1024.
_TOKENS_PER_ROW = 2048
# A pair's answers may run apart if the pair has more work than one of these fractions of a rank's share.
_SHARES_TO_SPLIT = (1.0, 0.5, 0.25)
# That runs the prompt twice and adds a collective, so it must save this fraction of a rank's share.
_MIN_SAVING = 0.03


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


@dataclass(frozen=True)
class Planner:
    """The fields are the recipe. In it, a step is `accumulation` micro-batches of `per_device` rows for each rank."""

    per_device: int
    accumulation: int = 1
    regroups: bool = True  # false runs the recipe's own micro-batches
    max_tokens: int | None = None  # for one rank's part of a micro-batch
    splits_long: bool = False  # whether the recipe leaves the rows' length open
    groups: Groups = "none"
    splits_pairs: bool = False  # whether the loss needs only each answer's sums, so that answers may run apart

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
        if not self.regroups:
            return as_written(indices, self.per_device, ranks)
        steps = split(indices, self.per_device * self.accumulation * ranks)
        return [
            batch for rows in steps for batch in _Step(self, lengths[rows], ranks, layout, costs, images).plan(rows)
        ]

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
    """The search for one step's plan.

    It moves *pieces* between ranks. With n rows in the step, piece i is row i. If pairs may be split, piece n + i is
    that row with its chosen answer alone, and piece 2n + i is the row with its rejected answer alone.
    """

    def __init__(
        self, recipe: Planner, lengths: Lengths, ranks: int, layout: Layout, costs: PlannerCosts, images: bool
    ) -> None:
        self._recipe, self._costs, self._ranks, self._is_packed = recipe, costs, ranks, layout == "shared_prompt"
        self._rows, self._shapes = np.arange(len(lengths)), Shapes.of(lengths, layout)
        self._written = [batch.parts for batch in as_written(self._rows, recipe.per_device, ranks)]

        may_split = recipe.splits_pairs and recipe.groups == "none" and ranks > 1 and self._is_packed and not images
        self._can_split = (lengths.answer_counts == 2) & (may_split and lengths.answers.counts.max() == 2)
        pieces = [lengths]
        if self._can_split.any():
            pieces += [lengths.only(answers_run(np.full(len(lengths), side))) for side in (CHOSEN, REJECTED)]
        self._tokens = np.concatenate([Shapes.of(each, layout).sizes for each in pieces])
        self._work = np.concatenate([costs.of_rows(each) for each in pieces])

        self._capacity = costs.capacity or Capacity(0)
        self._largest_written = int(self._sizes(self._written).max())
        self._limit = max(self._most_tokens(), int(self._tokens.max()))
        # A vision tower's memory follows the number of images.
        self._most_rows = recipe.per_device if images and not recipe.max_tokens else math.inf

    def plan(self, indices: np.ndarray) -> list[MicroBatch]:
        """`indices` are the rows' indices in the dataset."""
        plan, batches = self._in_groups() if self._recipe.groups != "none" else self._regrouped(), []
        for parts in plan:
            pieces = self._with_pairs_split(parts, len(plan))
            sides, rows = zip(*(np.divmod(part, len(indices)) for part in pieces), strict=True)
            has_sides = any(side.any() for side in sides)
            work = self._loads([pieces])[0]
            batches.append(MicroBatch([indices[part] for part in rows], list(sides) if has_sides else None, work))
        return batches

    def _most_tokens(self) -> int:
        """The limit for one rank's part of a micro-batch: what is predicted to fit, or the recipe's own largest."""
        recipe, written = self._recipe, self._largest_written
        if recipe.max_tokens and not self._costs.capacity:
            return recipe.max_tokens
        if recipe.splits_long and recipe.groups != "alone":
            written = min(written, recipe.per_device * _TOKENS_PER_ROW)
        most = max(self._capacity.tokens, written)
        return min(most, recipe.max_tokens or most)

    def _regrouped(self) -> list[_Parts]:
        planned = self._divided(self._rows, self._fastest_count())
        # A second micro-batch runs beside the first one's gradients, for which only a prediction can show the room.
        is_risky = len(planned) > len(self._written) == 1 and self._sizes(planned).max() > self._capacity.tokens
        if self._largest_written <= self._limit and (is_risky or self._time(self._written) <= self._time(planned)):
            return self._written
        return planned

    def _divided(self, rows: np.ndarray, count: int) -> list[_Parts]:
        """Lays `rows` out freely. If they are packed, it aims at `count` micro-batches."""
        if not self._is_packed:
            return self._padded(rows)
        planned = self._packed(rows, count)
        if len(planned) > count:  # some rows were left over, so try spreading all of them more thinly
            return min(planned, self._packed(rows, len(planned)), key=self._time)
        return planned

    def _with_pairs_split(self, parts: _Parts, micro_batches: int) -> _Parts:
        """Where a long pair keeps the other ranks waiting, tries its two answers on different ranks."""
        rows, n = np.concatenate(parts), len(self._rows)
        share, best = self._work[rows].sum() / self._ranks, parts
        if not self._can_split.any() or self._loads([parts]).max() * (1 - _MIN_SAVING) <= share:
            return parts
        least = self._time([parts], micro_batches) - _MIN_SAVING * max(share, self._costs.launch)
        for fraction in _SHARES_TO_SPLIT:
            is_split = self._can_split[rows] & (self._work[rows] > fraction * share)
            tried = self._packed(np.concatenate([rows[~is_split], rows[is_split] + n, rows[is_split] + 2 * n]), 1)
            if len(tried) == 1 and (time := self._time(tried, micro_batches)) < least:
                best, least = tried[0], time
        return best

    def _fastest_count(self) -> int:
        """The number of micro-batches with the least time, if the rows could be divided evenly."""
        tokens, work = (each[self._rows].sum() / self._ranks for each in (self._tokens, self._work))
        fewest = math.ceil(tokens / self._limit)
        counts = np.arange(fewest, max(fewest, math.ceil(len(self._rows) / self._ranks)) + 1)
        recomputing = self._recomputing(tokens / counts, counts)
        return int(counts[np.argmin(counts * self._costs.of_micro_batch(work / counts + recomputing))])

    def _recomputing(self, tokens: np.ndarray, micro_batches: np.ndarray | int) -> np.ndarray:
        """The time that parts of so many `tokens` spend on recomputing."""
        kept = np.where(micro_batches == 1, self._capacity.kept_alone, self._capacity.kept)
        return self._costs.recomputed_token * np.maximum(tokens - kept, 0)

    def _sizes(self, plan: list[_Parts]) -> np.ndarray:
        """[micro-batches, ranks]: the tokens of each part, padding included."""
        if self._is_packed:
            return np.array([[self._tokens[part].sum() for part in parts] for parts in plan])
        return np.array([[self._shapes.take(part).tokens for part in parts] for parts in plan])

    def _loads(self, plan: list[_Parts]) -> np.ndarray:
        """[micro-batches, ranks]: the work of each part."""
        if self._is_packed:
            return np.array([[self._work[part].sum() for part in parts] for parts in plan])
        return self._sizes(plan)

    def _time(self, plan: list[_Parts], micro_batches: int | None = None) -> float:
        """The time of a step, or of some of its `micro_batches`. Each takes as long as its slowest rank."""
        slowest = (self._loads(plan) + self._recomputing(self._sizes(plan), micro_batches or len(plan))).max(1)
        # Where the launches set the pace, the better balance still breaks a tie.
        return float((self._costs.of_micro_batch(slowest) + 1e-3 * slowest).sum())

    def _packed(self, rows: np.ndarray, count: int) -> list[_Parts]:
        """Fills about `count` micro-batches, one after another. Rows that do not fit those make further ones."""
        rows, batches = rows[np.argsort(-self._work[rows], kind="stable")], list[_Parts]()
        while len(rows):
            left = count - len(batches)
            # A row cannot be divided, so the micro-batch with the longest one gives every rank that much work.
            share = max(self._work[rows[0]], self._work[rows].sum() / (self._ranks * left)) if left > 1 else math.inf
            batch, rows = self._dealt(rows, share)
            batches.append(batch)
        return batches

    def _dealt(self, rows: np.ndarray, share: float) -> tuple[_Parts, np.ndarray]:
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

    def _padded(self, rows: np.ndarray) -> list[_Parts]:
        """Puts rows of like length together, so that they need little padding.

        The rows are dealt out longest first, in rounds of one for each rank. Dynamic programming then cuts the rounds
        into the fastest micro-batches.
        """
        rows, ranks = rows[np.argsort(-self._shapes.widths[rows].sum(1), kind="stable")], self._ranks
        heights, widths = (np.maximum.reduceat(each, range(0, len(rows), ranks)) for each in self._shapes.take(rows))
        # For each round: the least time that it and all later rounds need, and where a micro-batch that it starts ends.
        times, ends = np.zeros(len(heights) + 1), np.zeros(len(heights), np.int64)
        for start in reversed(range(len(heights))):
            taken = slice(start, start + int(min(self._most_rows, len(heights))))
            tokens = (heights[taken].cumsum(0) * np.maximum.accumulate(widths[taken])).sum(1)
            fits = (tokens <= self._limit) | (np.arange(len(tokens)) == 0)  # one row always fits
            choices = np.where(fits, self._costs.of_micro_batch(tokens) + times[1:][taken], np.inf)
            times[start], ends[start] = choices.min(), start + 1 + choices.argmin()
        cuts = [0]
        while cuts[-1] < len(heights):
            cuts.append(ends[cuts[-1]])
        return [[rows[rank::ranks][start:end] for rank in range(ranks)] for start, end in itertools.pairwise(cuts)]

    def _in_groups(self) -> list[_Parts]:
        """Keeps each of the recipe's micro-batches whole. Its rows may change ranks, and it may join its neighbours."""
        count = len(self._written)
        if self._is_packed and self._recipe.groups == "merged":
            count = min(self._fastest_count(), count)
        runs = np.array_split(np.arange(len(self._written)), count)
        return [batch for run in runs for batch in self._merged([self._written[group] for group in run])]

    def _merged(self, groups: list[_Parts]) -> list[_Parts]:
        """Returns one micro-batch of all the `groups` if that fits, or else the micro-batches of each half."""
        rows = np.concatenate([part for batch in groups for part in batch])
        planned = self._divided(rows, 1)
        if half := len(groups) // 2:
            return planned if len(planned) == 1 else self._merged(groups[:half]) + self._merged(groups[half:])
        if self._sizes(groups).max() > self._limit and (self._recipe.groups == "merged" or len(planned) == 1):
            return planned
        return min(groups, planned, key=self._time) if len(planned) == 1 else groups
