"""AdamW over many tensors in one Triton launch, at the speed of the card's memory. It computes in float32."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_pref.host import send

_BLOCK = 4096
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _read(address: tl.tensor, place: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    start = address.to(tl.pointer_type(DTYPE))
    if mask is None:
        start = tl.multiple_of(start, 16)
    return start + place, tl.load(start + place, mask).to(tl.float32)


@triton.jit
def _update_block(addresses: tl.tuple, place: tl.tensor, mask: tl.tensor, rates: tl.tuple, DTYPE: tl.constexpr) -> None:
    factor, kept, step_size, root_factor, first_share, second_share, epsilon = rates
    weights, weight = _read(addresses[0], place, mask, DTYPE)
    gradient = _read(addresses[1], place, mask, DTYPE)[1] * factor
    means, mean = _read(addresses[2], place, mask, DTYPE)
    squares, square = _read(addresses[3], place, mask, DTYPE)
    mean += first_share * (gradient - mean)
    square += second_share * (gradient * gradient - square)
    tl.store(weights, weight * kept - step_size * mean / (tl.sqrt(square) * root_factor + epsilon), mask)
    tl.store(means, mean, mask)
    tl.store(squares, square, mask)


@triton.jit
def _update(
    Owners: tl.tensor, Table: tl.tensor, Corrections: tl.tensor, Divisor: tl.tensor, IsFinite: tl.tensor,
    learning_rate: tl.tensor, kept: tl.tensor, first_share: tl.tensor, second_share: tl.tensor, epsilon: tl.tensor,
    DTYPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row of `Table` has a tensor's four addresses, its size and its first block."""
    if tl.load(IsFinite):
        owner = tl.load(Owners + tl.program_id(0))
        row, corrections = Table + 6 * owner, Corrections + 2 * owner
        addresses = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
        size, first = tl.load(row + 4), (tl.program_id(0) - tl.load(row + 5)) * BLOCK
        step_size, root_factor = learning_rate / tl.load(corrections), tl.rsqrt(tl.load(corrections + 1))
        rates = 1 / tl.load(Divisor), kept, step_size, root_factor, first_share, second_share, epsilon
        # Only whole, aligned blocks are loaded 16 bytes at a time.
        if (first + BLOCK <= size) & ((addresses[0] | addresses[1] | addresses[2] | addresses[3]) % 16 == 0):
            _update_block(addresses, first + tl.arange(0, BLOCK), None, rates, DTYPE)
        else:
            for part in range(4):  # in one piece, this rare path would take the registers of the common one
                place = first + part * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
                _update_block(addresses, place, place < size, rates, DTYPE)


@functools.lru_cache(maxsize=8)
def _blocks(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, np.ndarray]:
    """Each block's tensor, and each tensor's size and first block."""
    counts = -(-np.array(sizes) // _BLOCK)
    owners = np.arange(len(sizes), dtype=np.int32).repeat(counts)
    return send(owners, device), np.stack([sizes, counts.cumsum() - counts], 1)


def update(
    tensors: Sequence[Sequence[Tensor]], steps: Tensor, group: dict[str, Any], divisor: Tensor, is_finite: Tensor
) -> None:
    """Each of `tensors` is a weight, its gradient and its two moments, all contiguous and of one dtype.

    `steps` counts this step too, and `group` has torch's settings. Gradients are divided by `divisor`.
    """
    first, (beta1, beta2) = tensors[0][0], group["betas"]
    owners, extents = _blocks(tuple(four[0].numel() for four in tensors), first.device)
    table = send(np.hstack([[[part.data_ptr() for part in four] for four in tensors], extents]), first.device)
    steps = steps.double()  # 1 - beta^step cancels
    corrections = (1 - torch.stack([beta1**steps, beta2**steps], 1)).float()
    _update[(len(owners),)](
        owners, table, corrections, divisor, is_finite, float(group["lr"]), 1.0 - group["lr"] * group["weight_decay"],
        1.0 - beta1, 1.0 - beta2, float(group["eps"]), _DTYPES[first.dtype], _BLOCK, num_warps=8,
    )  # fmt: skip
