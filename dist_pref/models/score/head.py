"""Scores hidden states with a model's output layer, under any adapter on it.

Its modules are called with their forwards replaced, not read, so a wrapper's hooks gather the weights and reduce the
gradients.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from dist_pref import private
from dist_pref.kernels.head.autograd import score_tokens
from dist_pref.kernels.head.types import HeadOptions, TokenScores
from dist_pref.parallel.wrappers import redirect_forward, replaced_forward, unwrap

# From hidden states, a weight and a bias.
Project = Callable[[Tensor, Tensor, Tensor | None], Any]
# They hold or call other modules, and leave the result as it is.
_CONTAINERS = (AuxiliaryTrainingWrapper, nn.ModuleDict, nn.ParameterDict)


@dataclass(frozen=True)
class HeadShape:
    """logits = softcap * tanh((scale * projection[:vocab] + offset) / softcap)"""

    scale: float = 1.0
    softcap: float | None = None
    vocab: int | None = None  # if it is trimmed
    offset: Tensor | None = None

    def describe(self) -> str:
        extras = [f", trimmed to {self.vocab}"] * bool(self.vocab) + [", with an offset"] * (self.offset is not None)
        return f"scale {self.scale:.6g}, soft cap {self.softcap or 'none'}{''.join(extras)}"


def fused_scores(
    head: nn.Module, hidden: Tensor, targets: Tensor, shape: HeadShape, options: HeadOptions
) -> TokenScores:
    options = replace(options, scale=shape.scale, softcap=shape.softcap)

    def project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> TokenScores:
        if shape.vocab:
            weight, bias = weight[: shape.vocab], None if bias is None else bias[: shape.vocab]
        if shape.offset is not None:
            offset = (shape.offset / shape.scale).nan_to_num()
            bias = offset if bias is None else bias + offset
        return score_tokens(hidden, weight, bias, targets, options)

    return call_with(head, hidden, project)


def call_with(head: nn.Module, hidden: Tensor, project: Project) -> Any:
    """Call `head` with `project` in place of its matmul."""
    with ExitStack() as stack:
        for module in head.modules():
            if forward := _FORWARDS.get(type(module).forward):
                stack.enter_context(replaced_forward(module, partial(forward, module, project)))
            if isinstance(module, lora.Linear):  # it calls its own parts
                break
        return head(hidden)


def why_not_linear(head: nn.Module | None) -> str | None:
    """None if all that `head` does is one matmul that `call_with` can replace."""
    if head is None:
        return "it names no output layer"
    for module in head.modules():
        if isinstance(module, lora.Linear) and module.lora_variant:
            return "its output layer has DoRA, or another variant of LoRA"
        is_known = type(module).forward in _FORWARDS or isinstance(module, _CONTAINERS) or unwrap(module) is not module
        if not is_known and next(module.parameters(), None) is not None:
            return f"its output layer holds a {type(module).__name__}, not only a plain linear layer"
    return None


def _linear(layer: Any, project: Project, hidden: Tensor) -> Any:
    return project(hidden, layer.weight, layer.bias)


def _trainable_tokens(layer: Any, project: Project, hidden: Tensor) -> Any:
    adapters = [] if layer.disable_adapters else layer.active_adapters
    return project(hidden, layer.get_merged_weights(adapters), layer.base_layer.bias)


def _lora(layer: Any, project: Project, hidden: Tensor) -> Any:
    """W h + s B A h = [W, B] [h, s A h]: one matmul, a little wider."""
    is_off = layer.disable_adapters or layer.merged
    names = [name for name in layer.active_adapters if name in layer.lora_A and not is_off]

    def widen(names: list[str], states: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if not names:
            return project(states, weight, bias)
        down, up, scale = layer.lora_A[names[0]], layer.lora_B[names[0]], layer.scaling[names[0]]

        def with_up(low: Tensor) -> Any:
            # Zero columns keep the rows aligned for the fast kernel.
            wide_states, wide_weight = (
                torch.cat([left, nn.functional.pad(right.to(left.dtype), (0, -low.shape[1] % 8))], 1)
                for left, right in ((states, scale * low), (weight, up.weight))
            )
            own_bias = None if up.bias is None else scale * up.bias
            both = own_bias if bias is None else bias if own_bias is None else bias + own_bias
            return widen(names[1:], wide_states, wide_weight, both)

        dropped = layer.lora_dropout[names[0]](states[:, : hidden.shape[1]])
        return redirect_forward(up, with_up, down(private.cast_lora_input(layer, dropped, down.weight.dtype)))

    return call_with(layer.base_layer, hidden, partial(widen, names))


_FORWARDS: dict[Any, Callable[..., Any]] = {
    nn.Linear.forward: _linear,
    TrainableTokensLayer.forward: _trainable_tokens,
    lora.Linear.forward: _lora,
}
