"""Selective checkpointing: what each fused layer keeps for backward, so that only what does not fit is recomputed.

The last layers keep the most. Backward frees theirs first, so the gradients take the place of kept activations, and
need no room of their own.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dist_pref.common.host import leave_room_outside_torch
from dist_pref.models.score.attention import Keeps, PackedRow

# Left for what nothing here counts: workspaces, the loss, and memory outside torch's allocator.
_SPARE_FRACTION, _SPARE_BYTES = 0.03, 2**29


class TokenBytes(NamedTuple):
    """What a layer holds for each token."""

    input: int
    attention: int  # attention's output
    everything: int  # besides the input
    working: int  # while its backward runs, with recomputation


class Reserve(NamedTuple):
    """What the head and the start of backward will need, on top of what the layers keep."""

    head_bytes: float  # at most, of `logit_bytes` for each token
    logit_bytes: int
    fixed_bytes: float

    @classmethod
    def of(
        cls, head_gib: float, *, vocab: int, head: int, largest_layer: int, trains_head: bool, buffer_bytes: float
    ) -> "Reserve":
        """`head` and `largest_layer` count parameters."""
        # A trained head has a 16-bit copy, a float32 gradient and its cast. A layer has its copies and gradients, and
        # under sharding those of its neighbours.
        return cls(head_gib * 2**30, 4 * vocab, (10 if trains_head else 2) * head + 12 * largest_layer + buffer_bytes)

    def bytes(self, tokens: float, working_bytes: float, total_bytes: float) -> float:
        head = min(self.head_bytes, tokens * self.logit_bytes)
        spare = _SPARE_BYTES + _SPARE_FRACTION * total_bytes
        return max(head, tokens * working_bytes) + self.fixed_bytes + spare


@dataclass(frozen=True)
class ActivationBudget:
    gib: float | None  # None is what the GPU has room for
    device: torch.device
    # The sums over the last one, two, ... layers.
    sums: Sequence[TokenBytes]
    reserve: Reserve

    @classmethod
    def of(
        cls, gib: float | None, device: torch.device, layers: Sequence[TokenBytes], reserve: Reserve
    ) -> "ActivationBudget":
        def joined(later: TokenBytes, layer: TokenBytes) -> TokenBytes:
            return TokenBytes(*map(operator.add, later, layer))._replace(working=max(later.working, layer.working))

        gib = 0 if gib is None and device.type != "cuda" else gib
        return cls(gib, device, list(itertools.accumulate(reversed(layers), joined)), reserve)

    def most_bytes(self, tokens: int) -> float:
        """What a micro-batch takes if nothing is recomputed. Unless memory is for us to share out, it is infinite."""
        if self.gib is not None:
            return math.inf
        every = self.sums[-1]
        return tokens * (every.input + every.everything) + self.reserve.bytes(tokens, every.working, 0)

    def layer_bytes(self, tokens: int) -> int:
        """What the layers alone take if nothing is recomputed."""
        every = self.sums[-1]
        return tokens * (every.input + every.everything + every.working)

    def has_room(self, tokens: int, needed_bytes: float, spare_fraction: float) -> bool:
        """Beside what is taken now, and the reserve for a micro-batch."""
        limit, allowed = self._limit(tokens)
        return _taken_bytes(self.device) + needed_bytes + spare_fraction * allowed <= limit

    def for_micro_batch(self, tokens: int) -> Callable[[PackedRow, int], Keeps]:
        """What a layer keeps, from the number of layers that follow it."""
        if (gib := self.gib) is not None:
            return lambda row, following: self._within(gib * 2**30 / tokens, row, following)
        limit, _ = self._limit(tokens)
        return lambda row, following: self._fitting((limit - _taken_bytes(self.device)) / tokens, row, following)

    def _limit(self, tokens: int) -> tuple[float, float]:
        """The most that may be taken when the last layer has run, and all that this process is allowed."""
        ours = leave_room_outside_torch(self.device) + torch.cuda.memory_reserved(self.device)
        total = torch.cuda.get_device_properties(self.device).total_memory
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        return min(ours, allowed) - self.reserve.bytes(tokens, self.sums[-1].working, allowed), allowed

    def _within(self, per_token: float, row: PackedRow, following: int) -> Keeps:
        rest = self.sums[following]
        earlier = (self.sums[-1].attention - rest.attention) * row.attention.is_long
        if earlier + rest.everything <= per_token:
            return Keeps.EVERYTHING
        return Keeps.ATTENTION if rest.attention <= per_token else Keeps.INPUT

    def _fitting(self, per_token: float, row: PackedRow, following: int) -> Keeps:
        """Each layer looks at the memory anew, so an error in the counts does not add up over the layers."""
        rest = self.sums[following]
        # A sequence group's ranks must recompute a layer together, since that exchanges heads. Their memory differs.
        if rest.input + rest.everything <= per_token and row.sequence.size == 1:
            return Keeps.EVERYTHING
        return Keeps.ATTENTION if rest.input + rest.attention <= per_token else Keeps.INPUT


def _taken_bytes(device: torch.device) -> int:
    """The gaps between live tensors count, since the allocator cannot join them into a larger block."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    return sum(statistics[kind]["all"]["current"] for kind in ("active_bytes", "inactive_split_bytes"))
