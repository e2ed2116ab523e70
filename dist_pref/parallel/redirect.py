"""Runs other code in place of a module's forward, so that the hooks around that forward still fire."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import nn

from dist_pref.errors import UsageError

T = TypeVar("T")

# By name, so that neither DeepSpeed nor FSDP need be imported. FSDP2 wraps nothing: it hooks the module itself.
_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine"}
_REFUSALS = {
    "DataParallel": "nn.DataParallel copies the module for each call; use DistributedDataParallel",
    "OptimizedModule": "a compiled module runs the forward that it traced; compile the layers, not the whole model",
    "PipelineEngine": "a pipeline has no single forward; use ZeRO without pipeline stages",
}

is_redirecting: ContextVar[bool] = ContextVar("is_redirecting", default=False)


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
        return model(None, *args, **kwargs)  # DDP cannot move an empty list of arguments


def unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"redirect_forward takes the wrapped model first, but got a {type(model).__name__}.")
    kinds = {kind.__name__ for kind in type(model).__mro__}
    if refused := kinds & _REFUSALS.keys():
        raise UsageError(f"Cannot redirect this model's forward: {_REFUSALS[refused.pop()]}.")
    wrapper: Any = model
    return unwrap(wrapper.module) if kinds & _WRAPPERS else model


def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    return replaced(module, "forward", forward)


@contextmanager
def replaced(module: nn.Module, method: str, function: Callable[..., Any]) -> Iterator[None]:
    previous = vars(module).get(method)
    vars(module)[method] = function
    try:
        yield
    finally:
        if previous is None:
            del vars(module)[method]
        else:
            vars(module)[method] = previous
