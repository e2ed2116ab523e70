"""Stores a float32 master weight in four bytes: the bfloat16 weight that forwards use, and a 16-bit remainder.

A bfloat16 weight of 0.02 cannot move by less than 1e-4, so by itself it would lose an update of 1e-6. The remainder is
an integer: how many float32 values lie between the weight and its master. A floating-point remainder would be coarsest
just after the weight has moved to its neighbour, and its errors would send many weights back.

The integer is stored as a sign and a magnitude in a bfloat16 tensor, since torch casts an optimizer's state to its
weight's dtype. Its last two bits are dropped, so that it never has the bits of a NaN, which a copy may change.
"""

import torch
from torch import Tensor

from dist_pref.kernels.rounding import shift_

DROPPED_BITS = 2
_TO_NEAREST = 0x8000


def offsets(remainder: Tensor) -> Tensor:
    """Decodes the remainder: the int32 to add to a weight's float32 bits to get its master's bits."""
    bits = remainder.view(torch.int16).int()
    return torch.where(bits < 0, -(bits & 0x7FFF), bits) << DROPPED_BITS


def joined(weight: Tensor, offsets: Tensor) -> Tensor:
    """Returns the float32 master."""
    return (weight.float().view(torch.int32) + offsets).view(torch.float32)


def split(master: Tensor, phase: int, dither: Tensor | int = _TO_NEAREST) -> tuple[Tensor, Tensor]:
    """Returns the weight and the remainder. `dither`, from 0 to 2**16, decides how the dropped bits round."""
    bits = (master.contiguous().view(torch.int32) + (dither >> (16 - DROPPED_BITS))) >> DROPPED_BITS << DROPPED_BITS
    weight = shift_(bits.view(torch.float32).clone(), phase, torch.bfloat16).bfloat16()
    count = (bits - weight.float().view(torch.int32)) >> DROPPED_BITS
    return weight, torch.where(count < 0, -count - 0x8000, count).short().view(torch.bfloat16)


def from_format_3(weight: Tensor, remainder: Tensor, phase: int) -> tuple[Tensor, Tensor]:
    """Converts from checkpoint format 3, whose weight was rounded to nearest, and whose master was the sum of both."""
    return split(weight.float() + remainder, phase)
