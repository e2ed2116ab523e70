"""The one rule that takes float32 weights to 16 bits: each rounds up or down by a threshold of its own.

Pretrained weights are exact bfloat16 values, and a preference update moves them by a small part of the *step* to the
next value. Rounding to nearest would put nearly all of them back. With thresholds spread evenly over the step, a weight
that has moved 2% of the way to its neighbour gets there with a chance of 2%, so the update survives on average.

A threshold depends only on the tensor's name and the element's place in the whole tensor. It never changes, so the rule
adds no noise from step to step, and every rank, sharding, resume and export agrees. A 16-bit value stays as it is.

The rule has two parts: *shift* the value by less than half a step, and round the result to nearest. A shift can be
undone exactly. So training stores its master weights shifted, and any library's ordinary cast then applies the rule. An
element's *phase* is its index in the table of shifts.
"""

import functools
import hashlib
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The shifts repeat after `PERIOD` elements. That is 16 times a prime: the prime keeps a matrix's rows from lining up
# with the period, and the 16 lets a kernel load the shifts in aligned groups.
_ALIGNMENT = 16
PERIOD = _ALIGNMENT * 16381
# How many values of float32 lie in half a step.
_HALF_STEP = {torch.bfloat16: 2**15, torch.float16: 2**12}
# Zero, infinity, NaN and values near them are not shifted. For those, (bits + EXPONENT_BIAS) & EXPONENT_MASK is 0.
EXPONENT_BIAS, EXPONENT_MASK = 0x01000000, 0x7E000000
# What peft or a vision-language model adds to a weight's name. The parts that FSDP adds all start with `_`.
_WRAPPERS = {
    "base_model", "model", "language_model", "base_layer", "original_module", "modules_to_save", "token_adapter",
    "default", "reference",
}  # fmt: skip


class Run(NamedTuple):
    """Consecutive elements of one weight, within a flat tensor that may hold others too."""

    first: int
    size: int
    phase: int  # of the first element

    @property
    def place(self) -> slice:
        return slice(self.first, self.first + self.size)


def rounded(values: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """Rounds the whole weight `name` to `dtype`. For a tied weight, give its first name in `named_parameters`."""
    if values.dtype == dtype or dtype not in _HALF_STEP:
        return values.to(dtype)
    flat, result = values.detach().flatten(), values.new_empty(values.shape, dtype=dtype)
    size = _elements_at_once(values)
    for piece, target in zip(flat.split(size), result.view(-1).split(size), strict=True):
        target.copy_(shift_(piece.to(torch.float32, copy=True), phase_of(name), dtype))
    return result


def follows_the_rule(name: str) -> bool:
    """False for DoRA's magnitudes, which must round to nearest like the norms that they are divided by."""
    return "lora_magnitude_vector" not in name


def for_forward(values: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    return rounded(values, name, dtype) if follows_the_rule(name) else values.to(dtype)


def is_rounding_of(master: Tensor, name: str, weight: Tensor) -> bool:
    """Whether `weight` is `master` rounded by the rule, or to nearest as DeepSpeed does on loading a checkpoint."""
    roundings = rounded(master, name, weight.dtype), master.to(weight.dtype)
    return any(torch.allclose(each, weight, rtol=0, atol=0, equal_nan=True) for each in roundings)


def phase_of(name: str, start: int = 0) -> int:
    """The index into `shifts` for the element of the weight `name` that has the flat index `start`."""
    plain = ".".join(part for part in name.split(".") if part not in _WRAPPERS and not part.startswith("_"))
    return (zlib.crc32(plain.encode()) * _ALIGNMENT + start) % PERIOD


@functools.cache
def shifts(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Two periods of shifts, in units of float32's last bit, spread evenly over the step in a fixed random order."""
    order = np.frombuffer(hashlib.shake_128(b"dist_pref").digest(8 * PERIOD), "<u8").argsort(kind="stable")
    period = np.trunc((2 * order + 1 - PERIOD) * _HALF_STEP[dtype] / PERIOD)
    return torch.from_numpy(np.tile(period, 2).astype(np.int16)).to(device)


def shift_(values: Tensor, phase: int, dtype: torch.dtype, *, undo: bool = False) -> Tensor:
    """Shifts contiguous float32 `values` in place, so that casting them to `dtype` rounds by the rule."""
    own = shifts(dtype, values.device)[phase : phase + min(PERIOD, values.numel())].int()
    pieces = values.detach().view(-1).view(torch.int32).split(_elements_at_once(values))
    scratch = torch.empty_like(pieces[0])  # on the CPU, allocating for each piece costs more than the arithmetic
    for piece in pieces:
        whole_periods = len(piece) // PERIOD * PERIOD
        for bits in (piece[:whole_periods].view(-1, PERIOD), piece[None, whole_periods:]):
            if bits.numel():
                is_shifted = torch.add(bits, EXPONENT_BIAS, out=scratch[: bits.numel()].view_as(bits))
                is_shifted.bitwise_and_(EXPONENT_MASK).clamp_(max=1)
                bits.addcmul_(is_shifted, own[: bits.shape[1]], value=-1 if undo else 1)
    return values


def _elements_at_once(values: Tensor) -> int:
    """A multiple of the period: small on the CPU, to stay in the cache, and large on a GPU, for few launches."""
    return PERIOD * (4 if values.is_cpu else 64)
