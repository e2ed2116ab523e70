"""Runs a model's hand-written RMS norms as torch's own, which on a GPU is one kernel in place of eight."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

# Small states show epsilon, and large ones a clamp.
_PROBED_SIZES = (1e-5, 1e-3, 1.0, 1e4)


def fuse_norms(model: nn.Module, device: torch.device) -> None:
    """Only those that are seen to be plain. The model's weights are not read, so it may have none yet."""
    for norm in model.modules():
        epsilon = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        if isinstance(epsilon, float) and _has_only_a_gain(norm) and _is_plain(norm, epsilon, device):
            norm.forward = functools.partial(_fused, norm, epsilon, norm.forward)


def _has_only_a_gain(norm: nn.Module) -> bool:
    tensors = norm.state_dict(keep_vars=True)
    is_named = type(norm).__name__.endswith(("RMSNorm", "T5LayerNorm"))
    return is_named and list(tensors) == ["weight"] and tensors["weight"].dim() == 1


@torch.enable_grad()
def _is_plain(norm: Any, epsilon: float, device: torch.device) -> bool:
    """Compares values and gradients, on the device that will run it."""
    drawn = torch.randn(3, 2, len(_PROBED_SIZES), len(norm.weight), generator=torch.Generator().manual_seed(0))
    states, upstream, gains = drawn.to(device)
    sizes = torch.tensor(_PROBED_SIZES, device=device)[:, None]
    states, gain = states.requires_grad_(), gains[0, 0].requires_grad_()

    def with_gradients(output: Tensor) -> list[Tensor]:
        return [output, *torch.autograd.grad(output, (states, gain), upstream)]

    try:
        own = with_gradients(functional_call(norm, {"weight": gain}, states * sizes))
        narrow = functional_call(norm, {"weight": gain.bfloat16()}, states.bfloat16())
    except (TypeError, ValueError, RuntimeError):  # it needs a gate, or another shape
        return False
    ours = with_gradients(_rms_norm(states * sizes, gain, epsilon))
    return narrow.dtype == torch.bfloat16 and all(
        one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-4)
        for one, other in zip(ours, own, strict=True)
    )


def _fused(norm: Any, epsilon: float, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    # Torch's kernel takes one dtype.
    if len(args) != 1 or kwargs or args[0].dtype != norm.weight.dtype:
        return forward(*args, **kwargs)
    return _rms_norm(args[0], norm.weight, epsilon)


def _rms_norm(states: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    with torch.autocast(states.device.type, enabled=False):  # or it would return float32
        return nn.functional.rms_norm(states, gain.shape, gain, epsilon)
