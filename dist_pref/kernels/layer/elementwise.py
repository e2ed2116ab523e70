"""Chooses the elementwise kernels. Also makes the norm, the GLU activation and RoPE differentiable."""

import functools
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels.choices import UNPLANNED, KernelChoices
from dist_pref.kernels.devices import why_no_triton
from dist_pref.kernels.layer import torch_impl
from dist_pref.kernels.layer.torch_impl import SQUARED_RELU, ExpertGate, RmsNorm
from dist_pref.kernels.trials import Draw, Trial


@functools.cache
def _implementation(is_triton: bool) -> ModuleType:
    return import_module("dist_pref.kernels.layer.triton_impl") if is_triton else torch_impl


def _trial_results(is_fast: bool, draw: Draw) -> list[Tensor]:
    (states, other, upstream), weight, (cos, sin) = draw(3, 37, 192), draw(192), draw(2, 37, 32)
    kernels = _implementation(is_fast)
    heads, rms = kernels.split_rotated(states, 1, cos, sin), RmsNorm(weight, 1e-5)
    # A strided view of heads of size 32, of whose columns RoPE rotates a quarter.
    (some, gradient), of_heads = torch.stack([states, other]).view(2, 37, 3, 64)[..., :32], RmsNorm(weight[:32], 1e-5)
    transform = of_heads, draw(2, 37, 8).unbind()
    return [
        *kernels.norm(states, rms, draw.dtype, other),
        *kernels.norm(states, rms, draw.dtype, other, RmsNorm(None, 1e-5, 2.0)),
        kernels.add_normed(states, other, rms),
        *kernels.norm_backward(states, rms, upstream, other, True),
        kernels.norm(states, RmsNorm(None, 1e-5, 1.0), draw.dtype)[1],
        kernels.gate(states, other, "silu"),
        *kernels.gate_backward(states, other, "silu", upstream),
        kernels.squared_relu(states),
        kernels.squared_relu_backward(states, upstream),
        *heads,
        kernels.norm_rotate(some, *transform),
        kernels.norm_rotate_backward(some, *transform, draw(37, 3, 32), gradient, True),
        gradient,
        kernels.split_rotated_backward(heads, cos, sin),
    ]


def _expert_trial_results(is_fast: bool, draw: Draw) -> list[Tensor]:
    kernels, experts = _implementation(is_fast), torch.arange(37, dtype=torch.int32, device=draw.device) // 10
    both, weights, upstream, results = draw(37, 400), draw(37).float(), draw(37, 200), []
    places = (torch.arange(36, device=draw.device) * 7 % 36).view(12, 3)
    results += [kernels.copy_to_routes(draw(12, 200), places), kernels.sum_by_token(draw(36, 200), places)]
    for bias, form in ((None, ExpertGate()), (draw(4, 400), ExpertGate(limit=1.5, alpha=1.7))):
        inputs = both, weights, bias, experts, form
        results += [kernels.expert_gate(*inputs), *kernels.expert_gate_backward(*inputs, upstream)]
    inputs = draw(37, 200), weights, None, experts, ExpertGate(SQUARED_RELU)
    return [*results, kernels.expert_gate(*inputs), *kernels.expert_gate_backward(*inputs, upstream)]


_TRIAL = Trial("Triton's norm, gate or RoPE", _trial_results)
_EXPERT_TRIAL = Trial("Triton's routing or gate for experts", _expert_trial_results)


def why_plain_elementwise(device: torch.device, dtype: torch.dtype) -> str | None:
    return why_no_triton(device) or _TRIAL.fault(device, dtype)


def elementwise_kernels(device: torch.device, dtype: torch.dtype, choices: KernelChoices = UNPLANNED) -> ModuleType:
    return _implementation(choices.allows(why_plain_elementwise, device, dtype))


def why_plain_expert_gate(device: torch.device, dtype: torch.dtype) -> str | None:
    return why_plain_elementwise(device, dtype) or _EXPERT_TRIAL.fault(device, dtype)


def expert_kernels(device: torch.device, dtype: torch.dtype, choices: KernelChoices) -> ModuleType:
    return _implementation(choices.allows(why_plain_expert_gate, device, dtype))


def norm(states: Tensor, rms: RmsNorm, choices: KernelChoices = UNPLANNED) -> Tensor:
    return _Norm.apply(states.contiguous(), *rms, elementwise_kernels(states.device, states.dtype, choices))


def gate(gates: Tensor, values: Tensor, activation: str, choices: KernelChoices = UNPLANNED) -> Tensor:
    kernels = elementwise_kernels(gates.device, gates.dtype, choices)
    return _Gate.apply(gates.contiguous(), values.contiguous(), activation, kernels)


def rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, choices: KernelChoices = UNPLANNED
) -> tuple[Tensor, Tensor]:
    """Queries and keys are [batch, heads, tokens, head_dim], and the angles [batch or 1, tokens, head_dim]."""
    angles = [each.expand(len(query), -1, -1).flatten(0, 1).contiguous() for each in (cos, sin)]

    def rotated(heads: Tensor) -> Tensor:
        by_token, kernels = heads.transpose(1, 2).contiguous(), elementwise_kernels(heads.device, heads.dtype, choices)
        return _Rotation.apply(by_token.flatten(0, 1), kernels, *angles).view(by_token.shape).transpose(1, 2)

    return rotated(query), rotated(key)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor | None, epsilon: float, offset: float, kernels: Any) -> Tensor:
        ctx.save_for_backward(states, weight)
        ctx.constants, ctx.kernels = (epsilon, offset), kernels
        return kernels.norm(states, RmsNorm(weight, epsilon, offset), states.dtype)[1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        rms, wants_weight = RmsNorm(weight, *ctx.constants), ctx.needs_input_grad[1]
        return *ctx.kernels.norm_backward(states, rms, upstream.contiguous(), None, wants_weight), None, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, activation: str, kernels: ModuleType) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.activation, ctx.kernels = activation, kernels
        return kernels.gate(gates, values, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.gate_backward(*ctx.saved_tensors, ctx.activation, upstream.contiguous()), None, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, kernels: ModuleType, *angles: Tensor) -> Tensor:
        ctx.save_for_backward(*angles)
        ctx.kernels = kernels
        return kernels.norm_rotate(heads, None, angles)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = upstream.new_empty(upstream.shape)
        ctx.kernels.norm_rotate_backward(None, None, ctx.saved_tensors, upstream.contiguous(), gradient, False)
        return gradient, None, None, None
