"""The elementwise parts of a decoder layer in plain torch: what the Triton kernels compute, for every other device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def rms_norm(states: Tensor, gain: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    with torch.autocast(states.device.type, enabled=False):  # or it would return float32
        return functional.rms_norm(states, gain.shape, gain, epsilon).to(dtype)


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](gates) * values


def rotate(
    query: Tensor,  # [batch, heads, tokens, head_dim]
    key: Tensor,  # [batch, key heads, tokens, head_dim]
    cos: Tensor,  # [batch or 1, tokens, head_dim]
    sin: Tensor,
) -> tuple[Tensor, Tensor]:
    """RoPE that pairs each of a head's first half with its like in the second."""

    def turn(states: Tensor) -> Tensor:
        first, second = states.chunk(2, -1)
        return (states * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(states.dtype)

    return turn(query), turn(key)
