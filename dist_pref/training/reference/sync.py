"""A reference that follows the policy, as in TR-DPO: Gorbatovski et al. 2024, arXiv:2404.09656."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from dist_pref.backends.base import Backend
from dist_pref.errors import UsageError
from dist_pref.host_memory import Spiller
from dist_pref.training.checkpoint.folders import explaining_writes


class MovingReference:
    """Every rank makes the same calls."""

    def __init__(self, wrapper: nn.Module, backend: Backend, new_spiller: Callable[[], Spiller]) -> None:
        self._wrapper, self._backend, self._new_spiller = wrapper, backend, new_spiller
        # On rank 0's host, the float32 values of bfloat16 weights, which would round a small move away.
        self._masters: dict[str, Tensor] = {}

    @torch.no_grad()
    def move_towards(self, policy: nn.Module, policy_weight: float) -> None:
        for (_, goal), (_, weight) in zip(self._backend.full_parameters(policy), self._float32_weights(), strict=True):
            weight.copy_(torch.lerp(weight, goal.to(weight.device, torch.float32), policy_weight))

    def save(self, file: Path) -> None:
        world, spiller = self._backend.world, self._new_spiller()
        weights = {
            name: self._masters[name] if name in self._masters else spiller.hold(weight.to("cpu", copy=True))
            for name, weight in self._backend.full_parameters(self._wrapper)
            if world.is_main
        }

        def write() -> None:
            with explaining_writes(file.parent.parent):
                save_file(weights, file)

        world.on_main(write, patient=True)

    @torch.no_grad()
    def load(self, file: Path) -> None:
        world, weights = self._backend.world, {}

        def read() -> None:
            try:
                weights.update(load_file(file))
            except (OSError, SafetensorError) as error:
                raise UsageError(f"Cannot read {file}: {error}") from error

        world.on_main(read, patient=True)
        for name, weight in self._float32_weights():
            world.from_main(weight.copy_(weights[name]) if world.is_main else weight)

    def _float32_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Every rank is to change each alike, in place."""
        world, masters, spiller = self._backend.world, self._masters, self._new_spiller()
        for name, weight in self._backend.full_parameters(self._wrapper, write=True):
            if weight.dtype == torch.float32:
                yield name, weight
                continue
            whole = world.from_main(masters.get(name, weight).to(weight.device, torch.float32))
            yield name, whole
            weight.copy_(whole)
            if world.is_main:
                masters[name] = masters[name].copy_(whole) if name in masters else spiller.hold(whole.cpu())
