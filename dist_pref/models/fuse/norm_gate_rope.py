"""Speeds up the RMS norms, gated MLPs and RoPE of any model, each only if a check shows it to be the usual form.

Every module that has weights is still called, so this works under any backend. No check reads a weight's values.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from dist_pref.common.forwards import globals_of_forward, replace_globals_of_forward, wrap_forward
from dist_pref.kernels.choices import UNPLANNED, KernelChoices
from dist_pref.kernels.layer.elementwise import gate, rotate
from dist_pref.kernels.layer.torch_impl import ACTIVATIONS
from dist_pref.parallel.wrappers import replaced_forward

# Small inputs reveal a norm's epsilon, and large ones a clamp.
_PROBED_SIZES = (1e-5, 1e-3, 1.0, 1e4)
_MLP_CHILDREN = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_ROPE_FUNCTION = "apply_rotary_pos_emb"

Rope = Callable[..., tuple[Tensor, Tensor]]


class FusedParts(NamedTuple):
    """The modules that passed their checks, by name."""

    norms: Mapping[str, float]  # each norm's epsilon
    gates: Mapping[str, str]  # each MLP's activation
    ropes: tuple[str, ...]  # attention modules


def find_parts(model: nn.Module, device: torch.device) -> FusedParts:
    modules, is_usual = dict(model.named_modules()), functools.cache(_is_usual_rope)
    return FusedParts(
        {name: epsilon for name, each in modules.items() if (epsilon := _plain_norm_epsilon(each, device)) is not None},
        {name: activation for name, each in modules.items() if (activation := _gate_activation(each))},
        tuple(name for name, each in modules.items() if (own := _rope_of(each)) and is_usual(own)),
    )


def fuse_parts(model: nn.Module, parts: FusedParts, kernels: KernelChoices = UNPLANNED) -> None:
    for name, epsilon in parts.norms.items():
        norm = model.get_submodule(name)
        wrap_forward(norm, _fused_norm, norm, epsilon)
    for name, activation in parts.gates.items():
        mlp = model.get_submodule(name)
        wrap_forward(mlp, _fused_gate, mlp, activation, kernels)
    for attention in map(model.get_submodule, parts.ropes):
        fused = functools.partial(_fused_rope, _rope_of(attention), kernels)
        replace_globals_of_forward(attention, {_ROPE_FUNCTION: fused})


def _plain_norm_epsilon(norm: Any, device: torch.device) -> float | None:
    epsilon = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if not isinstance(epsilon, float) or not type(norm).__name__.endswith(("RMSNorm", "T5LayerNorm")):
        return None
    has_one_vector = list(norm.state_dict(keep_vars=True)) == ["weight"] and norm.weight.dim() == 1
    return epsilon if has_one_vector and _equals_rms_norm(norm, epsilon, device) else None


@torch.enable_grad()
def _equals_rms_norm(norm: Any, epsilon: float, device: torch.device) -> bool:
    """Compares values and gradients. Gemma's norm, which scales by one plus its weight, fails."""
    drawn = torch.randn(3, 2, len(_PROBED_SIZES), len(norm.weight), generator=torch.Generator().manual_seed(0))
    states, upstream, weights = drawn.to(device)
    sizes = torch.tensor(_PROBED_SIZES, device=device)[:, None]
    states, weight = states.requires_grad_(), weights[0, 0].requires_grad_()

    def with_gradients(output: Tensor) -> list[Tensor]:
        return [output, *torch.autograd.grad(output, (states, weight), upstream)]

    try:
        own = with_gradients(functional_call(norm, {"weight": weight}, states * sizes))
        narrow = functional_call(norm, {"weight": weight.bfloat16()}, states.bfloat16())
    except (TypeError, ValueError, RuntimeError):  # it needs a gate, or another shape
        return False
    ours = with_gradients(_rms_norm(states * sizes, weight, epsilon))
    return narrow.dtype == torch.bfloat16 and all(
        one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-4)
        for one, other in zip(ours, own, strict=True)
    )


def _fused_norm(norm: Any, epsilon: float, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1 or kwargs or args[0].dtype != norm.weight.dtype:  # torch's kernel takes one dtype
        return forward(*args, **kwargs)
    return _rms_norm(args[0], norm.weight, epsilon)


def _rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    with torch.autocast(states.device.type, enabled=False):  # under autocast, `rms_norm` returns float32
        return nn.functional.rms_norm(states, weight.shape, weight, epsilon)


class _Symbol:
    """A placeholder for a tensor, which records what is done to it. Any operator but `*` raises an error."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __mul__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol(f"{self.text} * {other.text}")


def _gate_activation(mlp: Any) -> str | None:
    if dict(mlp.named_children()).keys() != _MLP_CHILDREN:
        return None
    with ExitStack() as stack:
        stack.callback(setattr, mlp, "training", mlp.training)
        mlp.training = True  # so that policy and reference get the same answer
        for name, child in mlp.named_children():
            stack.enter_context(replaced_forward(child, lambda symbol, name=name: _Symbol(f"{name}({symbol.text})")))
        try:
            is_glu = mlp.forward(_Symbol("x")).text == "down_proj(act_fn(gate_proj(x)) * up_proj(x))"
        except Exception:  # the model's own forward does something else
            return None
    return activation_of(mlp.act_fn) if is_glu else None


def activation_of(module: nn.Module) -> str | None:
    """The name in `ACTIVATIONS` of the function that `module` computes."""
    if module.state_dict():
        return None
    sizes = torch.logspace(-3, 5, 200, dtype=torch.float64)
    values = torch.cat([-sizes, sizes])
    own = module(values.clone())
    return next((name for name, known in ACTIVATIONS.items() if torch.allclose(own, known(values), 1e-7, 1e-9)), None)


def _fused_gate(
    mlp: Any, activation: str, kernels: KernelChoices, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    if len(args) != 1 or kwargs:
        return forward(*args, **kwargs)
    return mlp.down_proj(gate(mlp.gate_proj(*args), mlp.up_proj(*args), activation, kernels))


def _rope_of(module: nn.Module) -> Any:
    """The RoPE function that the module's forward calls, if it calls one and nothing has replaced that forward."""
    return globals_of_forward(module).get(_ROPE_FUNCTION)


@torch.enable_grad()
def _is_usual_rope(own: Rope) -> bool:
    """Compares values and gradients."""
    query, key, cos, sin, *upstream = torch.randn(6, 2, 3, 5, 512, generator=torch.Generator().manual_seed(0))
    arguments = query.requires_grad_(), key.requires_grad_(), cos[:, 0], sin[:, 0]

    def with_gradients(function: Rope) -> Tensor:
        rotated = function(*arguments)
        return torch.stack([*rotated, *torch.autograd.grad(rotated, (query, key), upstream)])

    try:
        return torch.allclose(with_gradients(own), with_gradients(rotate), 1e-5, 1e-5)
    except Exception:  # the model's own function takes other arguments
        return False


def _fused_rope(own: Rope, kernels: KernelChoices, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    if len(args) != 4 or kwargs or not _rotates_whole_heads(*args):
        return own(*args, **kwargs)
    return rotate(*args, kernels)


def _rotates_whole_heads(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    batch, _, *rest = query.shape
    return (
        len(rest) == 2
        and key.shape == (batch, key.shape[1], *rest)
        and sin.shape == cos.shape in ((1, *rest), (batch, *rest))
        and not (rest[1] % 2 or cos.requires_grad or sin.requires_grad)
    )
