"""A short causal convolution of each channel by itself, over a packed row."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dist_pref.kernels.choices import UNPLANNED, KernelChoices
from dist_pref.kernels.devices import why_no_triton
from dist_pref.kernels.recurrent.forks import Forks, MixerKind
from dist_pref.kernels.trials import Draw, Trial


def convolve(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    forks: Forks,
    *,
    with_silu: bool,
    choices: KernelChoices = UNPLANNED,
) -> Tensor:
    """sum(states[forks.taps] * weight.T) + bias, for [tokens, channels] and a [channels, width] weight."""
    is_fast = choices.allows(why_plain_convolution, states.device, states.dtype)
    return _convolve(is_fast, states, weight, bias, forks, with_silu)


def why_plain_convolution(device: torch.device, dtype: torch.dtype) -> str | None:
    return why_no_triton(device) or _TRIAL.fault(device, dtype)


def _convolve(
    is_fast: bool, states: Tensor, weight: Tensor, bias: Tensor | None, forks: Forks, with_silu: bool
) -> Tensor:
    if is_fast:
        from dist_pref.kernels.recurrent.conv_triton import Convolution

        return Convolution.apply(states, weight, bias, forks, with_silu)
    padded = functional.pad(states, (0, 0, 1, 0)).float()
    total = 0.0 if bias is None else bias.float()
    for positions, factors in zip(forks.taps.unbind(1), weight.float().unbind(1), strict=True):
        total = total + padded.index_select(0, positions + 1) * factors
    assert isinstance(total, Tensor)
    return (functional.silu(total) if with_silu else total).to(states.dtype)


def _trial_results(is_fast: bool, draw: Draw) -> list[Tensor]:
    forks = Forks.of(np.array([[40, 30, 2, 9], [1, 5, 0, 3]]), MixerKind(160, 4), draw.device)
    states, weight, bias = leaves = [draw(*shape).requires_grad_() for shape in ((90, 192), (160, 4), (160,))]
    output = _convolve(is_fast, states[:, 32:], weight, bias, forks, with_silu=True)
    return [output, *torch.autograd.grad(output, leaves, draw(*output.shape))]


_TRIAL = Trial("Triton's convolution", _trial_results)
