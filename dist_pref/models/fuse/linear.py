"""Reads a linear layer, with or without plain LoRA, as a `Projection`, which needs none of peft's casts and sums."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from dist_pref.kernels.devices import matmul_dtype
from dist_pref.kernels.layer.linear import Projection, adapted_linear
from dist_pref.models.fuse.guard import FallbackGuard, has_hooks


def is_projection(module: Any) -> bool:
    """Whether its weights determine all that it does: no hook, quantisation, dropout or variant such as DoRA."""
    if has_hooks(module):
        return False
    if type(module) is not lora.Linear:
        return type(module) is nn.Linear
    factors = [*module.lora_A.values(), *module.lora_B.values()]
    return (
        not (module.lora_variant or module.merged or module.disable_adapters)
        and len(module.active_adapters) <= 1
        and all(type(part) is nn.Linear and not has_hooks(part) for part in (module.base_layer, *factors))
        and all(factor.bias is None for factor in factors)
        and not any(dropout.training and getattr(dropout, "p", 0) for dropout in module.lora_dropout.values())
    )


def as_projection(module: Any) -> Projection:
    """With its active adapter, and the weights that a sharding wrapper shows at this moment."""
    if type(module) is nn.Linear:
        return Projection(module.weight, module.bias)
    base = module.base_layer
    for name in module.active_adapters:
        if name in module.r:
            down, up = module.lora_A[name].weight, module.lora_B[name].weight
            return Projection(base.weight, base.bias, down, up, module.scaling[name])
    return Projection(base.weight, base.bias)


def can_fuse_lora(module: nn.Module) -> bool:
    # With a bias, an adapter at zero would not round as the layer does without it.
    return isinstance(module, lora.Linear) and is_projection(module) and module.base_layer.bias is None


def fuse_lora(modules: Iterable[nn.Module], guard: FallbackGuard) -> None:
    for module in modules:
        guard.watch(module.modules())
        module.forward = partial(_fused, module, guard, module.forward)


def _fused(layer: Any, guard: FallbackGuard, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    projection = as_projection(layer)
    is_off = layer.merged or layer.disable_adapters  # also in a forward that is not ours, as in generation
    if len(args) != 1 or kwargs or projection.lora_a is None or is_off or guard.falls_back:
        return forward(*args, **kwargs)
    (states,) = args
    if states.dtype != projection.lora_a.dtype and not torch.is_autocast_enabled(states.device.type):
        return forward(states)  # peft then multiplies in the adapter's dtype
    return adapted_linear(states.to(matmul_dtype(states)), projection)
