"""The elementwise parts of a decoder layer and their gradients, in plain torch, for devices without Triton.

Tensors are contiguous. Each function computes in float32 and rounds once.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def norm(
    states: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype, branch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`states` with `branch` added, and their RMS norm in `dtype`."""
    states = states if branch is None else states + branch
    return states, functional.rms_norm(states.float(), weight.shape, weight.float(), epsilon).to(dtype)


def norm_backward(
    states: Tensor, weight: Tensor, epsilon: float, upstream: Tensor, residual_grad: Tensor | None, wants_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `states`, with that of the residual connection added, and of `weight`."""
    inverse = (states.float().square().mean(-1, keepdim=True) + epsilon) ** -0.5
    normed, scaled = states * inverse, upstream.float() * weight
    gradient = inverse * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    weight_grad = (upstream * normed).flatten(0, -2).sum(0) if wants_weight else None
    return (gradient if residual_grad is None else gradient + residual_grad).to(states.dtype), weight_grad


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    return (ACTIVATIONS[activation](gates.float()) * values).to(gates.dtype)


def gate_backward(gates: Tensor, values: Tensor, activation: str, upstream: Tensor) -> tuple[Tensor, Tensor]:
    activated, gates_grad = torch.autograd.functional.vjp(
        ACTIVATIONS[activation], gates.float(), upstream.float() * values
    )
    return gates_grad.to(gates.dtype), (upstream * activated).to(values.dtype)


def rotate(
    query: Tensor,  # [..., tokens, heads, head_dim]
    key: Tensor,  # [..., tokens, key heads, head_dim]
    cos: Tensor,  # [... or 1, tokens, head_dim]
    sin: Tensor,
    *,
    backward: bool = False,
) -> tuple[Tensor, Tensor]:
    """RoPE in the rotate-half convention. Its backward is the inverse rotation."""
    cos, sin = cos.float().unsqueeze(-2), sin.float().unsqueeze(-2)
    sin = -sin.roll(sin.shape[-1] // 2, -1) if backward else sin

    def apply(states: Tensor) -> Tensor:
        first, second = states.chunk(2, -1)
        return (states * cos + torch.cat([-second, first], -1) * sin).to(states.dtype)

    return apply(query), apply(key)


def split_heads(whole: Tensor, key_heads: int, head_dim: int) -> list[Tensor]:
    """A stacked projection's [tokens, outputs] as queries, keys and values, each [tokens, heads, head_dim]."""
    heads = whole.unflatten(1, (-1, head_dim))
    return [part.contiguous() for part in heads.split([heads.shape[1] - 2 * key_heads, key_heads, key_heads], 1)]


def split_rotated(whole: Tensor, key_heads: int, cos: Tensor, sin: Tensor) -> list[Tensor]:
    query, key, value = split_heads(whole, key_heads, cos.shape[1])
    return [*rotate(query, key, cos, sin), value]


def split_rotated_backward(gradients: Sequence[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    query, key, value = gradients
    return torch.cat([*rotate(query, key, cos, sin, backward=True), value], 1).flatten(1)
