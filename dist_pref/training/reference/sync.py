"""A reference that follows the policy, as in TR-DPO: Gorbatovski et al. 2024, arXiv:2404.09656."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from dist_pref.backends.base import Backend
from dist_pref.errors import UsageError
from dist_pref.training.checkpoint.folders import explaining_writes


def _masters(reference: nn.Module) -> dict[str, Tensor]:
    """In rank 0's host memory, the float32 values of bfloat16 weights, which would round a small move away."""
    return vars(reference).setdefault("_float32_masters", {})


def _float32_weights(reference: nn.Module, backend: Backend) -> Iterator[tuple[str, Tensor]]:
    """Every rank is to change each alike, in place."""
    world, masters = backend.world, _masters(reference)
    for name, weight in backend.full_parameters(reference, write=True):
        if weight.dtype == torch.float32:
            yield name, weight
            continue
        whole = world.from_main(masters.get(name, weight).to(weight.device, torch.float32))
        yield name, whole
        weight.copy_(whole)
        if world.is_main:
            masters[name] = whole.cpu()


@torch.no_grad()
def move_reference(policy: nn.Module, reference: nn.Module, policy_weight: float, backend: Backend) -> None:
    weights = zip(backend.full_parameters(policy), _float32_weights(reference, backend), strict=True)
    for (_, goal), (_, weight) in weights:
        weight.copy_(torch.lerp(weight, goal.to(weight.device, torch.float32), policy_weight))


def save_reference(reference: nn.Module, file: Path, backend: Backend) -> None:
    weights = backend.weights_on_main(reference) | _masters(reference)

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
    for name, weight in _float32_weights(reference, backend):
        world.from_main(weight.copy_(weights[name]) if world.is_main else weight)
