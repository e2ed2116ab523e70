"""Selective checkpointing: what each fused layer keeps for backward, so that only what does not fit is recomputed.

The last layers keep the most. Backward frees their activations first, so the gradients take over that memory and need
no room of their own.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from dist_pref.backends.traits import Traits
from dist_pref.common.host import allowed_bytes, available_bytes, leave_room_outside_torch
from dist_pref.kernels.head.types import logit_grads_gib
from dist_pref.models.options import ModelOptions
from dist_pref.models.score.row import Keeps, PackedRow

GIB = 2**30
# This much is left free for what is not counted: workspaces, the loss, and memory outside torch's allocator.
_SPARE_FRACTION, _SPARE_BYTES = 0.03, 2**29


def budget_gib(options: ModelOptions, *, is_predictable: bool) -> float | None:
    """Returns what the layers may keep for backward, or None if that is whatever the GPU has room for.

    Memory `is_predictable` if all layers and the head are fused, since nothing counts what a model's own code takes.
    """
    if not options.gradient_checkpointing:
        return math.inf
    if options.layer_memory_gib is None and (options.activation_offloading or not is_predictable):
        return 0  # a user who offloads is short of memory
    return options.layer_memory_gib


def allows_graphs(traits: Traits, gib: float | None) -> bool:
    """Whether the backend and the layers' budget allow CUDA graphs, which keep all activations."""
    return traits.allows_graphs and gib in (None, math.inf)


def largest_layer(layers: Sequence[nn.Module]) -> int:
    """Returns the number of parameters of the largest layer, without the bytes of any 4-bit weights."""
    return max(sum(each.numel() for each in layer.parameters() if each.is_floating_point()) for layer in layers)


class TokenBytes(NamedTuple):
    """The bytes that a layer holds for each token."""

    input: int
    attention: int  # attention's output
    everything: int  # all that its backward reads, besides the input
    working: int  # the most that it takes while it is recomputed and its backward runs


class Reserve(NamedTuple):
    """What the head and the start of backward will need, on top of what the layers keep."""

    head_bytes: float  # the most that the head's logits take
    logit_bytes: int  # what one token's logits take
    fixed_bytes: float

    @classmethod
    def of(
        cls, head_gib: float, *, vocab: int, head: int, largest_layer: int, trains_head: bool, buffer_bytes: float
    ) -> "Reserve":
        """`head` and `largest_layer` are numbers of parameters. `buffer_bytes` are for ZeRO and for unpacking."""
        # A trained head has a 16-bit copy, a float32 gradient, and a cast of that gradient. A layer has 16-bit copies
        # and gradients, and under sharding so have the two layers next to it.
        fixed = (10 if trains_head else 2) * head + 12 * largest_layer + buffer_bytes
        return cls(logit_grads_gib(head_gib, is_trained=trains_head) * GIB, 4 * vocab, fixed)

    def bytes(self, tokens: float, working_bytes: float, total_bytes: float) -> float:
        """Returns the reserve for a micro-batch, on a GPU of `total_bytes`. `working_bytes` are for each token."""
        head = min(self.head_bytes, tokens * self.logit_bytes)
        spare = _SPARE_BYTES + _SPARE_FRACTION * total_bytes
        return max(head, tokens * working_bytes) + self.fixed_bytes + spare


@dataclass(frozen=True)
class ActivationBudget:
    gib: float | None  # as `budget_gib` returns it
    device: torch.device
    # `sums[n]` is the sum over the last n + 1 layers.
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
        """Returns what a micro-batch takes if nothing is recomputed, or inf if the budget is a fixed `gib`."""
        if self.gib is not None:
            return math.inf
        every = self.sums[-1]
        return tokens * (every.input + every.everything) + self.reserve.bytes(tokens, every.working, 0)

    def layer_bytes(self, tokens: int) -> int:
        """Returns what the layers alone take if nothing is recomputed."""
        every = self.sums[-1]
        return tokens * (every.input + every.everything + every.working)

    def has_room(self, tokens: int, needed_bytes: float, spare_fraction: float) -> bool:
        """Whether `needed_bytes` fit beside the memory in use and the reserve for a micro-batch of `tokens`."""
        limit, allowed = self._limit(tokens)
        return taken_bytes(self.device) + needed_bytes + spare_fraction * allowed <= limit

    def for_micro_batch(self, tokens: int) -> Callable[[PackedRow, int], Keeps]:
        """Returns a function that says what a layer keeps, given the row and the number of layers that follow."""
        if (gib := self.gib) is not None:
            return lambda row, following: self._by_fixed_budget(gib * GIB / tokens, row, following)
        limit, _ = self._limit(tokens)
        return lambda row, following: self._by_free_memory((limit - taken_bytes(self.device)) / tokens, row, following)

    def _limit(self, tokens: int) -> tuple[float, float]:
        """Returns the most memory that may be in use after the last layer, and the most that this process may use."""
        usable, allowed = usable_bytes(self.device)
        return usable - self.reserve.bytes(tokens, self.sums[-1].working, allowed), allowed

    def _by_fixed_budget(self, per_token: float, row: PackedRow, following: int) -> Keeps:
        rest = self.sums[following]
        earlier = (self.sums[-1].attention - rest.attention) * row.attention.is_long
        if earlier + rest.everything <= per_token:
            return Keeps.EVERYTHING
        return Keeps.ATTENTION if rest.attention <= per_token else Keeps.INPUT

    def _by_free_memory(self, per_token: float, row: PackedRow, following: int) -> Keeps:
        """Each layer measures the free memory again, so errors in the counts do not add up over the layers."""
        rest = self.sums[following]
        # Recomputing a layer exchanges heads, so a sequence group's ranks must all do it or all skip it. Their free
        # memory differs, so they all do it.
        if rest.input + rest.everything <= per_token and row.sequence.size == 1:
            return Keeps.EVERYTHING
        return Keeps.ATTENTION if rest.input + rest.attention <= per_token else Keeps.INPUT


def usable_bytes(device: torch.device) -> tuple[float, float]:
    """Returns the GPU memory that torch could fill now, and the most that this process may use."""
    leave_room_outside_torch(device)
    return available_bytes(device), allowed_bytes(device)


def taken_bytes(device: torch.device) -> int:
    """Returns the GPU memory in use, with the gaps between tensors, which the allocator cannot join into one block."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    return sum(statistics[kind]["all"]["current"] for kind in ("active_bytes", "inactive_split_bytes"))
