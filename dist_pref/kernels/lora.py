"""A frozen linear layer with a low-rank update, in matrix products alone.

The update is written first, and the large product adds to it in its float32 accumulator. That spares every elementwise
pass, and an update too small to change the rounded output of the frozen layer is not lost.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def adapted_linear(
    states: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    """linear(states, weight, bias) + scale * states @ down.T @ up.T, in the dtype of `states`.

    `weight` and `bias` get no gradient.
    """
    rows, weight = states.reshape(-1, states.shape[-1]), weight.to(states.dtype)
    output = _Update.apply(rows, weight, bias, down, up, scale)
    # After `_Update` has saved all that backward needs: a checkpoint's recomputation may stop before this product.
    output.detach().addmm_(rows.detach(), weight.T)
    return output.view(*states.shape[:-1], weight.shape[0])


class _Update(torch.autograd.Function):
    """Forward leaves out the frozen product; backward includes it."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        down, up, ctx.scale = down.to(rows.dtype), up.to(rows.dtype), scale
        low = _scaled_product(rows, down.T, scale)
        ctx.save_for_backward(rows, weight, down, up, low)
        return torch.nn.functional.linear(low, up, None if bias is None else bias.to(rows.dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, down, up, low = ctx.saved_tensors
        low_grad = _scaled_product(upstream, up, ctx.scale)
        rows_grad = (low_grad @ down).addmm_(upstream, weight) if ctx.needs_input_grad[0] else None
        return rows_grad, None, None, low_grad.T @ rows, upstream.T @ low, None


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1]).addmm_(left, right, beta=0, alpha=scale)
