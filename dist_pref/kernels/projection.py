"""A linear layer, with or without LoRA, and its gradients, in matrix products alone.

LoRA's update is written first, and the large product adds to it in its float32 accumulator. That spares every
elementwise pass, and an update too small to change the rounded output of the frozen layer is not lost.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

# For each of a projection's four tensors, the dtype of its gradient, or None if it needs none.
Wanted = Sequence[torch.dtype | None]


class Projection(NamedTuple):
    """rows @ (weight + scale * up @ down).T + bias"""

    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0

    def to(self, dtype: torch.dtype) -> "Projection":
        cast: list[Any] = [part if part is None or part.dtype == dtype else part.to(dtype) for part in self[:4]]
        return Projection._make([*cast, self.scale])

    def wanted(self) -> Wanted:
        return [part.dtype if part is not None and part.requires_grad else None for part in self[:4]]

    def lower(self, rows: Tensor) -> Tensor | None:
        """LoRA's scaled inner activations, which both directions need."""
        return None if self.down is None else _scaled_product(rows, self.down.T, self.scale)

    def __call__(self, rows: Tensor, low: Tensor | None) -> Tensor:
        if low is not None and self.up is not None:
            start = linear(low, self.up, self.bias)
        elif self.bias is not None:  # cuBLAS's own bias rounds differently, and an adapter at zero must change nothing
            start = self.bias.repeat(rows.shape[0], 1)
        else:
            return linear(rows, self.weight)
        return start.addmm_(rows, self.weight.T)

    def backward(
        self, rows: Tensor, low: Tensor | None, upstream: Tensor, wanted: Wanted
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The gradient of `rows`, and those of the four tensors."""
        rows_grad, low_grad = self.rows_gradient(upstream, None)
        return rows_grad, projection_gradients(rows, low, upstream, low_grad, wanted)

    def rows_gradient(self, upstream: Tensor, total: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Added in place to `total` if there is one; and that of LoRA's inner activations. Neither needs the rows."""
        low_grad = None
        if self.down is not None and self.up is not None:
            low_grad = _scaled_product(upstream, self.up, self.scale)
            total = _added_product(total, low_grad, self.down)
        return _added_product(total, upstream, self.weight), low_grad


def projection_gradients(
    rows: Tensor, low: Tensor | None, upstream: Tensor, low_grad: Tensor | None, wanted: Wanted
) -> list[Tensor | None]:
    return [
        _summed_over_rows(upstream, rows, wanted[0]) if wanted[0] else None,
        upstream.sum(0, dtype=wanted[1]) if wanted[1] else None,
        _summed_over_rows(low_grad, rows, wanted[2]) if wanted[2] and low_grad is not None else None,
        _summed_over_rows(upstream, low, wanted[3]) if wanted[3] and low is not None else None,
    ]


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def _added_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right) if total is None else total.addmm_(left, right)


def _summed_over_rows(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    # Only cuBLAS writes float32 from 16-bit operands. Otherwise autograd casts the result.
    is_wider = left.is_cuda and dtype == torch.float32 != left.dtype
    return torch.mm(left.T, right, out_dtype=dtype) if is_wider else torch.mm(left.T, right)


def adapted_linear(states: Tensor, projection: Projection) -> Tensor:
    """A projection with LoRA and no bias, by itself, in the dtype of `states`."""
    rows, weight = states.reshape(-1, states.shape[-1]), projection.weight.to(states.dtype)
    output = _Update.apply(rows, weight, projection.down, projection.up, projection.scale)
    # After `_Update` has saved all that backward needs: a checkpoint's recomputation may stop before this product.
    output.detach().addmm_(rows.detach(), weight.detach().T)
    return output.view(*states.shape[:-1], weight.shape[0])


class _Update(torch.autograd.Function):
    """Forward leaves out the large product; backward includes it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        given = Projection(weight, None, down, up, scale)
        cast: Any = given.to(rows.dtype)
        low, ctx.wanted, ctx.scale = cast.lower(rows), given.wanted(), scale
        ctx.save_for_backward(rows, low, weight, cast.down, cast.up)
        return linear(low, cast.up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, low, weight, down, up = ctx.saved_tensors
        rows_grad, gradients = Projection(weight, None, down, up, ctx.scale).backward(rows, low, upstream, ctx.wanted)
        return rows_grad, gradients[0], gradients[2], gradients[3], None
