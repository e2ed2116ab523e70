"""AdamW and SGD for bfloat16 weights, in plain torch. They compute in float32, and lose no update to rounding.

A bfloat16 weight of 0.02 cannot move by less than 6e-5, so an update of 1e-6 would round away. Each weight therefore
has a remainder, as in Kahan summation: its value is `weight + remainder`, and `weight` is the nearest bfloat16 to that.

Rounding to nearest would still stall the remainder itself, and Adam's second moment, which decays by less than its last
bit a step. So those, and the first moment, are rounded with a dither that is spread evenly over the steps. That is
unbiased like stochastic rounding, but depends on the step's number alone: any sharding or resume gives the same bits.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# In units of the 16 bits that rounding drops: half, and the golden ratio's fraction.
NEAREST, _DITHER_STRIDE = 0x8000, 40503
_ELEMENTS_AT_ONCE = 2**22


def step_constants(steps: Tensor, group: dict[str, Any]) -> Tensor:
    """[tensors, 3], float32: Adam's two bias corrections, and the dither. `steps` counts this step too."""
    steps, (beta1, beta2) = steps.double(), group.get("betas", (0.0, 0.0))  # 1 - beta^step cancels in float32
    return torch.stack([1 - beta1**steps, 1 - beta2**steps, steps * _DITHER_STRIDE % 0x10000], 1).float()


def update(
    tensors: Sequence[Sequence[Tensor]], steps: Tensor, group: dict[str, Any], divisor: Tensor, is_finite: Tensor
) -> None:
    """Each of `tensors` is a weight, its gradient, Adam's two moments unless it is SGD, and its remainder.

    `group` has torch's settings. Gradients are divided by `divisor`, and nothing changes unless `is_finite`.
    """
    for parts, (correction1, correction2, dither) in zip(tensors, step_constants(steps, group), strict=True):
        for stored_weight, stored_gradient, *state in _in_chunks(parts):
            weight, direction = stored_weight.float(), stored_gradient.float() / divisor
            *moments, remainder = (part.float() for part in state)
            if moments:
                moments[0].lerp_(direction, 1 - group["betas"][0])
                moments[1].lerp_(direction.square(), 1 - group["betas"][1])
                direction = moments[0] / correction1 / ((moments[1] / correction2).sqrt() + group["eps"])
            remainder -= group["lr"] * (direction + group["weight_decay"] * (weight + remainder))
            new_weight = _rounded(weight + remainder, NEAREST)
            new_state = (_rounded(part, dither.int()) for part in (*moments, remainder + (weight - new_weight)))
            for stored, new in zip((stored_weight, *state), (new_weight, *new_state), strict=True):
                stored.copy_(torch.where(is_finite, new, stored))


def _in_chunks(parts: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Views of a few rows, which bound the float32 temporaries."""
    chunks = max(1, -(-parts[0].numel() // _ELEMENTS_AT_ONCE))
    return zip(*(torch.atleast_1d(part).chunk(chunks) for part in parts), strict=True)


def _rounded(values: Tensor, offset: Tensor | int) -> Tensor:
    """Float32 values that bfloat16 holds exactly: `offset` is added to the low 16 bits, which are then dropped."""
    return ((values.view(torch.int32) + offset) & -0x10000).view(torch.float32)
