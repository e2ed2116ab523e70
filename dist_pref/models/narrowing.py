"""Finds float32 tensors that only autocast's linear layers read. Held in 16 bits, they give the same products."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from dist_pref.models.adapters import switched_to
from dist_pref.models.forward import run_model
from dist_pref.models.slicing import Slice
from dist_pref.models.training_mode import decoder_layers

_BLIND_TO_DTYPE = (Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "device")))


@dataclass(frozen=True)
class Narrowable:
    """By their names in the model."""

    norms: Sequence[str] = ()  # for their outputs
    frozen_weights: Sequence[str] = ()


class _Readers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._names: dict[Tensor, str] = {}
        self._multiplied: set[str] = set()
        self._read_otherwise: set[str] = set()

    def watch(self, name: str, tensor: Any) -> None:
        if isinstance(tensor, Tensor):
            self._names[tensor] = name

    def only_multiplied(self) -> list[str]:
        return sorted(self._multiplied - self._read_otherwise)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and tensor in self._names and function not in _BLIND_TO_DTYPE:
                is_product = function is nn.functional.linear and torch.is_autocast_enabled(tensor.device.type)
                (self._multiplied if is_product else self._read_otherwise).add(self._names[tensor])
        return function(*args, **kwargs or {})


@torch.no_grad()
def find_narrowable(model: PreTrainedModel, batch: Slice, dtype: torch.dtype) -> Narrowable:
    """Watches the model's own forward under autocast to `dtype`."""
    in_layers = {part for layer in decoder_layers(model) for part in (*layer.modules(), *layer.parameters())}
    outputs, weights = _Readers(), _Readers()
    for name, parameter in model.named_parameters():
        if parameter in in_layers and parameter.dtype == torch.float32 and not parameter.requires_grad:
            weights.watch(name, parameter)

    with ExitStack() as stack:
        stack.enter_context(torch.autocast(batch.targets.device.type, dtype, cache_enabled=False))
        with weights:
            run_model(model, batch)
        for name, module in model.named_modules():
            if module in in_layers and "Norm" in type(module).__name__:
                stack.enter_context(module.register_forward_hook(partial(_watch_output, outputs, name)))
        # An adapter casts its input to float32, only for autocast to round it again.
        with switched_to(model, None), outputs:
            run_model(model, batch)
    return Narrowable(outputs.only_multiplied(), weights.only_multiplied())


def _watch_output(readers: _Readers, name: str, module: nn.Module, args: Any, output: Any) -> None:
    readers.watch(name, output)
