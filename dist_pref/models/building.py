"""Builds a model on every rank, while only rank 0 reads its weights and probes it."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from accelerate import init_empty_weights
from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel

from dist_pref.data.images import ImagePrompt
from dist_pref.models import adapters
from dist_pref.models.fingerprint import adapter_fingerprint, fingerprint
from dist_pref.models.loading import ModelSource
from dist_pref.models.options import ModelOptions
from dist_pref.models.probing import probe, sample_batch
from dist_pref.models.tiling import find_mlps
from dist_pref.models.training_mode import evaluating
from dist_pref.models.traits import Traits
from dist_pref.parallel.spreading import ParameterEntry, list_parameters, mirror, receive_buffers
from dist_pref.parallel.world import World


@dataclass(frozen=True)
class Recipe:
    source: ModelSource
    new_adapter: LoraConfig | None = None
    with_frozen_copy: bool = False  # of the source's adapter
    is_trained: bool = False
    seed: int = 0

    def load(self, device: torch.device, *, as_oracle: bool = False) -> PreTrainedModel:
        trained_whole = getattr(self.source.adapter or self.new_adapter, "modules_to_save", None) or ()
        return self.source.load(device, unquantised=trained_whole, as_oracle=as_oracle)

    def assemble(self, model: PreTrainedModel, *, has_weights: bool) -> tuple[nn.Module, list[str]]:
        """`model` with its adapters, and the names of its own tensors that they have replaced."""
        root, replaced = model, []
        if adapter := self.source.adapter or self.new_adapter:
            torch.manual_seed(self.seed)
            with nullcontext() if has_weights else init_empty_weights(include_buffers=False):
                root = adapters.attach(model, adapter, with_frozen_copy=self.with_frozen_copy)
            if self.source.adapter and has_weights:
                replaced = adapters.load_weights(root, self.source)
        return root.train() if self.is_trained else root.requires_grad_(False).eval(), replaced


@dataclass(frozen=True)
class Findings:
    """What rank 0 learns from the loaded model, and tells the others."""

    fingerprint: str  # leaves out a new adapter, which starts at zero
    parameters: list[ParameterEntry]
    traits: Traits
    mlps: list[str]  # if they are to be tiled


@dataclass(frozen=True)
class BuiltModel:
    root: nn.Module  # what a backend wraps: the model, or its peft wrapper
    model: PreTrainedModel
    findings: Findings
    # On rank 0, for a trained model: `root` as it was loaded, less its weights. It is filled in to save the result.
    shell: nn.Module | None


def build_model(
    recipe: Recipe,
    world: World,
    options: ModelOptions,
    *,
    probe_device: torch.device,
    image_prompts: Sequence[tuple[list[int], ImagePrompt]],
) -> BuiltModel:
    source = recipe.source
    # Quantised weights are more than their tensors, so cannot be sent.
    has_weights = world.is_main or source.is_quantised
    model = world.on_all(partial(recipe.load, world.device) if has_weights else source.skeleton)

    def assemble() -> tuple[nn.Module, str]:
        identity = fingerprint(model, source.stored_config()) if world.is_main else ""
        root, replaced = recipe.assemble(model, has_weights=has_weights)
        if world.is_main and source.adapter:
            identity += adapter_fingerprint(root, adapters.TRAINED, replaced)
        return root, identity

    root, identity = world.on_all(assemble)
    shell = _shell_of(root) if world.is_main and recipe.is_trained else None

    def examine() -> Findings:
        with _all_cores(), _leaving_no_hooks(root), evaluating(root.to(probe_device)):
            traits = probe(model, probe_device, try_sharing=options.layout != "padded", prompts=image_prompts)
            mlps = find_mlps(model, sample_batch(model, probe_device)) if options.mlp_tiles > 1 else []
        return Findings(identity, list_parameters(root), traits, mlps)

    findings = world.on_main(examine)
    if not has_weights:
        mirror(root, findings.parameters)
    receive_buffers(root, world)
    return BuiltModel(root, model, findings, shell)


def _shell_of(root: nn.Module) -> nn.Module:
    hollow = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad) for p in root.parameters()}
    return copy.deepcopy(root, memo=hollow)


@contextmanager
def _leaving_no_hooks(root: nn.Module) -> Iterator[None]:
    """transformers hooks a model's layers when their outputs are first asked for. On rank 0 that would come before
    ZeRO-3's hooks and on the others after, so their backward passes would differ."""
    before = {module: set(module._forward_hooks) for module in root.modules()}
    yield
    for module, known in before.items():
        vars(module).pop("_output_capturing_hooks_installed", None)
        for key in set(module._forward_hooks) - known:
            del module._forward_hooks[key]


@contextmanager
def _all_cores() -> Iterator[None]:
    """Launchers give each process one thread, but the other ranks are waiting for this one."""
    threads = torch.get_num_threads()
    if "LOCAL_WORLD_SIZE" in os.environ:
        torch.set_num_threads(max(threads, min(int(os.environ["LOCAL_WORLD_SIZE"]) * 4, (os.cpu_count() or 2) // 2)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
