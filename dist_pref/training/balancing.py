"""The experts' balancing loss of one pass. It is taken over each *group*: a micro-batch as the recipe has it.

The planner may merge groups, or divide one among micro-batches. Neither changes the loss or its gradient.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dist_pref.common.host import to_device
from dist_pref.data.batch.device_batch import RowGroups
from dist_pref.data.batch.micro_batch import MicroBatch
from dist_pref.models.score.moe import Routing
from dist_pref.parallel.world import World


class BalancingLoss:
    """Every rank makes the same calls."""

    def __init__(self, rows: np.ndarray, group_size: int, batches: list[MicroBatch], world: World) -> None:
        """`rows` are the indices of the pass's rows, in the recipe's order."""
        self._batches, self._world = batches, world
        groups = np.arange(len(rows)) // group_size
        self._group_by_row, self._sizes = dict(zip(rows.tolist(), groups.tolist(), strict=True)), np.bincount(groups)
        self._counts: dict[MicroBatch, Tensor] = {}

    def groups_in(self, batch: MicroBatch) -> RowGroups:
        numbers = self._numbers(batch)
        own = self._group_of(batch.parts[self._world.data_rank])
        return RowGroups(np.searchsorted(numbers, own), len(numbers))

    def count_divided_groups(self, route: Callable[[MicroBatch], Routing | None]) -> None:
        """A token's gradient depends on how often its whole group picks each expert. For a group that is divided, that
        must be known before the first backward, so `route` runs its micro-batches once without gradients.
        """
        uses = Counter(number for batch in self._batches for number in self._numbers(batch))
        divided = [batch for batch in self._batches if any(uses[number] > 1 for number in self._numbers(batch))]
        totals: dict[int, Tensor] = {}
        for batch in divided:
            routing = route(batch)
            assert routing
            for number, counts in zip(self._numbers(batch), self._world.sum(routing.counts()), strict=True):
                totals[number] = totals.get(number, 0) + counts
        self._counts = {batch: torch.stack([totals[number] for number in self._numbers(batch)]) for batch in divided}

    def part_of(self, batch: MicroBatch, routing: Routing) -> Tensor:
        """Returns this rank's part of the micro-batch's loss. A group's loss counts once for each of its rows."""
        counts = self._counts[batch] if batch in self._counts else self._world.sum(routing.counts())
        return (routing.balancing_losses(counts) * to_device(self._sizes[self._numbers(batch)], counts.device)).sum()

    def _numbers(self, batch: MicroBatch) -> np.ndarray:
        """The numbers of the groups that have rows in the micro-batch."""
        return np.unique(self._group_of(batch.rows))

    def _group_of(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self._group_by_row[row] for row in rows.tolist()], int)
