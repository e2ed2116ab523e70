"""Sets up a run's policy and reference under its backend."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from peft import LoraConfig
from torch import Tensor, nn

from dist_pref.backends.base import Backend
from dist_pref.data.layout import Layout
from dist_pref.errors import UsageError
from dist_pref.kernels.autograd import kernels_for
from dist_pref.models import adapters
from dist_pref.models.attention import IMPLEMENTATION
from dist_pref.models.building import BuiltModel, Recipe, build_model
from dist_pref.models.scoring import Scorer
from dist_pref.models.tiling import tile_mlps
from dist_pref.models.training_mode import checkpoint_layers, decoder_layers, evaluating, turn_dropout_off
from dist_pref.training.config import Config
from dist_pref.training.inputs import Inputs
from dist_pref.training.reference_cache import Reading, cached_reference_logps

logger = logging.getLogger(__name__)


@dataclass
class Models:
    policy: Scorer
    shell: nn.Module | None
    # Of the weights as they were loaded; the reference's is empty if there is none.
    policy_fingerprint: str
    reference_fingerprint: str = ""
    reference: Scorer | None = None
    # In place of `reference`: each dataset's [2, pairs] log-probs, by its digest.
    precomputed: dict[str, Tensor] = field(default_factory=dict)

    @property
    def layouts(self) -> set[Layout]:
        return {scorer.layout for scorer in (self.policy, self.reference) if scorer}


def policy_recipe(config: Config, inputs: Inputs, *, is_trained: bool) -> Recipe:
    source = inputs.policy
    adapter: LoraConfig | None = None
    if is_trained and config.use_peft and not source.adapter:
        adapter = adapters.new_adapter(config, config.model_revision)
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
        reference = replace(reference, switch=partial(_as_reference, reference.model, adapter, config.disable_dropout))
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
        world = self.backend.world
        device = torch.device("cpu") if self.backend.shards_weights else world.device
        return build_model(recipe, world, self.inputs.vocab_size, self.config, probe_device=device)

    def policy(self, built: BuiltModel, recipe: Recipe) -> Models:
        scorer = self.trained(built) if recipe.is_trained else self.frozen(built)
        name, shape = kernels_for(self.backend.world.device).NAME, scorer.head_shape
        logger.info("Head: fused, in %s; scale %.6g, soft cap %s.", name, shape.scale, shape.softcap or "none")
        if scorer.layout == "shared_prompt":
            logger.info("Layout: shared_prompt (no padding, each prompt once); it matches the model's own forward.")
        elif self.config.layout == "padded":
            logger.info("Layout: padded, as the config asks.")
        if getattr(built.model.config.get_text_config(), "router_aux_loss_coef", 0):
            logger.warning("The experts' balancing loss (router_aux_loss_coef) is not part of the objective.")
        return Models(scorer, built.shell, built.findings.fingerprint)

    def trained(self, built: BuiltModel) -> Scorer:
        layout = self._fit_to_run(built)
        if self.config.disable_dropout:
            turn_dropout_off(built.root)
        if self.config.gradient_checkpointing:
            checkpoint_layers(built.model, offload=self.config.activation_offloading)
        return self._scorer(built, layout, self.backend.wrap_policy(built.root, decoder_layers(built.model)))

    def frozen(self, built: BuiltModel) -> Scorer:
        layout, layers = self._fit_to_run(built), decoder_layers(built.model)
        wrapper = self.backend.wrap_frozen(built.root, layers, will_be_written=self.config.sync_ref_model)
        return self._scorer(built, layout, wrapper)

    def precompute(self, reference: Callable[[], Scorer], fingerprint: str) -> dict[str, Tensor]:
        return {
            reading.data.digest: cached_reference_logps(reading, reference, fingerprint, self.backend, self.config)
            for reading in self.readings
        }

    def _scorer(self, built: BuiltModel, layout: Layout, wrapper: nn.Module) -> Scorer:
        return Scorer(
            wrapper=wrapper,
            model=built.model,
            layout=layout,
            head_shape=built.findings.head_shape,
            head_memory_gib=self.config.head_memory_gib,
        )

    def _fit_to_run(self, built: BuiltModel) -> Layout:
        layout = self._use_best_layout(built)
        for reading in self.readings:
            reading.batching.check_fits(reading.data.lengths, layout)
        if self.config.mlp_tiles > 1:
            tile_mlps(built.model, built.findings.mlps, self.config.mlp_tiles)
        return layout

    def _use_best_layout(self, built: BuiltModel) -> Layout:
        if self.config.layout == "padded":
            return "padded"
        if built.findings.why_no_sharing:
            reason = f"{type(built.model).__name__} cannot share prompts: {built.findings.why_no_sharing}"
            if self.config.sequence_parallel_size > 1:
                raise UsageError(f"{reason}. Sequence parallelism needs that layout; remove sequence_parallel_size.")
            if self.config.layout == "shared_prompt":
                raise UsageError(f"{reason}. Set layout: padded.")
            logger.warning("Layout: padded. %s.", reason)
            return "padded"
        built.model.set_attn_implementation(IMPLEMENTATION)
        return "shared_prompt"


@contextmanager
def _as_reference(model: nn.Module, adapter: str | None, has_no_dropout: bool) -> Iterator[None]:
    with adapters.switched_to(model, adapter), nullcontext() if has_no_dropout else evaluating(model):
        yield
