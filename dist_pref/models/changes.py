"""Tells when fused code would pass over something that has been done to a module."""

from collections.abc import Sequence

from peft.tuners import lora
from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _HOOKS)


class Changes:
    """True while a module has a new hook, or peft has merged or disabled its adapter. Quick enough for each call."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._hooks = [getattr(module, name) for module in modules for name in _HOOKS]
        self._count = sum(map(len, self._hooks))  # a sharding wrapper's own
        self._adapted = [module for module in modules if isinstance(module, lora.Linear)]

    def __bool__(self) -> bool:
        has_new_hook = sum(map(len, self._hooks)) > self._count
        return has_new_hook or any(module.merged or module.disable_adapters for module in self._adapted)
