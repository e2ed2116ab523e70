"""Tells when fused code would pass over something that has been done to a module."""

from collections.abc import Iterable
from typing import Any

from peft.tuners import lora
from torch import nn

from dist_pref.parallel.world import World

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _HOOKS)


class FallbackGuard:
    """Sends a model back to its own code while a fused module has a new hook, or peft has merged or disabled it.

    The two paths give their gradients in different orders, and ZeRO reduces them as they come. So all ranks fall back
    together, and only between forwards.
    """

    def __init__(self) -> None:
        self._hooks: list[dict[int, Any]] = []
        self._own_hooks = 0  # a sharding wrapper's
        self._adapted: list[lora.Linear] = []
        self._watched: set[nn.Module] = set()
        self._ranks_differ = False
        self._agreed: bool | None = None

    def watch(self, modules: Iterable[nn.Module]) -> None:
        for module in set(modules) - self._watched:
            hooks = [getattr(module, name) for name in _HOOKS]
            self._hooks += hooks
            self._own_hooks += sum(map(len, hooks))
            self._adapted += [module] * isinstance(module, lora.Linear)
            self._watched.add(module)

    def compare_ranks(self, model: nn.Module, world: World) -> None:
        """Once all is fused. A hook that was there before on one rank has kept that rank from fusing."""
        watched = [module in self._watched for module in model.modules()]
        self._ranks_differ = any(other != watched for other in world.gather_objects(watched))

    def agree(self, world: World) -> None:
        """Before each forward, on every rank."""
        self._agreed = self._ranks_differ or (bool(self._watched) and world.any(self._sees_change()))

    @property
    def falls_back(self) -> bool:
        return self._sees_change() if self._agreed is None else self._agreed

    def _sees_change(self) -> bool:
        has_new_hook = sum(map(len, self._hooks)) > self._own_hooks
        return has_new_hook or any(module.merged or module.disable_adapters for module in self._adapted)
