"""Launches the attention kernels, with tile shapes for Hopper. No token count compiles anew."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels import attention_kernels as kernels


class Tiling(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int


# Of forward, the queries' gradient and the keys'; for heads up to 64 wide, and for wider ones.
_NARROW = Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)
_WIDE = Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 4), Tiling(64, 32, 4, 4)


def list_blocks(parts: np.ndarray, rows: int, of_keys: bool) -> np.ndarray:
    """The kernels' work for pairs of [pairs, 3] lengths. The longest comes first, so that the card ends evenly."""
    blocks, start = [], 0
    for prompt, chosen, rejected in parts.tolist():
        prompt_end, middle, end = start + prompt, start + prompt + chosen, start + prompt + chosen + rejected
        for first in range(start, middle, rows):
            blocks.append((first, start, middle, 0, 0, prompt_end, end if first < prompt_end else middle))
        blocks += [(first, middle, end, start, prompt_end, 0, end) for first in range(middle, end, rows)]
        start = end
    blocks.sort(key=lambda block: block[0] - block[6] if of_keys else block[1] - block[0] + block[3] - block[4])
    return np.array(blocks, np.int32)


def attend_pairs(
    query: Tensor, key: Tensor, value: Tensor, scale: float, blocks: Callable[[int, bool], Tensor]
) -> Tensor:
    """Tensors are [tokens, heads, head_dim], and `scale` is positive. `blocks` gives `list_blocks` on the device."""
    return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), float(scale), blocks)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, blocks: Any) -> Tensor:
        tokens, heads, dim = query.shape
        ctx.blocks, ctx.sizes = blocks, (tokens, scale, heads, key.shape[1], dim)
        ctx.tilings = _NARROW if dim <= 64 else _WIDE
        output, log_sums = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
        with torch.cuda.device_of(query):
            _launch(ctx, kernels.forward, ctx.tilings[0], query, key, value, output, log_sums)
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *heads, output, log_sums = ctx.saved_tensors
        query, key, value = map(torch.empty_like, heads)
        known = log_sums, upstream.contiguous(), torch.empty_like(log_sums)
        _launch(ctx, kernels.query_gradient, ctx.tilings[1], *heads, output, *known, query)
        _launch(ctx, kernels.key_gradients, ctx.tilings[2], *heads, *known, key, value)
        return query, key, value, None, None


def _launch(ctx: Any, kernel: Any, tiling: Tiling, *tensors: Tensor) -> None:
    of_keys = kernel is kernels.key_gradients
    blocks, (*_, heads, key_heads, _) = ctx.blocks(tiling.rows, of_keys), ctx.sizes
    kernel[(blocks.shape[0] * (key_heads if of_keys else heads),)](
        *tensors, blocks, *ctx.sizes, tiling.rows, tiling.step, num_warps=tiling.warps, num_stages=tiling.stages
    )
