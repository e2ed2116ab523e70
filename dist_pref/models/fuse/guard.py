"""Notices changes to a module, made after planning, that the fused code would ignore."""

import logging
from collections.abc import Iterable
from typing import Any

from peft.tuners import lora
from torch import nn

from dist_pref import private
from dist_pref.parallel.world import World

logger = logging.getLogger(__name__)


def has_hooks(module: nn.Module) -> bool:
    return any(private.hook_tables(module))


class FallbackGuard:
    """Sends a model back to its own code while a fused module has a hook, or a merged or disabled adapter.

    The two paths produce their gradients in different orders, and ZeRO reduces them as they come. So all ranks fall
    back together, and only when they agree on it: after loading, before an evaluation, and once in each step.
    """

    def __init__(self) -> None:
        self.falls_back = False
        self._tables: dict[int, dict[int, Any]] = {}
        self._allowed_hooks = 0
        self._lora_layers: set[lora.LoraLayer] = set()

    def watch(self, modules: Iterable[nn.Module], *, allow_present_hooks: bool = False) -> None:
        for module in modules:
            tables = private.hook_tables(module)
            self._tables |= {id(table): table for table in tables}
            if allow_present_hooks:
                self._allowed_hooks += sum(map(len, tables))
            if isinstance(module, lora.LoraLayer):
                self._lora_layers.add(module)

    def agree(self, world: World) -> None:
        """Updates `falls_back`. Every rank calls this, between forwards."""
        self.follow(*world.largest([self.sees_change()]))

    def follow(self, any_rank_sees_change: int) -> None:
        fell_back, self.falls_back = self.falls_back, bool(any_rank_sees_change)
        if self.falls_back and not fell_back:
            logger.warning(
                "Layers run module by module for now: on some rank, a fused one has a hook, or a merged or disabled "
                "adapter."
            )

    def sees_change(self) -> bool:
        has_new_hook = sum(map(len, self._tables.values())) > self._allowed_hooks
        return has_new_hook or any(layer.merged or layer.disable_adapters for layer in self._lora_layers)
