"""Supports experts that are separate modules. Ranks call different experts, but must make the same collectives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dist_pref.common.forwards import wrap_forward


def blocks_of_separate_experts(model: nn.Module) -> list[nn.Module]:
    """Returns the blocks whose experts are separate modules. Most models stack all experts in one weight instead."""
    containers = (nn.ModuleList, nn.ModuleDict)
    return [
        module for module in model.modules() if isinstance(dict(module.named_children()).get("experts"), containers)
    ]


def give_every_expert_a_gradient(block: nn.Module) -> None:
    """Backends reduce gradients as they appear, so every rank must produce all the gradients, in the same order."""
    wrap_forward(block, _touching, block)


def _touching(block: nn.Module, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    trained = (parameter for parameter in block.parameters() if parameter.requires_grad)
    return forward(_Touch.apply(hidden, *trained), *args, **kwargs)


class _Touch(torch.autograd.Function):
    """The identity. Its backward runs last in the block, and adds zeros to each weight's gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.kinds = [(weight.shape, weight.dtype) for weight in weights]
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.kinds)
