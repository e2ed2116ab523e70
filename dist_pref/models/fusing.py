"""Speeds up the layers of a model that we have loaded. A part is replaced only if it is seen to be the usual one."""

import logging
import math

import torch
from torch import nn

from dist_pref.errors import UsageError
from dist_pref.models.blocks import fuse_blocks, join_weights
from dist_pref.models.changes import FallbackGuard
from dist_pref.models.gates import fuse_gates
from dist_pref.models.lora_layers import fuse_adapters
from dist_pref.models.norms import fuse_norms
from dist_pref.models.options import ModelOptions
from dist_pref.models.rotation import fuse_rotations

logger = logging.getLogger(__name__)


def fuse_parts(model: nn.Module, device: torch.device) -> None:
    """These leave every module that has weights to be called, so they suit any backend."""
    fuse_norms(model, device)
    fuse_gates(model)
    fuse_rotations(model)


def fuse_weights(
    model: nn.Module,
    layers: list[nn.Module],
    options: ModelOptions,
    guard: FallbackGuard,
    *,
    is_mixed: bool,
    is_sliced: bool,
    narrow_to: torch.dtype | None,
    may_move_weights: bool = False,
) -> int:
    """These read weights, so come after the backend's wrapping. Returns how many layers are fused whole.

    The frozen matrices of those are held in `narrow_to`, since autocast would round them to it at each use.
    """
    fuse_adapters(layers, guard)
    has_one_dtype = is_mixed or len({parameter.dtype for layer in layers for parameter in layer.parameters()}) == 1
    if options.mlp_tiles > 1 or options.activation_offloading or not has_one_dtype:
        return 0
    # The default goes by a rank's free memory, but the ranks of a sequence group must recompute together.
    kept_gib = 0 if is_sliced and options.layer_memory_gib is None else options.layer_memory_gib
    fused = fuse_blocks(model, layers, kept_gib if options.gradient_checkpointing else math.inf, guard)
    for layer in fused:
        for name, parameter in layer.named_parameters() if narrow_to else ():
            if parameter.ndim == 2 and not parameter.requires_grad and "lora_" not in name:
                parameter.data = parameter.data.to(narrow_to)
        if may_move_weights:
            join_weights(layer)
    return len(fused)


def announce_fusing(fused: int, layers: int, options: ModelOptions) -> None:
    if options.layer_memory_gib and not fused:
        raise UsageError(
            "layer_memory_gib applies to layers that are fused whole, and this run has none (see docs/models.md); "
            "remove it."
        )
    logger.info(
        "Layers: %d of %d fused whole; any others, such as a vision tower's, run module by module.", fused, layers
    )
