"""A reference that follows the policy, as in TR-DPO: Gorbatovski et al. 2024, arXiv:2404.09656."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from dist_pref.backends.base import Backend
from dist_pref.common.host_memory import Spiller
from dist_pref.errors import UsageError
from dist_pref.training.checkpoint.folders import explaining_writes


class MovingReference:
    """Every rank makes the same calls."""

    def __init__(self, wrapper: nn.Module, backend: Backend, new_spiller: Callable[[], Spiller]) -> None:
        self._wrapper, self._backend, self._new_spiller = wrapper, backend, new_spiller

    @torch.no_grad()
    def move_towards(self, policy: nn.Module, policy_weight: float) -> None:
        goals, weights = self._backend.full_parameters(policy), self._backend.full_parameters(self._wrapper, write=True)
        for (_, goal), (_, weight) in zip(goals, weights, strict=True):
            weight.lerp_(goal.to(weight), policy_weight)

    def save(self, file: Path) -> None:
        world, spiller = self._backend.world, self._new_spiller()
        weights = {
            name: spiller.hold(weight.to("cpu", copy=True))
            for name, weight in self._backend.full_parameters(self._wrapper)
            if world.is_main
        }

        def write() -> None:
            with explaining_writes(file.parent.parent):
                save_file(weights, file)

        world.on_main(write, no_timeout=True)

    @torch.no_grad()
    def load(self, file: Path) -> None:
        world, weights = self._backend.world, {}

        def read() -> None:
            try:
                weights.update(load_file(file))
            except (OSError, SafetensorError) as error:
                raise UsageError(f"Cannot read {file}: {error}") from error

        world.on_main(read, no_timeout=True)
        for name, weight in self._backend.full_parameters(self._wrapper, write=True):
            world.from_main(weight.copy_(weights[name]) if world.is_main else weight)
