"""AdamW over many tensors in one Triton launch, at the speed of the GPU's memory. It computes in float32.

For bfloat16 weights it equals `torch_impl`, which explains the remainder and the dither.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_pref.host import to_device
from dist_pref.kernels.adamw import torch_impl

_BLOCK = 4096
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16}
NEAREST = tl.constexpr(torch_impl.NEAREST)


@triton.jit
def _read(address: tl.tensor, place: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    start = address.to(tl.pointer_type(DTYPE))
    if mask is None:
        start = tl.multiple_of(start, 16)
    return start + place, tl.load(start + place, mask).to(tl.float32)


@triton.jit
def _rounded(values: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return ((values.to(tl.int32, bitcast=True) + offset) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _update_block(addresses: tl.tuple, place: tl.tensor, mask: tl.tensor, rates: tl.tuple, DTYPE: tl.constexpr) -> None:
    factor, decay, step_size, root_factor, first_rate, second_rate, epsilon, dither = rates
    weights, weight = _read(addresses[0], place, mask, DTYPE)
    gradient = _read(addresses[1], place, mask, DTYPE)[1] * factor
    means, mean = _read(addresses[2], place, mask, DTYPE)
    squares, square = _read(addresses[3], place, mask, DTYPE)
    mean += first_rate * (gradient - mean)
    square += second_rate * (gradient * gradient - square)
    change = step_size * mean / (tl.sqrt(square) * root_factor + epsilon)
    if tl.bfloat16 == DTYPE:
        remainders, remainder = _read(addresses[4], place, mask, DTYPE)
        remainder -= change + decay * (weight + remainder)
        new_weight = _rounded(weight + remainder, NEAREST)
        tl.store(remainders, _rounded(remainder + (weight - new_weight), dither), mask)
        mean, square = _rounded(mean, dither), _rounded(square, dither)
    else:
        new_weight = weight - (change + decay * weight)
    tl.store(weights, new_weight, mask)
    tl.store(means, mean, mask)
    tl.store(squares, square, mask)


@triton.jit
def _update(
    Owners: tl.tensor, Table: tl.tensor, Constants: tl.tensor, Divisor: tl.tensor, IsFinite: tl.tensor,
    learning_rate: tl.tensor, decay: tl.tensor, first_rate: tl.tensor, second_rate: tl.tensor, epsilon: tl.tensor,
    DTYPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row of `Table` has a tensor's five addresses, its size and its first block."""
    if tl.load(IsFinite):
        owner = tl.load(Owners + tl.program_id(0))
        row, constants = Table + 7 * owner, Constants + 3 * owner
        addresses = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
        size, first = tl.load(row + 5), (tl.program_id(0) - tl.load(row + 6)) * BLOCK
        step_size, root_factor = learning_rate / tl.load(constants), tl.rsqrt(tl.load(constants + 1))
        dither = tl.load(constants + 2).to(tl.int32)
        rates = 1 / tl.load(Divisor), decay, step_size, root_factor, first_rate, second_rate, epsilon, dither
        # Only whole, aligned blocks are loaded 16 bytes at a time.
        low_bits = addresses[0] | addresses[1] | addresses[2] | addresses[3] | addresses[4]
        if (first + BLOCK <= size) & (low_bits % 16 == 0):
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
    return to_device(owners, device), np.stack([sizes, counts.cumsum() - counts], 1)


def update(
    tensors: Sequence[Sequence[Tensor]], steps: Tensor, group: dict[str, Any], divisor: Tensor, is_finite: Tensor
) -> None:
    """As `torch_impl.update`, for contiguous tensors of one dtype. A float32 weight has no remainder."""
    first, (beta1, beta2) = tensors[0][0], group["betas"]
    owners, extents = _blocks(tuple(parts[0].numel() for parts in tensors), first.device)
    addresses = [[part.data_ptr() for part in (*parts[:4], parts[-1])] for parts in tensors]
    _update[(len(owners),)](
        owners, to_device(np.hstack([addresses, extents]), first.device), torch_impl.step_constants(steps, group),
        divisor, is_finite, float(group["lr"]), float(group["lr"] * group["weight_decay"]),
        1.0 - beta1, 1.0 - beta2, float(group["eps"]), _DTYPES[first.dtype], _BLOCK, num_warps=8,
    )  # fmt: skip
