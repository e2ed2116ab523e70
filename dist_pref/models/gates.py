"""Runs the activation and the product of a gated MLP as one kernel. Its linear layers are still called."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dist_pref.kernels.elementwise import gate
from dist_pref.kernels.torch_layers import ACTIVATIONS
from dist_pref.parallel.redirect import replaced_forward

_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class _Term:
    """Stands in for a tensor, and spells out what is done to it. Anything but a product of two raises."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __mul__(self, other: "_Term") -> "_Term":
        return _Term(f"{self.text} * {other.text}")


def fuse_gates(model: nn.Module) -> None:
    for mlp in model.modules():
        if (
            mlp._modules.keys() == _PARTS
            and _is_gated(mlp)
            and (activation := activation_of(mlp.get_submodule("act_fn")))
        ):
            mlp.forward = partial(_fused, mlp, activation, mlp.forward)


def _is_gated(mlp: Any) -> bool:
    with ExitStack() as stack:
        stack.callback(setattr, mlp, "training", mlp.training)
        mlp.training = True  # so that policy and reference are judged alike
        for name, part in mlp.named_children():
            stack.enter_context(replaced_forward(part, lambda term, name=name: _Term(f"{name}({term.text})")))
        try:
            return mlp.forward(_Term("x")).text == "down_proj(act_fn(gate_proj(x)) * up_proj(x))"
        except Exception:  # the model's own code, doing something else
            return False


def activation_of(module: nn.Module) -> str | None:
    if module.state_dict():
        return None
    sizes = torch.logspace(-3, 5, 200, dtype=torch.float64)
    values = torch.cat([-sizes, sizes])
    own = module(values.clone())
    return next((name for name, known in ACTIVATIONS.items() if torch.allclose(own, known(values), 1e-7, 1e-9)), None)


def _fused(mlp: Any, activation: str, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1 or kwargs:
        return forward(*args, **kwargs)
    return mlp.down_proj(gate(mlp.gate_proj(*args), mlp.up_proj(*args), activation))
