"""Speeds up the layers of a model that we have loaded. Each part is replaced only if it is seen to be the usual one."""

from collections.abc import Collection, Iterable

import torch
from torch import nn

from dist_pref.models.gates import fuse_gates
from dist_pref.models.lora_layers import fuse_adapters
from dist_pref.models.norms import fuse_norms
from dist_pref.models.rotation import fuse_rotations


def fuse_layers(
    model: nn.Module, layers: Iterable[nn.Module], device: torch.device, norms_feeding_products: Collection[str] = ()
) -> None:
    fuse_norms(model, device, norms_feeding_products)
    fuse_gates(model, device)
    fuse_rotations(model, device)
    fuse_adapters(layers)
