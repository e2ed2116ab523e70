"""Runs each MLP on a part of the tokens at a time, so that its wide activations never exist for all of them.

Each tile runs in one of torch's activation checkpoints. Liger's and DeepSpeed's tiled MLPs instead call backward once
for each tile, which makes DDP and FSDP reduce unfinished gradients.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref.common.forwards import wrap_forward
from dist_pref.data.batch.device_batch import DeviceBatch
from dist_pref.errors import UsageError
from dist_pref.models.layers import checkpointed, decoder_layers
from dist_pref.models.score.backbone import run_model

_USUAL_NAMES = ("mlp", "feed_forward", "ffn")


@torch.no_grad()
def find_mlps(model: PreTrainedModel, batch: DeviceBatch) -> list[str]:
    """Returns the names of the layers' dense MLPs that, in a forward on `batch`, treat each token separately."""
    in_layers = {child for layer in decoder_layers(model) for child in layer.children()}
    candidates = {
        name: module
        for name, module in model.named_modules()
        if module in in_layers and name.rpartition(".")[2] in _USUAL_NAMES and not hasattr(module, "experts")
    }
    is_tokenwise = {}

    def watch(name: str, mlp: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if len(args) == 1 and not kwargs and isinstance(output, Tensor) and output.shape == args[0].shape:
            # NaN in one token shows any leak, in any precision.
            poisoned = args[0].index_fill(-2, torch.tensor([1], device=output.device), torch.nan)
            is_tokenwise[name] = mlp.forward(poisoned).isnan().any(-1).sum() == output.shape[:-2].numel()

    with ExitStack() as hooks:
        for name, mlp in candidates.items():
            hooks.enter_context(mlp.register_forward_hook(functools.partial(watch, name), with_kwargs=True))
        run_model(model, batch)
    if not any(is_tokenwise.values()):
        raise UsageError(f"{type(model).__name__} has no dense MLP that can be tiled; remove mlp_tiles.")
    return [name for name in is_tokenwise if is_tokenwise[name]]


def tile_mlps(model: nn.Module, names: Sequence[str], tiles: int) -> None:
    for mlp in map(model.get_submodule, names):
        wrap_forward(mlp, _tiled, tiles)


def _tiled(tiles: int, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    # Empty tiles run too, since under ZeRO-3 each tile is a call that all ranks must make.
    return torch.cat([checkpointed(False, forward, tile) for tile in hidden.tensor_split(tiles, -2)], -2)
