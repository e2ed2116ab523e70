"""Launches the attention kernels, with tile shapes for Hopper. No token count compiles anew."""

from collections.abc import Callable, Sequence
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
    return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), PairAttention(scale, blocks))


class PairAttention(NamedTuple):
    """`attend_pairs` without autograd, for contiguous tensors on the current device."""

    scale: float
    blocks: Callable[[int, bool], Tensor]

    def forward(self, *heads: Tensor) -> tuple[Tensor, ...]:
        """The output, and then what else backward needs."""
        query = heads[0]
        output, log_sums = torch.empty_like(query), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
        self._launch(kernels.forward, 0, *heads, output, log_sums)
        return output, log_sums, *heads

    def backward(self, saved: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        output, log_sums, *heads = saved
        query, key, value = map(torch.empty_like, heads)
        known = log_sums, upstream, torch.empty_like(log_sums)
        self._launch(kernels.query_gradient, 1, *heads, output, *known, query)
        self._launch(kernels.key_gradients, 2, *heads, *known, key, value)
        return query, key, value

    def _launch(self, kernel: Any, stage: int, *tensors: Tensor) -> None:
        (tokens, heads, dim), key_heads = tensors[0].shape, tensors[1].shape[1]
        tiling, of_keys = (_NARROW if dim <= 64 else _WIDE)[stage], kernel is kernels.key_gradients
        blocks = self.blocks(tiling.rows, of_keys)
        kernel[(blocks.shape[0] * (key_heads if of_keys else heads),)](
            *tensors, blocks, tokens, float(self.scale), heads, key_heads, dim, tiling.rows, tiling.step,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, attention: PairAttention) -> Tensor:
        with torch.cuda.device_of(query):
            saved = attention.forward(query, key, value)
        ctx.attention = attention
        ctx.save_for_backward(*saved)
        return saved[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.attention.backward(ctx.saved_tensors, upstream.contiguous()), None
