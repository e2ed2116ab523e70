"""Runs a model's hand-written RMS norms as one kernel in place of eight."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from dist_pref.kernels import torch_layers
from dist_pref.kernels.devices import layer_kernels_for, product_dtype

# Small states show epsilon, and large ones a clamp.
_PROBED_SIZES = (1e-5, 1e-3, 1.0, 1e4)


def fuse_norms(model: nn.Module, device: torch.device, feeding_products: Collection[str] = ()) -> None:
    """Only those that are seen to be plain. The model's weights are not read, so it may have none yet.

    Those named in `feeding_products` write the dtype to which autocast would round their output.
    """
    kernel = layer_kernels_for(device).rms_norm
    for name, norm in model.named_modules():
        epsilon = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        if isinstance(epsilon, float) and _has_only_a_gain(norm) and _is_plain(norm, epsilon, device):
            norm.forward = functools.partial(_fused, kernel, norm, epsilon, name in feeding_products, norm.forward)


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
    ours = with_gradients(torch_layers.rms_norm(states * sizes, gain, epsilon, torch.float32))
    return narrow.dtype == torch.bfloat16 and all(
        one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-4)
        for one, other in zip(ours, own, strict=True)
    )


def _fused(
    kernel: Callable[..., Tensor], norm: Any, epsilon: float, narrows: bool, forward: Callable[..., Tensor], /,
    *args: Any, **kwargs: Any,
) -> Tensor:  # fmt: skip
    gain = norm.weight
    # With two dtypes, the families differ in which they return.
    if len(args) != 1 or kwargs or args[0].dtype != gain.dtype or args[0].shape[-1:] != gain.shape:
        return forward(*args, **kwargs)
    return kernel(args[0], gain, epsilon, product_dtype(args[0]) if narrows else gain.dtype)
