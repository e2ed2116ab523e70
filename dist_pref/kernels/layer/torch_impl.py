"""The elementwise parts of a decoder layer and their gradients, in plain torch, for devices without Triton.

Tensors are contiguous, unless a function says otherwise. Each function computes in float32 and rounds once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
# The activation of an MLP or an expert that has no gate.
SQUARED_RELU = "relu2"
# RoPE's cosines and sines, as [tokens, columns]. If a head has more columns, the others are not rotated.
Angles = Sequence[Tensor]


class RmsNorm(NamedTuple):
    """states / sqrt(mean(states^2) + epsilon) * (offset + weight). Gemma's offset is 1, and a missing weight is 0."""

    weight: Tensor | None
    epsilon: float
    offset: float = 0.0

    def scale(self) -> Tensor | float:
        return self.offset if self.weight is None else self.weight.float() + self.offset


class ExpertGate(NamedTuple):
    """activation(gate) * up, where an expert's first matmul gives its gates and then its ups.

    A `limit` selects GPT-OSS's form: gate * sigmoid(alpha * gate) * (up + 1), with both interleaved and clamped.
    With `SQUARED_RELU`, that matmul gives only the ups, and has no bias.
    """

    activation: str = "silu"
    limit: float | None = None
    alpha: float = 1.0


def norm(
    states: Tensor, rms: RmsNorm, dtype: torch.dtype, branch: Tensor | None = None, of_branch: RmsNorm | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `states + branch`, and the norm of that sum in `dtype`. `of_branch` norms the branch before the sum."""
    if branch is not None:
        states = add_normed(states, branch, of_branch) if of_branch else states + branch
    return states, (functional.rms_norm(states.float(), states.shape[-1:], None, rms.epsilon) * rms.scale()).to(dtype)


def add_normed(states: Tensor, branch: Tensor, of_branch: RmsNorm) -> Tensor:
    return (states + norm(branch, of_branch, torch.float32)[1]).to(states.dtype)


def norm_backward(
    states: Tensor, rms: RmsNorm, upstream: Tensor, residual_grad: Tensor | None, wants_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of `states` plus `residual_grad`, and the weight's gradient."""
    inverse = (states.float().square().mean(-1, keepdim=True) + rms.epsilon) ** -0.5
    normed, scaled = states * inverse, upstream.float() * rms.scale()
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


def squared_relu(rows: Tensor) -> Tensor:
    return rows.relu().square()


def squared_relu_backward(rows: Tensor, upstream: Tensor) -> Tensor:
    return 2 * rows.relu() * upstream


def copy_to_routes(by_token: Tensor, places: Tensor) -> Tensor:
    """A route is a token paired with one of its experts. `places` are [tokens, k]: the rows of each token's routes."""
    by_route = by_token.new_empty(places.numel(), by_token.shape[1])
    by_route[places] = by_token[:, None]
    return by_route


def sum_by_token(by_route: Tensor, places: Tensor) -> Tensor:
    """Sums each token's routes. Unlike `index_add`, this adds in a fixed order and in float32."""
    return functional.embedding_bag(places, by_route, mode="sum")


def expert_gate(both: Tensor, weights: Tensor, bias: Tensor | None, experts: Tensor, form: ExpertGate) -> Tensor:
    """Applies the gate to `both + bias[experts]`, and multiplies each row by its routing weight."""
    total = both.float() if bias is None else both.float() + bias[experts]
    if form.activation == SQUARED_RELU:
        activated = squared_relu(total)
    elif form.limit is None:
        gates, values = total.chunk(2, 1)
        activated = ACTIVATIONS[form.activation](gates) * values
    else:
        gates, values = total[:, ::2].clamp(max=form.limit), total[:, 1::2].clamp(-form.limit, form.limit)
        activated = gates * torch.sigmoid(form.alpha * gates) * (values + 1)
    return (activated * weights[:, None]).to(both.dtype)


def expert_gate_backward(
    both: Tensor, weights: Tensor, bias: Tensor | None, experts: Tensor, form: ExpertGate, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `both` and `weights`."""
    gated = partial(expert_gate, bias=bias, experts=experts, form=form)
    return torch.autograd.functional.vjp(gated, (both, weights), upstream)[1]


def _rotated(heads: Tensor, angles: Angles | None, *, backward: bool = False) -> Tensor:
    """RoPE in the rotate-half convention, in float32. Its backward is the inverse rotation."""
    if angles is None:
        return heads.float()
    cos, sin = (each.float()[:, None] for each in angles)
    sin = -sin.roll(sin.shape[2] // 2, 2) if backward else sin
    turned, rest = heads.float().tensor_split([cos.shape[2]], 2)
    first, second = turned.chunk(2, 2)
    return torch.cat([turned * cos + torch.cat([-second, first], 2) * sin, rest], 2)


def norm_rotate(heads: Tensor, rms: RmsNorm | None, angles: Angles | None) -> Tensor:
    """Norms each head, and then applies RoPE. `heads` is [tokens, heads, head_dim], and may be a strided view."""
    normed = norm(heads, rms, torch.float32)[1] if rms else heads
    return _rotated(normed, angles).to(heads.dtype).contiguous()


def norm_rotate_backward(
    heads: Tensor | None, rms: RmsNorm | None, angles: Angles | None, upstream: Tensor, into: Tensor, wants_weight: bool
) -> Tensor | None:
    """Writes the gradient of `heads` to `into`, which has their strides, and returns the weight's gradient."""
    gradient, weight_grad = _rotated(upstream, angles, backward=True), None
    if rms and heads is not None:
        gradient, weight_grad = norm_backward(heads, rms, gradient, None, wants_weight)
    into.copy_(gradient)
    return weight_grad


def split_rotated(whole: Tensor, key_heads: int, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Splits a stacked projection's [tokens, outputs] into queries, keys and values, and rotates the first two."""
    heads = whole.unflatten(1, (-1, cos.shape[1]))
    query, key, value = heads.split([heads.shape[1] - 2 * key_heads, key_heads, key_heads], 1)
    return [*(norm_rotate(each, None, (cos, sin)) for each in (query, key)), value.contiguous()]


def split_rotated_backward(gradients: Sequence[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    query, key, value = gradients
    turned = _rotated(torch.cat([query, key], 1), (cos, sin), backward=True)
    return torch.cat([turned.to(value.dtype), value], 1).flatten(1)
