"""Plans a step: which of its rows run on which rank, in which micro-batch.

The recipe's batch size and accumulation say which rows make a step. How those rows are laid out does not change the
update, so the planner chooses what is fastest. A plan depends only on the rows' lengths and on values that the ranks
have agreed on. So every rank computes the same plan, and a resumed run repeats it.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dist_pref.common.ragged import ranges
from dist_pref.data.batch.dealing import LEFT_OVER, dealt, swapped
from dist_pref.data.batch.micro_batch import MicroBatch, as_written
from dist_pref.data.batch.shapes import Layout, Shapes, attended_keys
from dist_pref.data.batch.steps import split
from dist_pref.data.lengths import Lengths
from dist_pref.errors import UsageError
from dist_pref.kernels.attention import MAX_SHORT

# Without `max_length`, a recipe's batch size is taken to mean rows of this many tokens: two sequences of 1024.
_TOKENS_PER_ROW = 2048
# A row may be split into pieces that have about one of these fractions of a rank's share of the work.
_SHARES_TO_SPLIT = (1.0, 0.5, 0.25)
# That repeats the prompt and adds a collective, so it must save this fraction of a rank's share.
_MIN_SAVING = 0.02
# The fraction of a GPU's memory that a run can fill. The rest goes to CUDA's context, NCCL's buffers and fragmentation.
USABLE_MEMORY = 0.92


class Capacity(NamedTuple):
    """The tokens that one rank's part of a micro-batch may have."""

    tokens: int  # the most that fit in memory, with a wide margin
    # The most for which no layer is recomputed: in a step's only micro-batch, and beside an earlier one's gradients.
    kept_alone: float = math.inf
    kept: float = math.inf
    # Takes a number of tokens, and whether the step has other micro-batches. Returns the least fraction of the GPU's
    # memory that they are predicted to need.
    fullness: Callable[[int, bool], float] = lambda tokens, accumulates: 0


class PlannerCosts(NamedTuple):
    """What the planner knows of the models. Its unit of time is one token's way through the layers' matmuls."""

    capacity: Capacity | None = None  # None if the memory cannot be predicted
    scored_token: float = 0.1  # the head's work
    attended_key: float = 5e-5  # one query's attention to one key
    long_attention: float = 1  # a factor on that, for a row that is long enough for a faster kernel
    windows: tuple[float, ...] = (math.inf,)  # of the attention layers, which share `attended_key` equally
    pixel: float = 0  # the vision tower's work on one of `Lengths.pixels`
    recomputed_token: float = 0.2
    launch: float = 2048  # the least that a micro-batch takes, since the host must launch its kernels
    micro_batch: float = 256  # adding up the gradients, and any gathers and reductions
    # If the recipe's only micro-batch fits, then so do several that each have this share of its tokens and sequences.
    share_beside_gradients: float = 0

    def of_rows(self, lengths: Lengths) -> np.ndarray:
        keys = attended_keys(lengths, self.windows, "shared_prompt") / max(len(self.windows), 1)
        keys *= np.where(lengths.longest_sequences > MAX_SHORT, self.long_attention, 1)
        text = lengths.tokens + self.scored_token * lengths.answer_tokens + self.attended_key * keys
        return text + self.of_images(lengths)

    def of_images(self, lengths: Lengths) -> np.ndarray:
        return np.zeros(len(lengths)) if lengths.pixels is None else self.pixel * lengths.pixels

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
    # Whether a loss is taken over each of the recipe's micro-batches, which is then a *group* of rows. Whole groups may
    # share a micro-batch. A group is divided only if it does not fit, since that costs it an extra forward.
    keeps_groups: bool = False
    splits_rows: bool = False  # whether the loss needs only each answer's sums, so that answers may run apart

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
        return replace(self, keeps_groups=True)

    def for_precomputing(self, batch_size: int | None) -> "Planner":
        return replace(self, per_device=batch_size, accumulation=1) if batch_size else self

    def check_fits(self, lengths: Lengths, layout: Layout) -> None:
        if self.max_tokens is not None and (largest := Shapes.of(lengths, layout).sizes.max()) > self.max_tokens:
            raise UsageError(
                f"max_tokens_per_batch is {self.max_tokens}, but the largest row takes {largest} tokens in the "
                f"{layout} layout; raise it to that, or lower max_length."
            )


class _Batch(NamedTuple):
    """A micro-batch during the search. Each field has an entry for each rank, and the first two are `MicroBatch`'s."""

    parts: list[np.ndarray]  # rows are numbered within the step
    is_run: list[np.ndarray] | None
    work: np.ndarray
    tokens: np.ndarray  # padding included


class _Step:
    """The search for one step's plan. It first puts whole rows into micro-batches, and then balances each of those."""

    def __init__(
        self, recipe: Planner, lengths: Lengths, ranks: int, layout: Layout, costs: PlannerCosts, images: bool
    ) -> None:
        self._recipe, self._costs, self._ranks, self._is_packed = recipe, costs, ranks, layout == "shared_prompt"
        self._lengths, self._rows, self._shapes = lengths, np.arange(len(lengths)), Shapes.of(lengths, layout)
        self._tokens, self._work = self._shapes.sizes, costs.of_rows(lengths)
        self._padded_images = costs.of_images(lengths) * lengths.answer_counts  # each sequence has its own copy
        self._written = [self._whole(batch.parts) for batch in as_written(self._rows, recipe.per_device, ranks)]
        self._may_split = recipe.splits_rows and not images

        self._capacity = costs.capacity or Capacity(0)
        self._largest_written = _largest(self._written)
        self._limit = max(self._most_tokens(), int(self._tokens.max()))
        # A vision tower's memory follows the number of images.
        self._most_rows = recipe.per_device if images and not recipe.max_tokens else math.inf
        self._dealt = partial(dealt, ranks=ranks, most_tokens=self._limit, most_pieces=self._most_rows)

    def plan(self, indices: np.ndarray) -> list[MicroBatch]:
        """`indices` are the rows' indices in the dataset."""
        plan = self._in_groups() if self._recipe.keeps_groups else self._regrouped()
        if self._is_packed and self._ranks > 1:
            plan = [self._balanced(batch, len(plan)) for batch in plan]
        return [
            MicroBatch([indices[part] for part in parts], is_run, work + self._recomputing(tokens, len(plan)))
            for parts, is_run, work, tokens in plan
        ]

    def _most_tokens(self) -> int:
        """The limit for one rank's part of a micro-batch: what surely fits, or the recipe's own largest."""
        recipe, written = self._recipe, self._largest_written
        if recipe.max_tokens and not self._costs.capacity:
            return recipe.max_tokens
        written = min(written, recipe.max_tokens or written)
        if recipe.splits_long:
            written = min(written, recipe.per_device * _TOKENS_PER_ROW)
        most = max(self._capacity.tokens, 0 if self._is_too_large(written) else written)
        return min(most, recipe.max_tokens or most)

    def _is_too_large(self, written: int) -> bool:
        """Whether the recipe's own micro-batch is predicted not to fit, while smaller ones may."""
        own = self._capacity.fullness(written, len(self._written) > 1 or written < self._largest_written)
        # Smaller micro-batches can need more, since the later ones run beside the first one's gradients.
        return own > USABLE_MEMORY and self._capacity.fullness(int(self._tokens.max()), True) < min(own, 1)

    def _regrouped(self) -> list[_Batch]:
        planned = self._divided(self._rows, count := self._fastest_count())
        if count > 2:  # long rows enlarge the first micro-batch, which may leave too little for the last
            planned = min(planned, self._divided(self._rows, count - 1), key=self._time)
        if self._largest_written > self._limit:
            return planned
        # A second micro-batch runs beside the first one's gradients, for which the recipe may have left no room.
        if len(planned) > len(self._written) == 1 and _largest(planned) > self._capacity.tokens:
            planned = self._leaving_room_for_gradients()
        return min(self._written, planned, key=self._time)

    def _leaving_room_for_gradients(self) -> list[_Batch]:
        """Divides the recipe's only micro-batch into ones that are surely small enough, or else returns it whole.

        Sequences count as well as tokens, since a recurrent layer takes memory for each, however short it is.
        """
        (written,), share = self._written, self._costs.share_beside_gradients
        largest = self._shapes.take(written.parts[written.tokens.argmax()])
        tokens, sequences = share * largest.tokens, share * largest.heights.sum()
        if self._is_packed or self._tokens.max() > tokens or self._shapes.heights.sum(1).max() > sequences:
            return self._written
        return self._padded(self._rows, tokens, sequences)

    def _divided(self, rows: np.ndarray, count: int) -> list[_Batch]:
        """Lays `rows` out freely. If they are packed, it aims at `count` micro-batches."""
        if not self._is_packed:
            return self._padded(rows, self._limit)
        planned = self._packed(rows, count)
        if len(planned) > count:  # rows were left over, so try spreading them more thinly, and filling to the brim
            return min(planned, self._packed(rows, len(planned)), self._packed(rows, 1), key=self._time)
        return planned

    def _balanced(self, batch: _Batch, micro_batches: int) -> _Batch:
        """Where one rank keeps the others waiting, swaps rows between ranks, and then tries splitting long rows."""
        rows, time_of = np.concatenate(batch.parts), lambda each: self._time([each], micro_batches)
        share = self._work[rows].sum() / self._ranks
        if batch.work.max() <= max(self._costs.launch, share * (1 + _MIN_SAVING)):
            return batch
        pieces = np.ones_like(rows)
        best = min(batch, self._in_pieces(rows, pieces, micro_batches) or batch, key=time_of)
        to_beat = time_of(best) - _MIN_SAVING * share
        most = np.minimum(self._lengths.answer_counts[rows], self._ranks)
        for fraction in _SHARES_TO_SPLIT if self._may_split else ():
            if best.work.max() <= share * (1 + _MIN_SAVING):
                break
            earlier, pieces = pieces, np.ceil(self._work[rows] / (fraction * share)).astype(int).clip(1, most)
            tried = (pieces > earlier).any() and self._in_pieces(rows, pieces, micro_batches)
            if tried and time_of(tried) < to_beat:
                best, to_beat = tried, time_of(tried)
        return best

    def _in_pieces(self, rows: np.ndarray, pieces: np.ndarray, micro_batches: int) -> _Batch | None:
        """Makes one micro-batch, in which each row is split into so many `pieces`. Returns None if they do not fit."""

        def time_of(work: np.ndarray, tokens: np.ndarray) -> np.ndarray:
            return np.where(tokens > self._limit, np.inf, work + self._recomputing(tokens, micro_batches))

        rows, numbers = rows.repeat(pieces), ranges(np.zeros_like(pieces), pieces)
        lengths = self._lengths[rows]
        answers = lengths.answers
        # A row's answers go to its pieces in turn.
        is_run = answers.places % pieces.repeat(pieces)[answers.owners] == numbers[answers.owners]
        lengths = lengths.only(is_run)
        work, tokens = self._costs.of_rows(lengths), lengths.tokens
        owners = self._dealt(work, tokens, most_work=math.inf)
        if LEFT_OVER in owners:
            return None
        owners = swapped(work, tokens, owners, self._ranks, time_of)
        return _Batch(
            self._by_rank(rows, owners),
            None if is_run.all() else self._by_rank(is_run, owners[answers.owners]),
            *(np.bincount(owners, each, self._ranks) for each in (work, tokens)),
        )

    def _fastest_count(self) -> int:
        """The number of micro-batches with the least time, if the rows could be divided evenly."""
        tokens, work = (each[self._rows].sum() / self._ranks for each in (self._tokens, self._work))
        fewest = math.ceil(max(tokens / self._limit, len(self._rows) / self._ranks / self._most_rows))
        counts = np.arange(fewest, max(fewest, math.ceil(len(self._rows) / self._ranks)) + 1)
        recomputing = self._recomputing(tokens / counts, counts)
        return int(counts[np.argmin(counts * self._costs.of_micro_batch(work / counts + recomputing))])

    def _recomputing(self, tokens: np.ndarray, micro_batches: np.ndarray | int) -> np.ndarray:
        """The time that parts of so many `tokens` spend on recomputing."""
        kept = np.where(micro_batches == 1, self._capacity.kept_alone, self._capacity.kept)
        return self._costs.recomputed_token * np.maximum(tokens - kept, 0)

    def _whole(self, parts: list[np.ndarray]) -> _Batch:
        """The micro-batch in which each rank runs these rows, with all their answers."""
        if not self._is_packed:
            tokens = np.array([self._shapes.take(part).tokens for part in parts])
            return _Batch(parts, None, tokens + [self._padded_images[part].sum() for part in parts], tokens)
        rows, owners = np.concatenate(parts), np.arange(self._ranks).repeat(list(map(len, parts)))
        work, tokens = (np.bincount(owners, each[rows], self._ranks) for each in (self._work, self._tokens))
        return _Batch(parts, None, work, tokens)

    def _by_rank(self, values: np.ndarray, owners: np.ndarray) -> list[np.ndarray]:
        return [values[owners == rank] for rank in range(self._ranks)]

    def _time(self, plan: list[_Batch], micro_batches: int | None = None) -> float:
        """The time of a step, or of some of its `micro_batches`. Each takes as long as its slowest rank."""
        work, tokens = np.array([(batch.work, batch.tokens) for batch in plan]).swapaxes(0, 1)
        slowest = (work + self._recomputing(tokens, micro_batches or len(plan))).max(1)
        # Where the launches set the pace, the better balance still breaks a tie.
        return float((self._costs.of_micro_batch(slowest) + 1e-3 * slowest).sum())

    def _packed(self, rows: np.ndarray, count: int) -> list[_Batch]:
        """Fills about `count` micro-batches, one after another. Rows that do not fit those make further ones."""
        rows, batches = np.sort(rows), list[_Batch]()
        while len(rows):
            work, left = self._work[rows], count - len(batches)
            # The micro-batch with the longest row gives every rank at least that much work.
            share = max(work.max(), work.sum() / (self._ranks * left)) if left > 1 else math.inf
            owners = self._dealt(work, self._tokens[rows], most_work=share)
            batches.append(self._whole(self._by_rank(rows, owners)))
            rows = rows[owners == LEFT_OVER]
        return batches

    def _padded(self, rows: np.ndarray, most_tokens: float, most_sequences: float = math.inf) -> list[_Batch]:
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
            sequences = heights[taken].cumsum(0)
            tokens = (sequences * np.maximum.accumulate(widths[taken])).sum(1)
            fits = (tokens <= most_tokens) & (sequences.sum(1) <= most_sequences)
            fits[0] = True  # a round gives each rank only one row
            choices = np.where(fits, self._costs.of_micro_batch(tokens) + times[1:][taken], np.inf)
            times[start], ends[start] = choices.min(), start + 1 + choices.argmin()
        cuts = [0]
        while cuts[-1] < len(heights):
            cuts.append(ends[cuts[-1]])
        by_rank = [rows[rank::ranks] for rank in range(ranks)]
        return [self._whole([own[start:end] for own in by_rank]) for start, end in itertools.pairwise(cuts)]

    def _in_groups(self) -> list[_Batch]:
        """Keeps each of the recipe's micro-batches whole. Its rows may change ranks, and it may join its neighbours."""
        count = len(self._written)
        if self._is_packed:
            count = min(self._fastest_count(), count)
        runs = np.array_split(np.arange(len(self._written)), count)
        return [batch for run in runs for batch in self._merged([self._written[group] for group in run])]

    def _merged(self, groups: list[_Batch]) -> list[_Batch]:
        """Returns one micro-batch of all the `groups` if that fits, or else the micro-batches of each half."""
        planned = self._divided(np.concatenate([part for batch in groups for part in batch.parts]), 1)
        if half := len(groups) // 2:
            return planned if len(planned) == 1 else self._merged(groups[:half]) + self._merged(groups[half:])
        if _largest(groups) > self._limit:
            return planned
        return min(groups, planned, key=self._time) if len(planned) == 1 else groups


def _largest(plan: list[_Batch]) -> int:
    """The most tokens that any rank has in any of these micro-batches."""
    return int(max(batch.tokens.max() for batch in plan))
