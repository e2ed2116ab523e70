"""The functions of `torch_layers`, through Triton. No token count compiles anew."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels import layer_kernels as kernels

_NORM_BLOCK, _NORM_ROUNDS = 2048, 8
_GATE_BLOCK = 2048
_HEADS_AT_ONCE = 8
_power_of_2 = functools.cache(triton.next_power_of_2)


def rms_norm(states: Tensor, gain: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    return _Norm.apply(states.contiguous(), gain.contiguous(), epsilon, dtype)


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    return _Gate.apply(gates.contiguous(), values.contiguous(), activation == "gelu_tanh")


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _Rotation.apply(query, key, cos.contiguous(), sin.contiguous())


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, gain: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        width = gain.numel()
        rows, columns = states.numel() // width, _power_of_2(width)
        together, warps = max(1, _NORM_BLOCK // columns), min(max(4, columns // 512), 16)
        ctx.sizes = rows, epsilon, width, together, columns
        ctx.programs, ctx.warps = -(-rows // together), warps
        output = torch.empty_like(states, dtype=dtype)
        with torch.cuda.device_of(states):
            kernels.norm_forward[(ctx.programs,)](states, gain, output, *ctx.sizes, num_warps=warps)
        ctx.save_for_backward(states, gain)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, gain = ctx.saved_tensors
        rounds = _NORM_ROUNDS if ctx.needs_input_grad[1] else 1
        programs, states_grad = -(-ctx.programs // rounds), torch.empty_like(states)
        parts = states.new_empty(programs, states.shape[-1], dtype=torch.float32) if ctx.needs_input_grad[1] else None
        kernels.norm_backward[(programs,)](
            states, gain, upstream.contiguous(), states_grad, parts, *ctx.sizes, rounds, num_warps=ctx.warps
        )
        return states_grad, None if parts is None else parts.sum(0), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, is_gelu: bool) -> Tensor:
        width, output = gates.shape[-1], torch.empty_like(gates)
        ctx.grid, ctx.sizes = (gates.numel() // width * -(-width // _GATE_BLOCK),), (width, _GATE_BLOCK, is_gelu)
        with torch.cuda.device_of(gates):
            kernels.gate_forward[ctx.grid](gates, values, output, *ctx.sizes)
        ctx.save_for_backward(gates, values)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gates, values = ctx.saved_tensors
        gradients = torch.empty_like(gates), torch.empty_like(values)
        kernels.gate_backward[ctx.grid](gates, values, upstream.contiguous(), *gradients, *ctx.sizes)
        return *gradients, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        with torch.cuda.device_of(query):
            return _turn(query, key, cos, sin, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, query_grad: Tensor, key_grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_turn(query_grad, key_grad, *ctx.saved_tensors, backward=True), None, None


def _turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, backward: bool) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, head_dim = query.shape
    query, key = _by_token(query), _by_token(key)
    turned = torch.empty_like(query), torch.empty_like(key)
    kernels.rotate[(batch * tokens,)](
        query, key, *turned, cos, sin, cos.shape[0] * tokens, heads, key.shape[1], head_dim // 2, _HEADS_AT_ONCE,
        _power_of_2(head_dim // 2), backward, num_warps=2,
    )  # fmt: skip
    return turned


def _by_token(states: Tensor) -> Tensor:
    """With a token's heads side by side in memory, as projections and attention kernels leave them."""
    return states.transpose(1, 2).contiguous().transpose(1, 2)
