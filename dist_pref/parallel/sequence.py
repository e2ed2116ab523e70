"""Sequence parallelism after DeepSpeed Ulysses (Jacobs et al. 2023, arXiv:2309.14509), and `gather_logps`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dist_pref.errors import UsageError


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that each hold an equal slice of one packed row. The default is a group of one, which sends nothing."""

    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None

    def exchange(self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        """An all-to-all with a backward. `sent` and `received` count the rows for each rank, and default to equal."""
        return rows if self.size == 1 else _Exchange.apply(rows, sent, received, self.group)

    def split_heads(self, states: Tensor, tokens: int) -> Tensor:
        """Turns this rank's tokens with all heads, [slice, heads, ...], into all `tokens` with this rank's heads."""
        if self.size == 1:
            return states
        joined = self.exchange(self._by_rank(states, 1).transpose(0, 1).flatten(0, 1))
        return joined if len(joined) == tokens else joined[:tokens]  # the rest is padding for equal slices

    def join_heads(self, states: Tensor) -> Tensor:
        """The inverse of `split_heads`."""
        if self.size == 1:
            return states
        if padding := -len(states) % self.size:
            states = torch.cat([states, states.new_zeros(padding, *states.shape[1:])])
        return self.exchange(states).unflatten(0, (self.size, -1)).transpose(0, 1).flatten(1, 2)

    def own_heads(self, weight: Tensor) -> Tensor:
        """Returns the part of a [heads, ...] weight for the heads that `split_heads` gives this rank."""
        return weight if self.size == 1 else self._by_rank(weight, 0)[self.rank]

    def heads_per_rank(self, heads: int) -> int:
        return heads // math.gcd(heads, self.size)

    def _by_rank(self, states: Tensor, dim: int) -> Tensor:
        # Keys and values may have fewer heads than there are ranks. Several ranks then get the same head.
        if (copies := self.size // math.gcd(states.shape[dim], self.size)) > 1:
            states = states.repeat_interleave(copies, dim)
        return states.unflatten(dim, (self.size, -1))

    def sum_parts(self, part: Tensor, *, averaged: bool = True) -> Tensor:
        """Returns the sum of `part` over the ranks, which must all compute the same loss from it.

        Each rank then gets a part of the gradient, and those parts should be summed. If the backend has them `averaged`
        instead, backward multiplies by the group's size to make up for it.
        """
        return part if self.size == 1 else _Sum.apply(part, self.size if averaged else 1, self.group)


class _Exchange(torch.autograd.Function):
    """Backward sends each gradient back the way its row came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int] | None, received: list[int] | None, group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None


class _Sum(torch.autograd.Function):
    """Backward only multiplies by `scale`: every rank has the same upstream gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, scale: int, group: Any) -> Tensor:
        ctx.scale = scale
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.scale, None, None


def gather_logps(
    logps: Tensor,
    group: "dist.ProcessGroup | None",
    *,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    averaged: bool = True,
) -> Tensor | list[Tensor]:
    """Join the slices of per-token values that the ranks of a sequence group hold. Every one of them must call it.

    Args:
        logps: `[..., slice]`. The slices follow the ranks' order; they may differ in length, and be empty.
        group: The sequence group. None is no sequence parallelism, not the default group.
        cu_seqlens: For a packed row: where each of its sequences starts, and then where the last ends.
        averaged: Whether the backend averages gradients over the group's ranks, as DDP, FSDP and ZeRO do.
            False if it sums them, as DeepSpeed does when given a sequence-parallel `mpu`.

    Returns:
        `[..., tokens]`, the same on every rank. With `cu_seqlens`, a list with a `[..., length]` for each sequence;
        padding after the last is dropped. If all ranks compute the same loss from it, the update is the unsplit one.
    """
    if logps.ndim == 0:
        raise UsageError("gather_logps takes one value for each token of the slice, but got a single number.")
    if group is not None:
        sequence = SequenceGroup(dist.get_rank(group), dist.get_world_size(group), group)
        rows, widths = _shapes(logps, sequence)
        if len(set(rows)) > 1:
            raise UsageError(f"The ranks hold {rows} rows; all must hold slices of the same rows.")
        around = sum(widths[: sequence.rank]), sum(widths[sequence.rank + 1 :])
        logps = sequence.sum_parts(torch.nn.functional.pad(logps, around), averaged=averaged)
    if cu_seqlens is None:
        return logps
    bounds = torch.as_tensor(cu_seqlens)
    if bounds.ndim != 1 or len(bounds) < 2 or bounds.is_floating_point():
        raise UsageError(f"cu_seqlens is {cu_seqlens}; give a flat list of integers, such as [0, 5, 14].")
    ends = bounds.tolist()
    if ends[0] != 0 or ends != sorted(ends) or ends[-1] > logps.shape[-1]:
        raise UsageError(
            f"cu_seqlens is {ends}; it must rise from 0 to at most the whole row's {logps.shape[-1]} tokens."
        )
    return [logps[..., start:stop] for start, stop in pairwise(ends)]


def _shapes(logps: Tensor, sequence: SequenceGroup) -> list[list[int]]:
    """Returns two lists: each rank's number of rows, and the length of each rank's slice."""
    shapes = torch.zeros(sequence.size, 2, dtype=torch.int64)
    shapes[sequence.rank] = torch.tensor([logps.shape[:-1].numel(), logps.shape[-1]])
    return sequence.sum_parts(shapes.to(logps.device)).T.tolist()
