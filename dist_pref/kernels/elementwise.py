"""A gate and RoPE with their gradients, for layers that otherwise run the model's own code."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels.devices import layer_kernels_for


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    return _Gate.apply(gates.contiguous(), values.contiguous(), activation)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Queries and keys are [batch, heads, tokens, head_dim], and the angles [batch or 1, tokens, head_dim]."""
    query, key = _Rotation.apply(query.transpose(1, 2), key.transpose(1, 2), cos.contiguous(), sin.contiguous())
    return query.transpose(1, 2), key.transpose(1, 2)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.activation = activation
        return layer_kernels_for(gates.device).gate(gates, values, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        kernels = layer_kernels_for(upstream.device)
        return *kernels.gate_backward(*ctx.saved_tensors, ctx.activation, upstream.contiguous()), None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return layer_kernels_for(query.device).rotate(query.contiguous(), key.contiguous(), cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, query: Tensor, key: Tensor) -> tuple[Tensor | None, ...]:
        kernels = layer_kernels_for(query.device)
        return *kernels.rotate(query.contiguous(), key.contiguous(), *ctx.saved_tensors, backward=True), None, None
