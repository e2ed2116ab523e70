"""The public gather, for a loop that splits its rows over ranks by its own means."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from dist_pref.errors import UsageError
from dist_pref.parallel.sequence import SequenceGroup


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
    """Each rank's number of rows, and the length of its slice."""
    shapes = torch.zeros(sequence.size, 2, dtype=torch.int64)
    shapes[sequence.rank] = torch.tensor([logps.shape[:-1].numel(), logps.shape[-1]])
    return sequence.sum_parts(shapes.to(logps.device)).T.tolist()
