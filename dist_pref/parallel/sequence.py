"""The collectives of sequence parallelism, after DeepSpeed Ulysses: Jacobs et al. 2023, arXiv:2309.14509."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that hold one row between them, in equal slices. By default a group of one, which exchanges nothing."""

    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None

    def exchange(self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        """Send consecutive runs of `rows` to the ranks, and join what arrives. Runs are equal unless counted."""
        return rows if self.size == 1 else _Exchange.apply(rows, sent, received, self.group)

    def split_heads(self, states: Tensor) -> Tensor:
        """This rank's tokens and all heads, [slice, heads, dim], to all tokens and this rank's heads."""
        if self.size == 1:
            return states
        # Keys and values may have fewer heads than there are ranks; those ranks then get the same one.
        if (copies := self.size // math.gcd(states.shape[1], self.size)) > 1:
            states = states.repeat_interleave(copies, 1)
        return self.exchange(states.unflatten(1, (self.size, -1)).transpose(0, 1).flatten(0, 1))

    def join_heads(self, states: Tensor) -> Tensor:
        """The inverse of `split_heads`."""
        if self.size == 1:
            return states
        return self.exchange(states).unflatten(0, (self.size, -1)).transpose(0, 1).flatten(1, 2)

    def sum_parts(self, part: Tensor, *, averaged: bool = True) -> Tensor:
        """The sum over the ranks, which all go on to compute the same loss from it.

        Each rank then holds a part of one gradient. If those are `averaged`, backward makes up for that.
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
    """Backward only multiplies by `gain`: every rank has the same upstream gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, gain: int, group: Any) -> Tensor:
        ctx.gain = gain
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.gain, None, None
