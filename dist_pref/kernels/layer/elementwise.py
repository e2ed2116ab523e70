"""Chooses the elementwise kernels. Also makes the GLU activation and RoPE differentiable, for unfused layers."""

import functools
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels.devices import why_no_triton
from dist_pref.kernels.layer import torch_impl
from dist_pref.kernels.trials import Draw, Trial


@functools.cache
def _implementation(is_triton: bool) -> ModuleType:
    return import_module("dist_pref.kernels.layer.triton_impl") if is_triton else torch_impl


def _trial_results(is_fast: bool, draw: Draw) -> list[Tensor]:
    (states, other, upstream), weight, (cos, sin) = draw(3, 37, 192), draw(192), draw(2, 37, 32)
    kernels = _implementation(is_fast)
    heads = kernels.split_rotated(states, 1, cos, sin)
    return [
        *kernels.norm(states, weight, 1e-5, draw.dtype, other),
        *kernels.norm_backward(states, weight, 1e-5, upstream, other, True),
        kernels.gate(states, other, "silu"),
        *kernels.gate_backward(states, other, "silu", upstream),
        *kernels.rotate(*heads[:2], cos, sin),
        kernels.split_rotated_backward(heads, cos, sin),
    ]


_TRIAL = Trial("Triton's norm, gate or RoPE", _trial_results)


def why_plain_elementwise(device: torch.device, dtype: torch.dtype) -> str | None:
    return why_no_triton(device) or _TRIAL.fault(device, dtype)


def elementwise_kernels(device: torch.device, dtype: torch.dtype) -> ModuleType:
    return _implementation(not why_plain_elementwise(device, dtype))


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
        return elementwise_kernels(gates.device, gates.dtype).gate(gates, values, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        kernels = elementwise_kernels(upstream.device, upstream.dtype)
        return *kernels.gate_backward(*ctx.saved_tensors, ctx.activation, upstream.contiguous()), None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return elementwise_kernels(query.device, query.dtype).rotate(query.contiguous(), key.contiguous(), cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, query: Tensor, key: Tensor) -> tuple[Tensor | None, ...]:
        kernels = elementwise_kernels(query.device, query.dtype)
        return *kernels.rotate(query.contiguous(), key.contiguous(), *ctx.saved_tensors, backward=True), None, None
