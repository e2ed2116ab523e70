"""Lets layers that run the model's own code keep their activations, if the GPU has room for them.

Nothing can count what such code takes, so each micro-batch measures it. The first layer of each kind is recomputed, and
the bytes that its forward allocates are added up, whether or not it frees them again. A later layer of that kind has
the same shapes, so it can neither keep nor need more than that sum.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from dist_pref.backends.traits import Traits
from dist_pref.models.fuse import budget
from dist_pref.models.layers import checkpointed, decoder_layers

# To recompute a layer and run its backward takes at most this many times what its forward allocates. Backward has one
# gradient for each activation, and about as many temporary tensors.
_WORKING = 3


class _Measured(NamedTuple):
    """The bytes of one checkpointed forward."""

    allocated: int
    retained: int  # its output, and whatever else outlives it, such as autocast's copies of the weights


def can_measure(device: torch.device) -> bool:
    return device.type == "cuda"


class UnfusedBudget:
    def __init__(
        self,
        model: PreTrainedModel,
        traits: Traits,
        device: torch.device,
        reserve: budget.Reserve,
        tower: PreTrainedModel | None = None,
    ) -> None:
        """The budget is for the decoder's layers, or else for those of a vision `tower` that feeds fused layers.

        Any other layers are recomputed, since a pass may call them several times, with inputs of other sizes.
        """

        def gradient_bytes(module: nn.Module) -> float:
            trained = (each for each in module.parameters() if each.requires_grad)
            return sum(each.numel() * traits.trained_bytes(each.itemsize).gradient for each in trained)

        self._device, self._reserve, self.is_for_tower = device, reserve, tower is not None
        layers = decoder_layers(tower or model.get_decoder())
        self._gradient_bytes = list(map(gradient_bytes, layers))
        # FSDP2 may leave the layers gathered, and their gradients whole, as the pass goes on.
        self._fixed_bytes = (traits.options.gather_memory_gib or 0) * budget.GIB
        if tower:  # its activations outlive the backward of all that follows it
            self._fixed_bytes += gradient_bytes(model) - sum(self._gradient_bytes)
        config = tower.config if tower else model.config.get_text_config(decoder=True)
        types = dict(enumerate(getattr(config, "layer_types", None) or ()))
        numbers: dict[tuple[object, ...], int] = {}
        self._kinds = list[int]()
        for index, layer in enumerate(layers):
            kind = type(layer), types.get(index), *((each.shape, each.requires_grad) for each in layer.parameters())
            self._kinds.append(numbers.setdefault(kind, len(numbers)))
        self._kind_count = len(numbers)
        # For `checkpoint_layers`.
        self.wrappers = {layer: partial(self._run, index) for index, layer in enumerate(layers)}
        # These describe the micro-batch whose forward is running, if there is one.
        self._tokens = self._held_bytes = 0
        self._measured: dict[int, _Measured] = {}
        self._limit: float | None = None

    @contextmanager
    def micro_batch(self, tokens: int, held_bytes: int) -> Iterator[None]:
        """Layers keep activations only within this context. `held_bytes` are needed, although they are free now."""
        self._tokens, self._held_bytes, self._measured, self._limit = tokens, held_bytes, {}, None
        try:
            yield
        finally:
            self._tokens = 0

    def _run(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        recomputed, kind = partial(checkpointed, False, forward, *args, **kwargs), self._kinds[index]
        if not self._tokens:
            return recomputed()
        if kind in self._measured:
            return forward(*args, **kwargs) if self._has_room(index) else recomputed()
        before = _counters(self._device)
        output = recomputed()
        allocated, retained = (now - then for now, then in zip(_counters(self._device), before, strict=True))
        self._measured[kind] = _Measured(allocated, max(retained, 0))
        return output

    def _has_room(self, index: int) -> bool:
        """Whether this layer's activations fit beside all that the later layers and the head need if they keep none."""
        measured = self._measured
        if len(measured) < self._kind_count:  # a later layer may need any amount
            return False
        if self._limit is None:
            usable, allowed = budget.usable_bytes(self._device)
            working = _WORKING * max(each.allocated for each in measured.values())
            reserve = self._reserve.bytes(self._tokens, working / self._tokens, allowed)
            self._limit = usable - self._held_bytes - self._fixed_bytes - reserve
        later = sum(measured[kind].retained for kind in self._kinds[index + 1 :]) + sum(self._gradient_bytes[index:])
        return budget.taken_bytes(self._device) + measured[self._kinds[index]].allocated + later <= self._limit


def _counters(device: torch.device) -> tuple[int, int]:
    """Returns the bytes that torch has ever allocated, and those that are allocated now."""
    counters = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return counters["allocated"], counters["current"]
