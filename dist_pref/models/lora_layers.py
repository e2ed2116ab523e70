"""Runs plain LoRA layers without peft's casts, scalings and sums, which take half as long as the frozen products."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from dist_pref.kernels.devices import product_dtype
from dist_pref.kernels.lora import adapted_linear


def fuse_adapters(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        for module in layer.modules():
            if type(module) is lora.Linear and not module.lora_variant:
                module.forward = partial(_fused, module, module.forward)


def _fused(layer: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    names = layer.active_adapters
    if len(args) != 1 or kwargs or len(names) != 1 or names[0] not in layer.r or layer.disable_adapters or layer.merged:
        return forward(*args, **kwargs)
    (states,), (name,) = args, names
    base, down, up, dropout = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if not all(map(_is_only_its_weights, (base, down, up))) or (dropout.training and getattr(dropout, "p", 0)):
        return forward(states)
    weight, bias = base.weight, base.bias
    has_one_dtype = torch.is_autocast_enabled(states.device.type) or states.dtype == down.weight.dtype
    if not has_one_dtype or weight.requires_grad or (bias is not None and bias.requires_grad) or up.bias is not None:
        return forward(states)
    return adapted_linear(states.to(product_dtype(states)), weight, bias, down.weight, up.weight, layer.scaling[name])


def _is_only_its_weights(module: nn.Module) -> bool:
    """Otherwise it must be called: ZeRO-3 gathers a module in its hooks, and FSDP1 wraps it."""
    return type(module) is nn.Linear and not (module._forward_pre_hooks or module._forward_hooks)
