"""Loads a model and adds its adapter. Only rank 0 reads the weights; the other ranks build a skeleton without them."""

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import xxhash
from accelerate import init_empty_weights
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref.models import lora, towers
from dist_pref.models.score.mixers import keep_fla_where_it_runs
from dist_pref.models.source import ModelSource
from dist_pref.parallel.world import World

# Config keys that differ between copies of one model.
_INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "use_cache"}


@dataclass(frozen=True)
class Recipe:
    """Which model to build, and for what."""

    source: ModelSource
    new_adapter: LoraConfig | None = None
    with_frozen_copy: bool = False  # of the source's adapter
    is_trained: bool = False
    is_synced: bool = False  # a frozen reference that will be moved towards the policy
    seed: int = 0

    def load(self, device: torch.device, *, as_oracle: bool = False) -> PreTrainedModel:
        trained_whole = getattr(self.source.adapter or self.new_adapter, "modules_to_save", None) or ()
        return self.source.load(device, unquantised=trained_whole, as_oracle=as_oracle)

    def assemble(self, model: PreTrainedModel, *, has_weights: bool) -> tuple[nn.Module, list[str]]:
        """`model` with its adapters, and the names of its own tensors that they have replaced."""
        root, replaced = model, []
        keep_fla_where_it_runs(model)
        if adapter := self.source.adapter or self.new_adapter:
            torch.manual_seed(self.seed)
            with nullcontext() if has_weights else init_empty_weights(include_buffers=False):
                root = lora.attach(model, adapter, with_frozen_copy=self.with_frozen_copy)
            if self.source.adapter and has_weights:
                replaced = lora.load_weights(root, self.source)
        return root.train() if self.is_trained else root.requires_grad_(False).eval(), replaced


@dataclass(frozen=True)
class Shell:
    """A trained model as it was loaded, less the weights that the backend holds. It is filled in to save the result."""

    root: nn.Module
    model: PreTrainedModel
    origin: towers.Origin | None
    # Tensors of a vision-language model's files that transformers does not load.
    unloaded: dict[str, Tensor]


@dataclass(frozen=True)
class LoadedModel:
    root: nn.Module  # what a backend wraps: the model, or its peft wrapper
    model: PreTrainedModel
    has_weights: bool
    # The rest is on rank 0 alone.
    fingerprint: str  # of the weights and the config; it leaves out a new adapter, which starts at zero
    origin: towers.Origin | None
    shell: Shell | None = None


def load_base_model(recipe: Recipe, world: World) -> LoadedModel:
    source = recipe.source
    # Quantised weights have state beside their tensors, so every rank reads its own.
    has_weights = world.is_main or source.is_quantised
    # First, so that the host never holds two models.
    whole = _hollow_whole(recipe) if world.is_main and recipe.is_trained else None
    model = recipe.load(world.device) if has_weights else source.skeleton()
    identity = _fingerprint(model, source.stored_config()) if world.is_main else ""
    return LoadedModel(model, model, has_weights, identity, whole and towers.Origin.of(model, whole))


def twin_of(base: LoadedModel) -> LoadedModel:
    """A second model on the same host tensors, which nothing writes to: a backend takes copies of them."""
    shared = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in base.model.parameters()}
    model = copy.deepcopy(base.model, memo=shared)
    return replace(base, root=model, model=model)


def adapt(base: LoadedModel, recipe: Recipe, world: World) -> LoadedModel:
    """Adds any adapter, keeps a shell for saving, and takes out vision towers that the run does not need."""
    source, model, identity = recipe.source, base.model, base.fingerprint
    root, replaced = recipe.assemble(model, has_weights=base.has_weights)
    if world.is_main and source.adapter:
        identity += _adapter_fingerprint(root, lora.TRAINED, replaced)
    shell = _shell_of(root, model, source, base.origin) if world.is_main and recipe.is_trained else None
    if source.sets_towers_aside:
        towers.remove_towers(model)
    return replace(base, root=root, fingerprint=identity, shell=shell)


def _hollow_whole(recipe: Recipe) -> PreTrainedModel | None:
    """If only the language model of a vision-language model is loaded: the whole, with just the other weights."""
    source = recipe.source
    if source.with_vision or not source.can_see or source.lacks_towers:
        return None
    if source.adapter or recipe.new_adapter:
        return source.skeleton(whole=True)
    whole = source.load_whole()
    return whole and _hollow_copy(whole, towers.outside_language_model(whole))


def _shell_of(root: nn.Module, model: PreTrainedModel, source: ModelSource, origin: towers.Origin | None) -> Shell:
    kept = towers.outside_language_model(model) if source.sets_towers_aside else []
    if root is model:
        kept += [parameter for parameter in model.parameters() if not parameter.requires_grad]
        unloaded = source.unloaded_tensors(origin.whole if origin else model) if source.can_see else {}
        return Shell(copied := _hollow_copy(model, kept), copied, origin, unloaded)
    copied = _hollow_copy(root, [parameter for parameter in kept if parameter.requires_grad])
    return Shell(copied, copied.get_base_model(), origin, {})


def _hollow_copy(model: nn.Module, kept: Sequence[nn.Parameter]) -> Any:
    """Only the `kept` parameters have their values."""
    copies = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad) for p in model.parameters()}
    copies |= {id(p): nn.Parameter(p.detach().to("cpu", copy=True), p.requires_grad) for p in kept}
    return copy.deepcopy(model, memo=copies)


def _fingerprint(model: nn.Module, config: dict[str, Any]) -> str:
    """Identifies a model by its content, so that its files may move."""
    return digest(model.state_dict(), {key: value for key, value in config.items() if key not in _INCIDENTAL})


def base_fingerprint(fingerprint: str) -> str:
    """Without the part that stands for an adapter."""
    return fingerprint[:32]


def _adapter_fingerprint(model: nn.Module, adapter: str, others: Collection[str]) -> str:
    """`others` are the base model's tensors that the adapter has replaced."""
    weights = {
        name: tensor for name, tensor in model.state_dict().items() if adapter in name.split(".") or name in others
    }
    scales = [vars(module).get("scaling") for module in model.modules()]
    return digest(weights, [scale.get(adapter) for scale in scales if isinstance(scale, dict)])


def digest(tensors: Mapping[str, Tensor], settings: object) -> str:
    state = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
    for name, tensor in tensors.items():
        state.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        state.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data)
    return state.hexdigest()
