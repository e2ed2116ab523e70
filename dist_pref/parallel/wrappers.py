"""Gives access to a model's weights under DDP, FSDP or DeepSpeed, and refuses uses that bypass the wrapper."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_pref import private
from dist_pref.errors import UsageError

T = TypeVar("T")

# FSDP2 is not here, since it hooks the module itself and wraps nothing.
_WRAPPERS = (
    "torch.nn.parallel.DistributedDataParallel",
    "torch.distributed.fsdp.FullyShardedDataParallel",
    "deepspeed.DeepSpeedEngine",
)
_REFUSALS = {
    "torch.nn.DataParallel": "nn.DataParallel copies the module for each call; use DistributedDataParallel",
    private.COMPILED_MODULE: (
        "a compiled module runs the forward that it traced; compile the layers, not the whole model"
    ),
    "deepspeed.PipelineEngine": "a pipeline has no single forward; use ZeRO without pipeline stages",
}

is_redirecting: ContextVar[bool] = ContextVar("is_redirecting", default=False)
# The parameters that `gather_parameters` holds gathered. Its contexts may nest, and DeepSpeed cannot gather one twice.
_gathered_ids: set[int] = set()
_FIX = "Run the backbone and the loss inside dist_pref.redirect_forward(model, fn), and look the weight up within fn"


def redirect_forward(model: nn.Module, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run `fn(*args, **kwargs)` in place of the forward of the module that `model` wraps, and return its result.

    `model` is a DDP or FSDP wrapper, a module under FSDP2, a DeepSpeed engine, or a plain module. Its hooks run around
    `fn`: they gather the weights that `fn` looks up, and reduce the gradients of the tensors that it returns. They
    also treat the arguments as a forward's, and so may move them or cast them to 16 bits.
    """
    inner = unwrap(model)
    own_forward = inner.forward

    def forward(_: None, /, *args: Any, **kwargs: Any) -> T:
        token = is_redirecting.set(True)
        try:
            with replaced_forward(inner, own_forward):  # `fn` may call the module
                return fn(*args, **kwargs)
        finally:
            is_redirecting.reset(token)

    with replaced_forward(inner, forward):
        return model(None, *args, **kwargs)  # DDP fails on a call without arguments, hence the None


def unwrap(model: nn.Module) -> nn.Module:
    """Returns the module inside any DDP, FSDP1 or DeepSpeed wrappers."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"redirect_forward takes the wrapped model first, but got a {type(model).__name__}.")
    for kind, reason in _REFUSALS.items():
        if private.is_instance(model, kind):
            raise UsageError(f"Cannot redirect this model's forward: {reason}.")
    wrapper: Any = model
    return unwrap(wrapper.module) if any(private.is_instance(model, kind) for kind in _WRAPPERS) else model


def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    return replaced(module, "forward", forward)


@contextmanager
def replaced(module: object, name: str, value: object) -> Iterator[None]:
    """Within this context, the attribute `name` of this one object is `value`."""
    previous = vars(module).get(name)
    vars(module)[name] = value
    try:
        yield
    finally:
        if previous is None:
            del vars(module)[name]
        else:
            vars(module)[name] = previous


def is_partitioned(parameter: Tensor) -> bool:
    return private.is_zero3(parameter) and parameter.numel() == 0


@contextmanager
def gather_parameters(*params: Tensor | None) -> Iterator[None]:
    """A context in which ZeRO-3-partitioned parameters are whole, to be read. Every rank must enter it.

    Any other tensor, and None, is left alone. Around a trained head that is not tied to the embedding, keep it open
    through backward.
    """
    if strays := [param for param in params if param is not None and not isinstance(param, Tensor)]:
        raise UsageError(
            f"gather_parameters takes tensors, but got a {type(strays[0]).__name__}; "
            "write gather_parameters(head.weight, head.bias) or gather_parameters(*module.parameters())."
        )
    wanted = {id(param): param for param in params if param is not None and private.is_zero3(param)}
    wanted = {key: param for key, param in wanted.items() if key not in _gathered_ids}
    if is_redirecting.get():
        # Inside `redirect_forward`, ZeRO-3 gathers a parameter when it is looked up, and must release it itself.
        if any(map(is_partitioned, wanted.values())):
            raise UsageError("Inside redirect_forward, look the parameter up within the function, as in head.weight.")
        wanted = {}
    if not wanted:
        yield
        return

    import deepspeed

    _gathered_ids.update(wanted)
    try:
        with deepspeed.zero.GatheredParameters(list(wanted.values())):
            for param in wanted.values():
                if param.requires_grad and "_dist_pref_explains_late_gradient" not in vars(param):
                    hook = partial(_need_whole, weakref.ref(param))
                    vars(param)["_dist_pref_explains_late_gradient"] = param.register_hook(hook)
            yield
    finally:
        _gathered_ids.difference_update(wanted)


def _need_whole(reference: "weakref.ref[Tensor]", gradient: Tensor) -> None:
    parameter = reference()
    if parameter is not None and is_partitioned(parameter):
        raise UsageError(
            "A gradient arrived for a parameter that ZeRO-3 has partitioned again. "
            "Call backward inside the gather_parameters block, or use redirect_forward."
        )


def check_reachable(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Raises `UsageError` if the head is still sharded, or if DDP would not reduce its gradients."""
    if not dist.is_available() or not dist.is_initialized():
        return
    if is_partitioned(weight) or (bias is not None and is_partitioned(bias)):
        raise UsageError(
            f"The head is partitioned by ZeRO-3. {_FIX}; or use dist_pref.gather_parameters(weight, bias)."
        )
    if private.is_instance(weight, "torch.distributed.tensor.DTensor") or weight.ndim == 1:
        raise UsageError(
            f"The head is sharded by FSDP. {_FIX}. If the head is an FSDP unit of its own, "
            "put the loss in a second redirect_forward, on the head."
        )
    is_training = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    if is_training and isinstance(weight, nn.Parameter) and dist.get_world_size() > 1 and _is_behind_idle_ddp(weight):
        raise UsageError(
            f"The model's DDP wrapper was never called, so each rank would keep its own gradients. {_FIX}."
        )


def _is_behind_idle_ddp(weight: nn.Parameter) -> bool:
    """Whether a DDP wrapper that was never called holds the weight. DDP marks no weight, so this searches for it."""
    if "_dist_pref_is_past_ddp_check" in vars(weight):
        return False
    wrappers = (thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel))
    have_run = [
        has_run
        for ddp in wrappers
        if (has_run := private.ddp_has_run(ddp)) is not None and any(p is weight for p in ddp.parameters())
    ]
    if have_run and not any(have_run):
        return True
    vars(weight)["_dist_pref_is_past_ddp_check"] = True
    return False
