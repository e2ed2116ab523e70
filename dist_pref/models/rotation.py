"""Runs the usual RoPE on queries and keys as one kernel in place of ten.

Attention modules call a function of their file for it, which is swapped only while one of this model's runs.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dist_pref.kernels.elementwise import rotate

_FUNCTION = "apply_rotary_pos_emb"
Rotation = Callable[..., tuple[Tensor, Tensor]]


def fuse_rotations(model: nn.Module) -> None:
    is_usual = functools.cache(_is_usual)
    for module in model.modules():
        code = inspect.unwrap(type(module).forward)
        if inspect.isfunction(code) and _FUNCTION in code.__code__.co_names:
            own: Any = code.__globals__.get(_FUNCTION)
            if is_usual(own):
                fused = functools.partial(_fused, own)
                module.forward = functools.partial(_with_swap, code, own, fused, module.forward)


@torch.enable_grad()
def _is_usual(own: Rotation) -> bool:
    """Compares values and gradients."""
    drawn = torch.randn(6, 2, 3, 5, 512, generator=torch.Generator().manual_seed(0))
    query, key, cos, sin, *upstream = drawn
    arguments = query.requires_grad_(), key.requires_grad_(), cos[:, 0], sin[:, 0]

    def with_gradients(function: Rotation) -> Tensor:
        turned = function(*arguments)
        return torch.stack([*turned, *torch.autograd.grad(turned, (query, key), upstream)])

    try:
        return torch.allclose(with_gradients(own), with_gradients(rotate), 1e-5, 1e-5)
    except Exception:  # the model's own code, which takes other arguments
        return False


def _with_swap(
    code: Any, own: Rotation, fused: Rotation, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    code.__globals__[_FUNCTION] = fused
    try:
        return forward(*args, **kwargs)
    finally:
        code.__globals__[_FUNCTION] = own


def _fused(own: Rotation, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return rotate(*args) if len(args) == 4 and not kwargs and _turns_whole_heads(*args) else own(*args, **kwargs)


def _turns_whole_heads(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    batch, _, *rest = query.shape
    return (
        len(rest) == 2
        and key.shape == (batch, key.shape[1], *rest)
        and sin.shape == cos.shape in ((1, *rest), (batch, *rest))
        and not (rest[1] % 2 or cos.requires_grad or sin.requires_grad)
    )
