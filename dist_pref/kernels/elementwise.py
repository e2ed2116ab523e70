"""A gate and RoPE with their gradients, for layers that otherwise run the model's own code."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels import torch_layers
from dist_pref.kernels.devices import runs_triton
from dist_pref.kernels.trials import Draw, passes_trial


@functools.cache
def layer_kernels_for(device: torch.device, dtype: torch.dtype) -> ModuleType:
    if not runs_triton(device):
        return torch_layers
    from dist_pref.kernels import triton_layers

    def results(kernels: ModuleType, draw: Draw) -> list[Tensor]:
        (states, other, upstream), weight, (cos, sin) = draw(3, 37, 192), draw(192), draw(2, 37, 32)
        heads = kernels.split_rotated(states, 1, cos, sin)
        return [
            *kernels.norm(states, weight, 1e-5, dtype, other),
            *kernels.norm_backward(states, weight, 1e-5, upstream, other, True),
            kernels.gate(states, other, "silu"),
            *kernels.gate_backward(states, other, "silu", upstream),
            *kernels.rotate(*heads[:2], cos, sin),
            kernels.split_rotated_backward(heads, cos, sin),
        ]

    trials = (functools.partial(results, kernels) for kernels in (triton_layers, torch_layers))
    return triton_layers if passes_trial("Triton's norm, gate or RoPE", device, dtype, *trials) else torch_layers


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
        return layer_kernels_for(gates.device, gates.dtype).gate(gates, values, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        kernels = layer_kernels_for(upstream.device, upstream.dtype)
        return *kernels.gate_backward(*ctx.saved_tensors, ctx.activation, upstream.contiguous()), None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return layer_kernels_for(query.device, query.dtype).rotate(query.contiguous(), key.contiguous(), cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, query: Tensor, key: Tensor) -> tuple[Tensor | None, ...]:
        kernels = layer_kernels_for(query.device, query.dtype)
        return *kernels.rotate(query.contiguous(), key.contiguous(), *ctx.saved_tensors, backward=True), None, None
