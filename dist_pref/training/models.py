"""Sets up a run's policy and reference under its backend."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
import torch
from peft import LoraConfig
from torch import Tensor, nn

from dist_pref.backends.base import Backend
from dist_pref.backends.read_back import LoadedWeights
from dist_pref.data.layout import Layout
from dist_pref.errors import UsageError
from dist_pref.models import adapters
from dist_pref.models.building import BuiltModel, Recipe, Shell, build_model
from dist_pref.models.changes import FallbackGuard
from dist_pref.models.experts import blocks_of_separate_experts, give_every_expert_a_gradient
from dist_pref.models.fusing import announce_fusing, fuse_parts, fuse_weights
from dist_pref.models.scoring import Scorer
from dist_pref.models.tiling import tile_mlps
from dist_pref.models.training_mode import checkpoint_layers, decoder_layers, evaluating, turn_dropout_off
from dist_pref.models.traits import balancing_weight
from dist_pref.training.config import Config
from dist_pref.training.fitting import check_settings_fit
from dist_pref.training.inputs import Inputs
from dist_pref.training.reference_cache import Reading, cached_reference_logps

logger = logging.getLogger(__name__)


@dataclass
class Models:
    policy: Scorer
    shell: Shell | None
    # Of the weights as they were loaded; the reference's is empty if there is none.
    policy_fingerprint: str
    reference_fingerprint: str = ""
    reference: Scorer | None = None
    # In place of `reference`: each dataset's [2, pairs] log-probs, by its digest.
    precomputed: dict[str, Tensor] = field(default_factory=dict)
    balancing_weight: float = 0.0

    def layouts(self, lengths: np.ndarray) -> list[Layout]:
        return [scorer.traits.layout_for(lengths) for scorer in (self.policy, self.reference) if scorer]


def policy_recipe(config: Config, inputs: Inputs, *, is_trained: bool) -> Recipe:
    source = inputs.policy
    adapter: LoraConfig | None = None
    if is_trained and config.use_peft and not source.adapter:
        adapter = adapters.new_adapter(
            config, config.model_revision, is_encoder_decoder=source.config.is_encoder_decoder
        )
    if adapter and config.disable_dropout:  # peft refuses a rate on stacked experts
        adapter.lora_dropout = 0.0
    if is_trained and source.is_quantised and not inputs.trains_adapter:
        raise UsageError("4-bit weights cannot be trained; set use_peft: true.")
    copies = is_trained and source.adapter is not None and config.needs_reference and not config.ref_model_name_or_path
    return Recipe(source, adapter, with_frozen_copy=copies, is_trained=is_trained, seed=config.seed)


def load_models(
    config: Config, inputs: Inputs, backend: Backend, recipe: Recipe, readings: Sequence[Reading]
) -> Models:
    loader = _Loader(config, inputs, backend, readings)
    if inputs.has_separate_reference(is_trained=recipe.is_trained):
        return loader.with_separate_reference(recipe)
    models = loader.policy(loader.build(recipe), recipe)
    if not config.needs_reference:
        logger.info("Reference: none.")
        return models

    reference = models.policy
    if recipe.is_trained:
        copied = recipe.with_frozen_copy
        logger.info("Reference: the policy with %s.", "a frozen copy of its adapter" if copied else "its adapter off")
        adapter = adapters.FROZEN_COPY if copied else None
        switch = partial(adapters.layers_switched_to, adapters.adapter_layers(reference.model), adapter)
        if not config.disable_dropout:
            switch = partial(_evaluating_too, reference.model, switch)
        reference = replace(reference, switch=switch)
    else:
        logger.warning("Reference: the model itself, so every reward is 0. Set ref_model_name_or_path to compare.")
    models.reference_fingerprint = models.policy_fingerprint
    if config.precompute_ref_log_probs:
        models.precomputed = loader.precompute(lambda: reference, models.reference_fingerprint)
    else:
        models.reference = reference
    return models


@dataclass(frozen=True)
class _Loader:
    config: Config
    inputs: Inputs
    backend: Backend
    readings: Sequence[Reading]

    def with_separate_reference(self, recipe: Recipe) -> Models:
        """The reference comes first: if its scores are precomputed, it is gone before the policy takes any memory."""
        config = self.config
        logger.info(
            "Reference: a %s%scopy of %s%s.",
            "" if config.sync_ref_model else "frozen ",
            "sharded " if self.backend.shards_weights else "",
            self.inputs.reference.name,
            f", moved towards the policy every {config.ref_model_sync_steps} steps" if config.sync_ref_model else "",
        )
        built = self.build(Recipe(self.inputs.reference))
        findings, reference, precomputed = built.findings, None, {}
        if self.inputs.reference is not self.inputs.policy:
            findings.traits.warn_of_slow_paths()
        if config.precompute_ref_log_probs:
            scorer = cache(partial(self.frozen, built))  # if every score is on disk, it is never spread
            precomputed = self.precompute(scorer, findings.fingerprint)
            if scorer.cache_info().currsize:
                self.backend.release(scorer().wrapper)
            del scorer, built
            gc.collect()
            torch.cuda.empty_cache()
        else:
            reference = self.frozen(built)

        built = self.build(recipe)
        if config.sync_ref_model and [entry[:2] for entry in built.findings.parameters] != [
            entry[:2] for entry in findings.parameters
        ]:
            raise UsageError("sync_ref_model needs a reference with the policy's architecture; remove one of the two.")
        models = self.policy(built, recipe)
        return replace(models, reference_fingerprint=findings.fingerprint, reference=reference, precomputed=precomputed)

    def build(self, recipe: Recipe) -> BuiltModel:
        backend = self.backend
        if recipe.source.is_quantised and backend.shards_weights:
            raise UsageError(f"{backend.name} cannot shard 4-bit weights; use backend ddp, zero1 or zero2.")
        device = torch.device("cpu") if backend.shards_weights else backend.world.device
        built = build_model(
            recipe, backend.world, self.config, probe_device=device, image_prompts=self.inputs.image_prompts
        )
        check_settings_fit(built.findings.traits, self.config, self.readings)
        fuse_parts(built.model, backend.world.device)
        if self.config.mlp_tiles > 1:
            tile_mlps(built.model, built.findings.mlps, self.config.mlp_tiles)
        return built

    def policy(self, built: BuiltModel, recipe: Recipe) -> Models:
        findings = built.findings
        weight = balancing_weight(built.model, findings.traits, self.config.router_aux_loss_coef)
        if weight and self.config.max_tokens_per_batch:
            raise UsageError(
                "The experts' balancing loss is taken over a micro-batch, which max_tokens_per_batch would regroup; "
                "remove that key, or set router_aux_loss_coef: 0."
            )
        scorer = self.trained(built) if recipe.is_trained else self.frozen(built)
        findings.traits.announce(self.backend.world.device, self.backend.compute_dtype or built.model.dtype)
        return Models(scorer, built.shell, findings.fingerprint, balancing_weight=weight)

    def trained(self, built: BuiltModel) -> Scorer:
        if self.config.disable_dropout:
            turn_dropout_off(built.root)
        for block in blocks_of_separate_experts(built.model):
            give_every_expert_a_gradient(block)
        if self.config.gradient_checkpointing:
            checkpoint_layers(built.model, offload=self.config.activation_offloading)
        layers = decoder_layers(built.model)
        loaded = LoadedWeights(built.root, self.backend)
        wrapper = self.backend.wrap_policy(built.root, layers)
        loaded.check_held_by(wrapper)
        return self._scorer(built, layers, wrapper)

    def frozen(self, built: BuiltModel) -> Scorer:
        layers = decoder_layers(built.model)
        loaded = LoadedWeights(built.root, self.backend)
        wrapper = self.backend.wrap_frozen(built.root, layers, will_be_written=self.config.sync_ref_model)
        loaded.check_held_by(wrapper)
        return self._scorer(built, layers, wrapper)

    def precompute(self, reference: Callable[[], Scorer], fingerprint: str) -> dict[str, Tensor]:
        return {
            reading.data.digest: cached_reference_logps(reading, reference, fingerprint, self.backend, self.config)
            for reading in self.readings
        }

    def _scorer(self, built: BuiltModel, layers: list[nn.Module], wrapper: nn.Module) -> Scorer:
        dtype, guard = self.backend.compute_dtype, FallbackGuard()
        narrow_to = None if self.backend.casts_weights or self.config.sync_ref_model else dtype
        fused = fuse_weights(
            built.model,
            layers,
            self.config,
            guard,
            is_mixed=dtype is not None,
            is_sliced=self.config.sequence_parallel_size > 1,
            narrow_to=narrow_to,
            may_move_weights=not self.backend.casts_weights,
        )
        guard.compare_ranks(built.model, self.backend.world)
        traits, memory = built.findings.traits, self.config.head_memory_gib
        if any(parameter.requires_grad for parameter in wrapper.parameters()):
            announce_fusing(0 if traits.why_no_sharing else fused, len(layers), self.config)
        return Scorer(wrapper=wrapper, model=built.model, traits=traits, head_memory_gib=memory, guard=guard)


@contextmanager
def _evaluating_too(model: nn.Module, switch: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    with switch(), evaluating(model):
        yield
