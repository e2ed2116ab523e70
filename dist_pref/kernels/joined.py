"""Projections of the same rows, run as one: fewer launches, fuller tiles, and one sum in backward.

The weights are stacked. So are LoRA's first factors, and its second ones make a block diagonal.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dist_pref.kernels.projection import Projection, projection_gradients

# In bytes and in 16-bit elements, what the fast products ask of a matrix's start and rows.
_ALIGNMENT, _RANK_STEP = 16, 8


class Joined:
    """For one call of a layer. It keeps LoRA's small tensors from forward to backward, but no copy of the weights."""

    def __init__(self, parts: Sequence[Projection], dtype: torch.dtype) -> None:
        self._parts, self._dtype = parts, dtype
        self._wanted = [part.wanted() for part in parts]
        self._besides_weight: Any = (_biases(parts, dtype), *_factors(parts, dtype))
        self._projection: Projection | None = None
        self._low: Tensor | None = None
        self._low_grad: Tensor | None = None

    @property
    def projection(self) -> Projection:
        if self._projection is None:
            weight = _stacked([part.weight for part in self._parts], self._dtype)
            self._projection = Projection(weight, *self._besides_weight)
        return self._projection

    def release(self) -> None:
        self._projection = None

    def low(self, rows: Tensor) -> Tensor | None:
        if self._low is None:
            self._low = Projection(self._parts[0].weight, *self._besides_weight).lower(rows)
        return self._low

    @property
    def low_bytes(self) -> int:
        return 0 if self._low is None else self._low.nbytes

    def forget_low(self) -> None:
        self._low = None

    def __call__(self, rows: Tensor) -> Tensor:
        return self.projection(rows, self.low(rows))

    def rows_gradient(self, upstream: Tensor, total: Tensor | None = None) -> Tensor:
        total, self._low_grad = self.projection.rows_gradient(upstream, total)
        self.release()
        return total

    def own_gradients(self, rows: Tensor, upstream: Tensor) -> list[Tensor | None]:
        """Of each part's four tensors in turn. It follows `rows_gradient`."""
        parts = self._parts
        wanted = [next(filter(None, dtypes), None) for dtypes in zip(*self._wanted, strict=True)]
        weight, bias, down, up = projection_gradients(rows, self.low(rows), upstream, self._low_grad, wanted)
        if len(parts) == 1:
            return [weight, bias, down, up]
        gradients: list[Any] = []
        outputs = ranks = slice(0, 0)
        for part, wants in zip(parts, self._wanted, strict=True):
            outputs = slice(outputs.stop, outputs.stop + part.weight.shape[0])
            ranks = slice(ranks.stop, ranks.stop + (0 if part.down is None else part.down.shape[0]))
            places: Any = (weight, outputs), (bias, outputs), (down, ranks), (up, (outputs, ranks))
            gradients += [whole[place] if want else None for (whole, place), want in zip(places, wants, strict=True)]
            if wants[3]:
                gradients[-1] = _times(gradients[-1], part.scale / self._besides_weight[-1])
        return gradients


def place_side_by_side(weights: Sequence[Tensor]) -> None:
    """Moves parameters into one buffer, so that stacking them copies nothing."""
    if len({weight.dtype for weight in weights}) == 1:
        whole = torch.cat([weight.detach() for weight in weights])
        for weight, rows in zip(weights, whole.split(list(map(len, weights))), strict=True):
            weight.data = rows


def _stacked(matrices: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    whole = matrices[0]
    if len(matrices) > 1:
        shape = sum(matrix.shape[0] for matrix in matrices), whole.shape[1]
        if not _lie_side_by_side(matrices):
            return torch.cat(list(matrices), out=whole.new_empty(shape, dtype=dtype))
        whole = whole.as_strided(shape, (shape[1], 1))
    return whole if whole.dtype == dtype else whole.to(dtype)


def _lie_side_by_side(matrices: Sequence[Tensor]) -> bool:
    first = matrices[0]
    start = end = first.data_ptr()
    for matrix in matrices:
        if matrix.data_ptr() != end or matrix.dtype != first.dtype or not matrix.is_contiguous():
            return False
        end += matrix.nbytes
    # The allocator, too, may have put them so.
    storage = first.untyped_storage()
    return start % _ALIGNMENT == 0 and end <= storage.data_ptr() + storage.nbytes()


def _biases(parts: Sequence[Projection], dtype: torch.dtype) -> Tensor | None:
    if all(part.bias is None for part in parts):
        return None
    biases = [part.weight.new_zeros(part.weight.shape[0]) if part.bias is None else part.bias for part in parts]
    return (torch.cat(biases) if len(biases) > 1 else biases[0]).to(dtype)


def _factors(parts: Sequence[Projection], dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None, float]:
    adapted: list[Any] = [part for part in parts if part.down is not None]
    if not adapted:
        return None, None, 1.0
    if len(parts) == 1:
        return adapted[0].down.to(dtype), adapted[0].up.to(dtype), adapted[0].scale
    scale = max((part.scale for part in adapted), key=abs) or 1.0
    blocks = [
        adapted[0].up.new_empty(part.weight.shape[0], 0) if part.up is None else _times(part.up, part.scale / scale)
        for part in parts
    ]
    down, up = torch.cat([part.down for part in adapted]), torch.block_diag(*blocks)
    if missing := -down.shape[0] % _RANK_STEP:
        down, up = pad(down, (0, 0, 0, missing)), pad(up, (0, missing))
    return down.to(dtype), up.to(dtype), scale


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor
