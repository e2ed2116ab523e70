"""Counts a model's parameters and activations from its modules alone, so that the model needs no weights."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from dist_pref.backends.traits import Traits
from dist_pref.models.fuse.budget import TokenBytes, largest_layer
from dist_pref.models.fuse.decoder import FusedLayer
from dist_pref.models.fuse.families import family_of
from dist_pref.models.fuse.narrow_copy import why_layers_unfused
from dist_pref.models.layers import decoder_layers, evaluating, fuses_all_layers
from dist_pref.models.load import LoadSpec
from dist_pref.models.packed import most_unpacked, stack_names
from dist_pref.models.reward import output_layer
from dist_pref.models.score.head import why_not_linear
from dist_pref.models.score.mixers import mixer_of
from dist_pref.models.towers import remove_towers


class Packed(NamedTuple):
    """A model's weights in 4 bits. All but `bytes` are numbers of parameters."""

    total: int
    bytes: float
    in_layers: int
    unpacked_in_step: int  # the most that is unpacked at once
    unpacked_in_probes: int  # the model's own code holds all of a layer's stacks, and peft a second copy with LoRA
    rest_of_layer: int  # the most that one layer has besides

    @classmethod
    def of(cls, root: nn.Module, layers: list[nn.Module], sizes: Mapping[Tensor, float]) -> "Packed":
        """`sizes` are the bytes of the weights that will be packed. Some may be in towers that `root` has lost."""

        def within(module: nn.Module) -> list[Tensor]:
            return [weight for weight in module.parameters() if weight in sizes]

        def values(module: nn.Module) -> int:
            return sum(weight.numel() for weight in within(module))

        def probed(layer: nn.Module) -> int:
            copies = 1 + any(isinstance(module, ParamWrapper) for module in layer.modules())
            return copies * sum(values(module) for module in layer.modules() if stack_names(module))

        return cls(
            total=values(root),
            bytes=sum(sizes[weight] for weight in within(root)),
            in_layers=sum(map(values, layers)),
            unpacked_in_step=max(most_unpacked([weight.shape for weight in within(layer)]) for layer in layers),
            unpacked_in_probes=max(map(probed, layers)),
            rest_of_layer=max(largest_layer([layer]) - values(layer) for layer in layers),
        )


@dataclass(frozen=True)
class Sizes:
    model: Any
    layers: list[nn.Module]
    # Numbers of parameters.
    total: int
    trained: int
    head: int
    trains_head: bool  # also if an adapter trains a copy of the head, or some of its rows
    layer_matrices: int  # of the base model, without an adapter's
    packed: Packed  # these parameters are also counted above
    # How many parameters of the layers' matrices each token is multiplied by, for each kind of matrix.
    active_dense: float
    active_in_experts: float
    active_recurrent: float
    # Dimensions.
    hidden_size: int
    vocab: int
    top_k: int  # the experts that a token goes to
    attention_width: int  # the number of heads times their size, or times the mean size of a key and a value
    windows: list[float]  # of each attention layer; inf if the layer attends to all earlier tokens
    state_values: int  # the size of a recurrent layer's state for one sequence, or 0

    @classmethod
    def of(cls, root: nn.Module, model: Any, packed: Mapping[Tensor, float]) -> "Sizes":
        """`root` is the transformers `model` itself, or its peft wrapper. `packed` is as for `Packed.of`."""
        config, layers = model.config.get_text_config(decoder=True), decoder_layers(model)
        # Hunyuan has a number for each layer.
        top_k = int(np.max(_setting(config, "num_experts_per_tok") or _setting(config, "top_k_experts") or 1))
        matrices = [(weight, share) for layer in layers for _, weight, share in _matrices(layer, top_k)]
        head = output_layer(model).weight
        heads, window = _setting(config, "num_attention_heads") or 1, _setting(config, "sliding_window") or np.inf
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
        attending = [kind for kind in kinds if not re.search("linear|mamba|conv|mlp|moe", kind)]
        scans = {mixer.module: mixer.kind.scan for mixer in map(mixer_of, model.modules()) if mixer and mixer.kind.scan}
        recurrent = {weight for module in scans for weight in module.parameters()}
        others = [(weight, share) for weight, share in matrices if weight not in recurrent]
        return cls(
            model=model,
            layers=layers or [nn.Module()],
            total=sum(weight.numel() for weight in root.parameters()),
            trained=sum(weight.numel() for weight in root.parameters() if weight.requires_grad),
            head=head.numel(),
            trains_head=any(weight.requires_grad for weight in output_layer(model).parameters()),
            layer_matrices=sum(weight.numel() for weight, _ in matrices),
            packed=Packed.of(root, layers or [nn.Module()], packed),
            active_dense=sum(weight.numel() * share for weight, share in others if share >= 1),
            active_in_experts=sum(weight.numel() * share for weight, share in others if share < 1),
            active_recurrent=sum(weight.numel() * share for weight, share in matrices if weight in recurrent),
            hidden_size=head.shape[1],
            vocab=len(head),
            top_k=top_k,
            attention_width=heads * (_head_size(config) or head.shape[1] // heads),
            windows=[window if "sliding" in kind else np.inf for kind in attending],
            state_values=max((scan.heads * scan.key_dim * scan.value_dim for scan in scans.values()), default=0),
        )

    @classmethod
    def of_spec(cls, spec: LoadSpec, traits: Traits | None) -> "Sizes":
        """`traits` are as for `LoadSpec.load`."""
        with torch.device("meta"):
            model = spec.source.skeleton()
            model.tie_weights()  # a skeleton's tied weights start out as separate tensors
            packed = spec.source.packed_bytes(model, spec.trained_whole, keeps_mxfp4=spec.keeps_mxfp4(traits))
            root, _ = spec.assemble(model, has_weights=False)
        if spec.source.sets_towers_aside:
            remove_towers(model)
        return cls.of(root, model, packed)

    @property
    def active(self) -> float:
        """How many parameters of the layers' matrices each token is multiplied by."""
        return self.active_dense + self.active_in_experts + self.active_recurrent

    @property
    def is_lora(self) -> bool:
        return self.trained < self.layer_matrices

    @cached_property
    def largest_layer(self) -> int:
        return max(largest_layer(self.layers), 1)

    @cached_property
    def is_all_fused(self) -> bool:
        """Whether the modules allow `ExecutionPlan.is_all_fused`. A run's probes and backend may still prevent it."""
        with evaluating(self.model), ExitStack() as stack:  # a run turns dropout off
            # The check runs a layer's own code on the CPU, which would warn of missing kernels.
            stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()
            fused = why_layers_unfused(self.model, self.layers).count(None)
        return fuses_all_layers(self.model, fused) and not why_not_linear(output_layer(self.model))

    @cached_property
    def pixel_work(self) -> float:
        """The vision tower's work on one of `Lengths.pixels`, as a multiple of the language model's on one token.

        It is 0 for a tower that does not cut images into patches.
        """
        vision = getattr(self.model.config, "vision_config", None)
        if not (side := getattr(vision, "patch_size", None)):
            return 0
        if (tower := self.model.get_encoder(modality="image")) is self.model:  # transformers found none
            return 0
        per_patch = 3 * np.prod(np.broadcast_to(side, 2)) * getattr(vision, "temporal_patch_size", 1)
        in_tower = set(tower.modules())
        matrices = (each for layer in self.layers if layer not in in_tower for each in _matrices(layer, self.top_k))
        per_token = max(sum(weight.numel() * share for _, weight, share in matrices), 1)
        # A frozen tower runs forward once. Otherwise it has the language model's passes, and is recomputed too.
        passes = 5 / 4 if any(weight.requires_grad for weight in tower.parameters()) else 1 / 3
        matmuls = (each for each in tower.modules() if isinstance(each, nn.Linear | nn.Conv2d | nn.Conv3d))
        return float(passes * sum(each.weight.numel() for each in matmuls) / per_patch / per_token)

    def fused_layers(self, mlp_tiles: int) -> list[FusedLayer]:
        return [FusedLayer(layer, mlp_tiles=mlp_tiles) for layer in self.layers if family_of(layer)]

    def token_bytes(self, states: torch.dtype, dtype: torch.dtype, mlp_tiles: int) -> TokenBytes:
        """Returns the mean over the layers, but the largest `working`. `states` is the dtype between the layers."""
        counts = [layer.token_bytes(states, dtype) for layer in self.fused_layers(mlp_tiles)]
        counts += [self._guess(layer, states, dtype, mlp_tiles) for layer in self.layers if not family_of(layer)]
        return TokenBytes(*np.mean(counts, 0))._replace(working=max(each.working for each in counts))

    def _guess(self, layer: nn.Module, states: torch.dtype, dtype: torch.dtype, mlp_tiles: int) -> TokenBytes:
        """A layer that cannot be fused keeps, for each token, about one value for each row of its matrices."""
        size = self.hidden_size
        rows = {name: weight.numel() * share / size for name, weight, share in _matrices(layer, self.top_k)}
        in_mlp = int(sum(count for name, count in rows.items() if "attn" not in name)) * dtype.itemsize
        others = int(sum(rows.values()) + 3 * size) * dtype.itemsize - in_mlp
        kept, working = others + (in_mlp if mlp_tiles == 1 else 0), 2 * (others + in_mlp // mlp_tiles)
        return TokenBytes(size * states.itemsize, self.attention_width * dtype.itemsize, kept, working)


def _setting(config: Any, name: str) -> Any:
    """Returns a value of the model's config, or None. If each layer has its own config, the first layer's counts."""
    return getattr(config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config, name, None)


def _head_size(config: Any) -> int | None:
    """In latent attention, `head_dim` counts only the rotated columns, and values may be narrower than keys."""
    latent = [_setting(config, name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")]
    return _setting(config, "head_dim") if None in latent else sum(latent) // 2


def _matrices(layer: nn.Module, top_k: int) -> list[tuple[str, nn.Parameter, float]]:
    """Returns the layer's matrices, without LoRA's, each with the share of it that one token is multiplied by."""
    return [
        (name, weight, top_k / len(weight) if weight.ndim == 3 and "conv" not in name else 1)
        for name, weight in layer.named_parameters()
        if weight.ndim > 1 and "lora_" not in name
    ]
