"""Builds a model on every rank, while only rank 0 reads its weights and probes it."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref.data.images import ImagePrompt
from dist_pref.errors import UsageError
from dist_pref.models import adapters, towers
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
    unused: list[str]  # parameters that only images need, in a run without them


@dataclass(frozen=True)
class Shell:
    """A trained model as it was loaded, less the weights that the backend holds. It is filled in to save the result."""

    root: nn.Module
    model: PreTrainedModel
    origin: towers.Origin | None
    # Tensors of a vision-language model's files that transformers does not load.
    unloaded: dict[str, Tensor]


@dataclass(frozen=True)
class BuiltModel:
    root: nn.Module  # what a backend wraps: the model, or its peft wrapper
    model: PreTrainedModel
    findings: Findings
    shell: Shell | None  # on rank 0, for a trained model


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
    will_save = world.is_main and recipe.is_trained

    def load() -> tuple[PreTrainedModel, nn.Module, str, Shell | None]:
        whole = _hollow_whole(recipe) if will_save else None  # first, so that the host never holds two models
        model = recipe.load(world.device) if has_weights else source.skeleton()
        origin = whole and towers.Origin.of(model, whole)
        identity = fingerprint(model, source.stored_config()) if world.is_main else ""
        root, replaced = recipe.assemble(model, has_weights=has_weights)
        if world.is_main and source.adapter:
            identity += adapter_fingerprint(root, adapters.TRAINED, replaced)
        shell = _shell_of(root, model, source, origin) if will_save else None
        if source.sets_towers_aside:
            towers.remove_towers(model)
        return model, root, identity, shell

    # A large model may take longer to read and probe than `ddp_timeout`.
    model, root, identity, shell = world.on_all(load, patient=True)

    def examine() -> Findings:
        with torch.no_grad(), _all_cores(), _leaving_no_hooks(root), evaluating(root.to(probe_device)):
            traits = probe(
                model, probe_device, try_sharing=options.layout != "padded", prompts=image_prompts, may_upcast=True
            )
            batch = sample_batch(model, probe_device)
            mlps = find_mlps(model, batch) if options.mlp_tiles > 1 else []
            unused = towers.unused_by_text(model, batch) if source.sets_towers_aside and recipe.is_trained else []
        return Findings(identity, list_parameters(root), traits, mlps, unused)

    findings = world.on_main(examine, patient=True)
    if not has_weights:
        mirror(root, findings.parameters)
    for holder in (model, shell.model) if shell else (model,):
        for name in findings.unused:
            holder.get_parameter(name).requires_grad_(False)
    if recipe.is_trained and not any(parameter.requires_grad for parameter in root.parameters()):
        raise UsageError("The adapter is only on layers that images pass through, and the data is text; name others.")
    receive_buffers(root, world)
    return BuiltModel(root, model, findings, shell)


def _hollow_whole(recipe: Recipe) -> PreTrainedModel | None:
    """If only the language model of a vision-language model is loaded: the whole, with just the other weights."""
    source = recipe.source
    if source.with_vision or not source.can_see:
        return None
    if source.adapter or recipe.new_adapter:
        return source.skeleton(whole=True)
    whole = source.load_whole()
    return whole and _hollow_copy(whole, towers.outside_language_model(whole))


def _shell_of(root: nn.Module, model: PreTrainedModel, source: ModelSource, origin: towers.Origin | None) -> Shell:
    kept = towers.outside_language_model(model) if source.sets_towers_aside else []
    if root is model:
        unloaded = source.unloaded_tensors(origin.whole if origin else model) if source.can_see else {}
        return Shell(copied := _hollow_copy(model, kept), copied, origin, unloaded)
    copied = _hollow_copy(root, [parameter for parameter in kept if parameter.requires_grad])
    return Shell(copied, copied.get_base_model(), origin, {})


def _hollow_copy(model: nn.Module, kept: Sequence[nn.Parameter]) -> Any:
    """Only the `kept` parameters have their values."""
    copies = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad) for p in model.parameters()}
    copies |= {id(p): nn.Parameter(p.detach().to("cpu", copy=True), p.requires_grad) for p in kept}
    return copy.deepcopy(model, memo=copies)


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
