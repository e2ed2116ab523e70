"""Runs the images of a packed row through a Qwen vision-language model without waiting for the GPU.

The model's own code reads each image's size back from the GPU, attends to one image at a time, and finds the images'
tokens with boolean masks. Here all of that comes from the batch on the host. Every module is still called, so this
works under any backend, and the probe of the packed row compares it with the model's own forward.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, vision_utils

from dist_pref.common.forwards import wrap_forward
from dist_pref.common.host import to_device
from dist_pref.data.batch.device_batch import DeviceBatch
from dist_pref.kernels.attention.spans import Spans
from dist_pref.kernels.choices import KernelChoices
from dist_pref.models.lora import adapter_layers
from dist_pref.models.score.row import running_row
from dist_pref.parallel.wrappers import replaced_forward

_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_FILES = {f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES}


def qwen_tower(model: nn.Module) -> PreTrainedModel | None:
    """Returns the vision tower of a model of these families. It takes all of a micro-batch's images in one call."""
    return next((tower for _, tower in _towers(model)), None)


def _towers(model: nn.Module) -> Iterator[tuple[nn.Module, PreTrainedModel]]:
    """Yields the module that holds a tower, and that tower."""
    for module in model.modules():
        tower = dict(module.named_children()).get("visual")
        if type(module).__module__ in _FILES and isinstance(tower, PreTrainedModel):
            yield module, tower


def teach_images(model: nn.Module) -> None:
    """Patches a model of these families, if it has its tower. Call it before the probes, with any adapter in place."""
    for module, tower in _towers(model):
        # An adapter freezes all the other weights, and the reference is the same model with that adapter off.
        is_shared = bool(adapter_layers(model)) and not adapter_layers(tower)
        wrap_forward(module, _WithImages(module, is_shared=is_shared))
        _patch_tower(tower)


class _WithImages:
    """Wraps the forward of the module that holds the tower and the language model."""

    def __init__(self, module: Any, *, is_shared: bool) -> None:
        self._module, self._layers = module, list(module.language_model.layers)
        # If policy and reference share a frozen tower, whichever runs second finds the batch's features here.
        self._features = WeakKeyDictionary[DeviceBatch, list[Tensor]]() if is_shared else None

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        row, module, pixels = running_row.get(), self._module, kwargs.get("pixel_values")
        if row is None or row.batch is None or args or pixels is None:
            return forward(*args, **kwargs)
        features, *deeper = self._encoded(pixels, row.batch, row.kernels)
        places = np.flatnonzero(row.batch.host.inputs["input_ids"] == module.config.image_token_id)
        tokens, states = to_device(places, pixels.device), module.get_input_embeddings()(kwargs["input_ids"])
        states = states.index_copy(1, tokens, features[None].to(states.dtype))
        with ExitStack() as stack:
            # Qwen3-VL's DeepStack adds more features of the images to the outputs of the first layers.
            for layer, added in zip(self._layers, deeper, strict=False):
                stack.enter_context(replaced_forward(layer, partial(_adding, tokens, added, layer.forward)))
            return forward(**kwargs | {"input_ids": None, "pixel_values": None, "inputs_embeds": states})

    def _encoded(self, pixels: Tensor, batch: DeviceBatch, choices: KernelChoices) -> list[Tensor]:
        known = {} if self._features is None else self._features
        if batch not in known:
            tower, grids = self._module.visual, batch.host.other_inputs["image_grid_thw"]
            output = tower(pixels, grid_thw=grids, return_dict=True, **_tables(tower, grids, pixels.device, choices))
            known[batch] = [output.pooler_output, *output.get("deepstack_features", ())]
        return known[batch]


def _adding(tokens: Tensor, features: Tensor, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    states = forward(*args, **kwargs)
    return states.index_add(1, tokens, features[None].to(states.dtype))


def _tables(tower: Any, grids: Tensor, device: torch.device, choices: KernelChoices) -> dict[str, Any]:
    """What the tower would compute from the images' sizes, as the arguments by which it takes them ready-made."""
    merged = tower.spatial_merge_size
    images = Spans(vision_utils.get_vision_cu_seqlens(grids).numpy(), device, choices)
    spans = {"cu_seqlens": images, "max_seqlen": images.longest}
    tables = {"position_ids": vision_utils.get_vision_position_ids(grids, merged)}
    if hasattr(tower, "pos_embed"):  # Qwen3's learnt positions, which are resampled to each image's size
        settings = tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merged
        resampling = vision_utils.get_vision_interpolation_indices_and_weights(grids, *settings)
        tables["interp_indices"], tables["interp_weights"] = resampling
    if hasattr(tower, "window_size"):  # most of Qwen2.5's blocks attend within windows
        order, edges = vision_utils.get_vision_window_index(grids, merged, tower.window_size, tower.patch_size)
        tables["window_index"], windows = order, Spans(edges.numpy(), device, choices)
        spans |= {"cu_window_seqlens": windows, "max_window_seqlen": windows.longest}
    return spans | {name: to_device(table.numpy(), device) for name, table in tables.items()}


def _patch_tower(tower: Any) -> None:
    for module in tower.modules():
        if type(module).__name__.endswith("VisionAttention"):
            wrap_forward(module, _attend, module)
        elif type(module) is nn.Conv3d:
            wrap_forward(module, _embed_patches, module)
        elif type(module) is nn.LayerNorm:
            wrap_forward(module, _norm, module)


def _attend(attention: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(spans := kwargs.get("cu_seqlens"), Spans):
        return forward(*args, **kwargs)
    cos, sin = kwargs["position_embeddings"]
    return attention.proj(spans.attend(attention.qkv(*args), cos, sin, attention.scaling))


def _embed_patches(conv: nn.Conv3d, forward: Callable[..., Tensor], patches: Tensor) -> Tensor:
    """A convolution whose kernel covers its whole input is one matmul, and cuDNN's kernels for it are far slower."""
    if patches.shape[1:] != conv.weight.shape[1:] or conv.padding != (0, 0, 0):
        return forward(patches)
    return nn.functional.linear(patches.flatten(1), conv.weight.flatten(1), conv.bias)[..., None, None, None]


def _norm(norm: nn.LayerNorm, forward: Callable[..., Tensor], states: Tensor) -> Tensor:
    """Autocast would widen 16-bit states, only for the next matmul to round them. The kernel sums in float32 anyway."""
    if states.dtype != norm.weight.dtype:
        return forward(states)
    with torch.autocast(states.device.type, enabled=False):
        return forward(states)
