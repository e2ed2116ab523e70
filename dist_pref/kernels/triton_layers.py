"""The functions of `torch_layers` through Triton, on the current device. No token count compiles anew."""

import functools
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from dist_pref.kernels import layer_kernels as kernels

_NORM_BLOCK, _NORM_ROUNDS = 2048, 8
_GATE_BLOCK = 2048
_HEADS_AT_ONCE = 8
_power_of_2 = functools.cache(triton.next_power_of_2)


@functools.cache
def _norm_tiling(width: int) -> tuple[int, int, int]:
    """A program's rows, columns and warps."""
    columns = _power_of_2(width)
    return max(1, _NORM_BLOCK // columns), columns, min(max(4, columns // 512), 16)


def norm(
    states: Tensor, gain: Tensor, epsilon: float, dtype: torch.dtype, branch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    width = states.shape[-1]
    rows, (together, columns, warps) = states.numel() // width, _norm_tiling(width)
    total, output = states if branch is None else torch.empty_like(states), torch.empty_like(states, dtype=dtype)
    kernels.norm_forward[(-(-rows // together),)](
        states, branch, total, gain, output, rows, epsilon, width, together, columns, num_warps=warps
    )
    return total, output


def norm_backward(
    states: Tensor, gain: Tensor, epsilon: float, upstream: Tensor, bypass: Tensor | None, wants_gain: bool
) -> tuple[Tensor, Tensor | None]:
    width, rounds = states.shape[-1], _NORM_ROUNDS if wants_gain else 1
    rows, (together, columns, warps) = states.numel() // width, _norm_tiling(width)
    programs, gradient = -(-rows // (together * rounds)), torch.empty_like(states)
    parts = states.new_empty(programs, width, dtype=torch.float32) if wants_gain else None
    kernels.norm_backward[(programs,)](
        states, gain, upstream, bypass, gradient, parts, rows, epsilon, width, together, columns, rounds,
        num_warps=warps,
    )  # fmt: skip
    return gradient, None if parts is None else parts.sum(0)


def _gate_grid(gates: Tensor) -> tuple[int]:
    width = gates.shape[-1]
    return (gates.numel() // width * -(-width // _GATE_BLOCK),)


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    output, is_gelu = torch.empty_like(gates), activation == "gelu_tanh"
    kernels.gate_forward[_gate_grid(gates)](gates, values, output, gates.shape[-1], _GATE_BLOCK, is_gelu)
    return output


def gate_backward(gates: Tensor, values: Tensor, activation: str, upstream: Tensor) -> tuple[Tensor, Tensor]:
    gradients = torch.empty_like(gates), torch.empty_like(values)
    _gate_backward(gates, values, activation, upstream, gradients, gates.shape[-1])
    return gradients


def joined_gate_backward(both: Tensor, activation: str, upstream: Tensor) -> Tensor:
    """From gates and values as [2, tokens, inner], their gradients as [tokens, 2, inner], for a joined projection."""
    gates, values = both.unbind()
    gradients = gates.new_empty(gates.shape[0], 2, gates.shape[1])
    _gate_backward(gates, values, activation, upstream, gradients.unbind(1), 2 * gates.shape[1])
    return gradients


def _gate_backward(
    gates: Tensor, values: Tensor, activation: str, upstream: Tensor, gradients: Sequence[Tensor], stride: int
) -> None:
    kernels.gate_backward[_gate_grid(gates)](
        gates, values, upstream, *gradients, gates.shape[-1], stride, _GATE_BLOCK, activation == "gelu_tanh"
    )


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, backward: bool = False) -> tuple[Tensor, Tensor]:
    *_, heads, head_dim = query.shape
    turned = torch.empty_like(query), torch.empty_like(key)
    kernels.rotate[(query.numel() // (heads * head_dim),)](
        query, key, *turned, cos, sin, cos.numel() // head_dim, heads, key.shape[-2], head_dim // 2, _HEADS_AT_ONCE,
        _power_of_2(head_dim // 2), backward, num_warps=2,
    )  # fmt: skip
    return turned


def split_rotated(whole: Tensor, key_heads: int, cos: Tensor, sin: Tensor) -> list[Tensor]:
    tokens, head_dim = cos.shape
    counts = whole.shape[1] // head_dim - 2 * key_heads, key_heads, key_heads
    parts = [whole.new_empty(tokens, heads, head_dim) for heads in counts]
    _rotate_joined(whole, parts, cos, sin, backward=False)
    return parts


def split_rotated_backward(gradients: Sequence[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    query, key, _ = gradients
    whole = query.new_empty(query.shape[0], (query.shape[1] + 2 * key.shape[1]) * query.shape[2])
    _rotate_joined(whole, gradients, cos, sin, backward=True)
    return whole


def _rotate_joined(whole: Tensor, parts: Sequence[Tensor], cos: Tensor, sin: Tensor, *, backward: bool) -> None:
    tokens, heads, head_dim = parts[0].shape
    kernels.rotate_joined[(tokens,)](
        whole, *parts, cos, sin, heads, parts[1].shape[1], head_dim // 2, _HEADS_AT_ONCE, _power_of_2(head_dim // 2),
        backward, num_warps=2,
    )  # fmt: skip
