"""AdamW and SGD for bfloat16 weights, in plain torch. They compute in float32, and lose no update to rounding.

Each weight and its remainder together make up a float32 master; see `remainders`.

Rounding to nearest would stall Adam's second moment, which decays by less than its last bit in a step. So the moments
and the master's last bits get a *dither* before they are truncated: an offset that is spread evenly over the steps.
That is unbiased like stochastic rounding, but depends only on the step's number, so any sharding or resume gives the
same bits.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dist_pref.kernels.adamw import remainders
from dist_pref.kernels.rounding import PERIOD, Run

# The golden ratio's fraction, in units of the 16 bits that rounding drops.
_DITHER_STRIDE = 40503
_ELEMENTS_AT_ONCE = 2**22


def step_constants(steps: Tensor, group: dict[str, Any]) -> Tensor:
    """For each tensor, Adam's two bias corrections and the dither: [tensors, 3]. `steps` includes this step."""
    steps, (beta1, beta2) = steps.double(), group.get("betas", (0.0, 0.0))  # 1 - beta^step cancels in float32
    return torch.stack([1 - beta1**steps, 1 - beta2**steps, steps * _DITHER_STRIDE % 0x10000], 1).float()


def update(
    tensors: Sequence[Sequence[Tensor]],
    runs: Sequence[Sequence[Run]],
    steps: Tensor,
    group: dict[str, Any],
    divisor: Tensor,
    is_finite: Tensor,
) -> None:
    """Each entry of `tensors` holds a weight, its gradient, Adam's two moments (none for SGD), and its remainder.

    `group` is torch's parameter group. Gradients are divided by `divisor`, and nothing changes unless `is_finite`.
    """
    for parts, (run,), (correction1, correction2, dither) in zip(
        tensors, runs, step_constants(steps, group), strict=True
    ):
        for phase, (weight, gradient, *state) in _in_chunks(parts, run.phase):
            master, direction = remainders.joined(weight, remainders.offsets(state[-1])), gradient.float() / divisor
            moments = [moment.float() for moment in state[:-1]]
            if moments:
                moments[0].lerp_(direction, 1 - group["betas"][0])
                moments[1].lerp_(direction.square(), 1 - group["betas"][1])
                direction = moments[0] / correction1 / ((moments[1] / correction2).sqrt() + group["eps"])
            master -= group["lr"] * (direction + group["weight_decay"] * master)
            new_weight, remainder = remainders.split(master, phase, dither.int())
            new_state = (*(_truncated(moment, dither.int()) for moment in moments), remainder)
            for stored, new in zip((weight, *state), (new_weight, *new_state), strict=True):
                stored.copy_(torch.where(is_finite, new, stored))


def _in_chunks(parts: Sequence[Tensor], phase: int) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
    """Yields a few rows at a time, to bound the float32 temporaries, with the rounding phase of the first."""
    chunks = max(1, -(-parts[0].numel() // _ELEMENTS_AT_ONCE))
    for views in zip(*(torch.atleast_1d(part).chunk(chunks) for part in parts), strict=True):
        yield phase, views
        phase = (phase + views[0].numel()) % PERIOD


def _truncated(values: Tensor, offset: Tensor) -> Tensor:
    """Rounds to bfloat16 by adding `offset` to the low 16 bits and then dropping those bits."""
    return ((values.view(torch.int32) + offset) & -0x10000).view(torch.float32).bfloat16()
