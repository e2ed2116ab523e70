"""Takes rounding out of the probes' comparisons, so that their limits can be tight and no result depends on luck."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dist_pref.models.layers import decoder_layers
from dist_pref.parallel.wrappers import replaced_forward

_SELECTIONS = {torch.topk, Tensor.topk, torch.max, Tensor.max, torch.argmax, Tensor.argmax}


class _FirstExperts(TorchFunctionMode):
    """Makes `topk`, `max` and `argmax` select the first scores that are not masked out, instead of the largest."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function not in _SELECTIONS or not args or not args[0].is_floating_point():
            return result
        scores, has_values = args[0], isinstance(result, tuple)
        if not has_values and (result.is_floating_point() or not result.ndim):  # a plain maximum
            return result
        order = -torch.arange(scores.shape[-1], dtype=torch.float32, device=scores.device)
        first = function(order.where(scores != -torch.inf, -torch.inf), *args[1:], **kwargs)
        if not has_values:
            return first
        # The selection is not among one token's experts.
        if first.indices.shape[: scores.ndim - 1] != scores.shape[:-1]:
            return result
        values = scores.gather(-1, first.indices.reshape(*scores.shape[:-1], -1)).view(first.indices.shape)
        return type(result)((values, first.indices))


@contextmanager
def fixed_routing(model: nn.Module) -> Iterator[None]:
    """Sends every token to the same experts. Otherwise rounding may flip a near tie, and change the logits entirely.

    The routing weights still depend on the token, but the shapes of the experts' matmuls do not.
    """
    with ExitStack() as stack:
        for module in model.modules():
            if "experts" in dict(module.named_children()) or type(module).__name__.endswith(("Router", "Gating")):
                stack.enter_context(replaced_forward(module, partial(_within, _FirstExperts, module.forward)))
        yield


@contextmanager
def computing_in_float32(model: nn.Module) -> Iterator[None]:
    """Runs an unwrapped model in float32. Its layers are upcast one at a time, to bound the memory."""
    layers = decoder_layers(model)
    in_layers = {id(tensor) for layer in layers for tensor in _tensors(layer)}
    with ExitStack() as stack:
        stack.enter_context(_upcast(tensor for tensor in _tensors(model) if id(tensor) not in in_layers))
        for layer in layers:
            upcast = partial(_upcast, _tensors(layer))
            stack.enter_context(replaced_forward(layer, partial(_within, upcast, layer.forward)))
        yield


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


@contextmanager
def _upcast(tensors: Iterable[Tensor]) -> Iterator[None]:
    narrow = [(tensor, tensor.data) for tensor in tensors if tensor.dtype in (torch.bfloat16, torch.float16)]
    try:
        for tensor, values in narrow:
            tensor.data = values.float()
        yield
    finally:
        for tensor, values in narrow:
            tensor.data = values


def _within(context: Callable[[], Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with context():
        return forward(*args, **kwargs)
