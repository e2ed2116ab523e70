"""A reference that follows the policy, as in TR-DPO: Gorbatovski et al. 2024, arXiv:2404.09656."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from dist_pref.backends.base import Backend
from dist_pref.errors import UsageError
from dist_pref.training.checkpoint_folders import explaining_writes


@torch.no_grad()
def move_reference(policy: nn.Module, reference: nn.Module, policy_share: float, backend: Backend) -> None:
    weights = zip(backend.whole_parameters(policy), backend.whole_parameters(reference, write=True), strict=True)
    for (_, goal), (_, weight) in weights:
        weight.copy_(torch.lerp(weight.float(), goal.to(weight.device, torch.float32), policy_share))


def save_reference(reference: nn.Module, file: Path, backend: Backend) -> None:
    weights = backend.weights_on_main(reference)

    def write() -> None:
        with explaining_writes(file.parent.parent):
            save_file(weights, file)

    backend.world.on_main(write)


@torch.no_grad()
def load_reference(reference: nn.Module, file: Path, backend: Backend) -> None:
    world, weights = backend.world, {}

    def read() -> None:
        try:
            weights.update(load_file(file))
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot read {file}: {error}") from error

    world.on_main(read)
    for name, weight in backend.whole_parameters(reference, write=True):
        world.from_main(weight.copy_(weights[name]) if world.is_main else weight)
