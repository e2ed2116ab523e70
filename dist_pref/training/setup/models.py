"""Sets up a run's policy and reference under its backend."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig
from torch import Tensor, nn

from dist_pref.backends.base import Backend
from dist_pref.errors import UsageError
from dist_pref.models import lora
from dist_pref.models.in_memory import InMemorySource
from dist_pref.models.layers import evaluating
from dist_pref.models.load import LoadedModel, Recipe, Shell, load_base_model, twin_of
from dist_pref.models.plan import ExecutionPlan
from dist_pref.models.prepare import PreparedModel, load_on_all, prepare_model
from dist_pref.models.score.moe import balancing_weight
from dist_pref.models.score.scorer import Scorer
from dist_pref.models.source import ModelSource
from dist_pref.models.vocabulary import untrained_among
from dist_pref.parallel.world import World
from dist_pref.training.config import Config
from dist_pref.training.output.manifest import Manifest
from dist_pref.training.reference.cache import cached_reference_logps
from dist_pref.training.reference.remembered import RememberedScores
from dist_pref.training.reference.sync import MovingReference
from dist_pref.training.setup.data import BatchedData
from dist_pref.training.setup.inputs import Inputs

logger = logging.getLogger(__name__)

_TOKENS_SHOWN = 8


@dataclass
class Models:
    policy: Scorer
    shell: Shell | None
    # Of the weights as they were loaded; the reference's is empty if there is none.
    policy_fingerprint: str
    reference_fingerprint: str = ""
    reference: Scorer | None = None
    # In place of `reference`: each dataset's [answers, examples] log-probs, by its digest.
    precomputed: dict[str, Tensor] = field(default_factory=dict)
    # In a training run with a fixed reference, it fills `precomputed` as the reference goes through the data.
    remembered: RememberedScores | None = None
    moving_reference: MovingReference | None = None  # with `sync_ref_model`
    balancing_weight: float = 0.0

    @property
    def plans(self) -> list[ExecutionPlan]:
        """Of the models that score each micro-batch."""
        return [scorer.plan for scorer in (self.policy, self.reference) if scorer]


def policy_recipe(config: Config, inputs: Inputs, *, is_trained: bool) -> Recipe:
    source = inputs.policy
    adapter: LoraConfig | None = None
    if is_trained and config.use_peft and not source.adapter:
        adapter = lora.new_adapter(config, config.model_revision, is_encoder_decoder=source.config.is_encoder_decoder)
    if adapter and config.disable_dropout:  # peft refuses a rate on stacked experts
        adapter.lora_dropout = 0.0
    if is_trained and source.is_quantised and not inputs.trains_adapter:
        raise UsageError("4-bit weights cannot be trained; set use_peft: true.")
    copies = is_trained and source.adapter is not None and config.needs_reference and not config.ref_model_name_or_path
    return Recipe(source, adapter, with_frozen_copy=copies, is_trained=is_trained, seed=config.seed)


def has_base(adapter: str, config: Config, *, fingerprint: str, dtype: str, with_vision: bool) -> bool:
    """Loads the adapter's base model on the host, as its run did."""
    source = ModelSource(adapter, config.model_copy(update={"dtype": dtype}), code_revision=config.code_revision)
    source.with_vision = with_vision
    return load_base_model(Recipe(source), World.alone(on_gpu=False)).fingerprint == fingerprint


def _check_base(source: ModelSource, fingerprint: str, config: Config) -> None:
    """An adapter names its base model by path, where another run may have written since."""
    if source.is_quantised or isinstance(source, InMemorySource):
        return
    trained_on = Manifest.base_of_adapter(Path(source.name))
    if not trained_on or trained_on["fingerprint"] == fingerprint:
        return
    is_loaded_alike = (trained_on["dtype"], trained_on["with_vision"]) == (config.dtype, source.with_vision)
    if (is_loaded_alike and not source.tokens.new) or not has_base(source.name, config, **trained_on):
        raise UsageError(
            f"{source.base.name} is no longer the model that the adapter {source.name} was trained on. Put that model "
            "back, or name its new place in adapter_config.json. To use the adapter on this model all the same, "
            f"take the copy that `dist-pref export {source.name} --output_dir DIR` writes."
        )


def load_models(
    config: Config, inputs: Inputs, backend: Backend, recipe: Recipe, datasets: Sequence[BatchedData]
) -> Models:
    loader = _Loader(config, inputs, backend, datasets)
    if inputs.has_separate_reference(is_trained=recipe.is_trained):
        return loader.with_separate_reference(recipe)
    models = loader.as_policy(loader.prepare(recipe))
    if not config.needs_reference:
        logger.info("Reference: none.")
        return models
    reference = _policy_as_reference(models.policy, recipe, config)
    models.reference_fingerprint = models.policy_fingerprint
    if config.precompute_ref_log_probs:
        models.precomputed = loader.precompute(reference, models.reference_fingerprint)
    else:
        models.reference = reference
    return models


@dataclass(frozen=True)
class _Loader:
    config: Config
    inputs: Inputs
    backend: Backend
    datasets: Sequence[BatchedData]

    def with_separate_reference(self, recipe: Recipe) -> Models:
        """The reference comes first: if its scores are precomputed, it is gone before the policy takes any memory."""
        config, inputs = self.config, self.inputs
        logger.info(
            "Reference: a %s%scopy of %s%s.",
            "" if config.sync_ref_model else "frozen ",
            "sharded " if self.backend.shards_weights else "",
            inputs.reference.name,
            f", moved towards the policy every {config.ref_model_sync_steps} steps" if config.sync_ref_model else "",
        )
        # If both start from the same files, those are read and hashed once.
        base = self._load(recipe) if inputs.reference is inputs.policy else None
        scorer, fingerprint, parameters, _ = self.prepare(
            Recipe(inputs.reference, is_synced=config.sync_ref_model), base and twin_of(base)
        )
        if inputs.reference is not inputs.policy:
            scorer.plan.log("reference")
        reference, precomputed = None, {}
        if config.precompute_ref_log_probs:
            precomputed = self.precompute(scorer, fingerprint)
            self.backend.release(scorer.wrapper)
            del scorer
            gc.collect()
            torch.cuda.empty_cache()
        else:
            reference = scorer

        policy = self.prepare(recipe, base)
        if config.sync_ref_model and [entry[:2] for entry in policy.parameters] != [entry[:2] for entry in parameters]:
            raise UsageError("sync_ref_model needs a reference with the policy's architecture; remove one of the two.")
        return replace(
            self.as_policy(policy),
            reference_fingerprint=fingerprint,
            reference=reference and replace(reference, graphs=policy.scorer.graphs),
            precomputed=precomputed,
        )

    def prepare(self, recipe: Recipe, base: LoadedModel | None = None) -> PreparedModel:
        def check_plan(plan: ExecutionPlan) -> None:
            check_settings_fit(plan, self.config, self.datasets)
            if recipe.is_trained and self.config.layer_memory_gib and not plan.fused_layers:
                raise UsageError(f"layer_memory_gib is for fused layers, and {plan.name} has none here; remove it.")

        base = base or self._load(recipe)
        if recipe.is_trained:
            self._choose_trained_tokens(base, recipe.source)
        return prepare_model(base, recipe, self.backend, self.config, self.inputs.image_prompts, check_plan)

    def _load(self, recipe: Recipe) -> LoadedModel:
        base = load_on_all(recipe, self.backend)
        if recipe.source.adapter:
            self.backend.world.on_main(
                lambda: _check_base(recipe.source, base.fingerprint, self.config), no_timeout=True
            )
        return base

    def _choose_trained_tokens(self, base: LoadedModel, source: ModelSource) -> None:
        """LoRA leaves the embedding and the head frozen, so by itself it cannot teach a token that they do not know."""
        tokenizer, tokens = self.inputs.tokenizer, source.tokens

        def find() -> list[int]:
            special = set(tokenizer.get_added_vocab().values()) - set(tokens.new_ids)
            return untrained_among(base.model, self.datasets[0].data.scored_among(special))

        if tokens.untrained is None:
            is_asked = self.inputs.trains_adapter and self.config.lora_train_untrained_tokens and self.datasets
            found = (
                self.backend.world.on_main(find, no_timeout=True) if is_asked and lora.can_take_tokens(source) else []
            )
            tokens = source.tokens = replace(tokens, untrained=found)
        if tokens.new:
            logger.info("New tokens: %s.", _listed(tokenizer.convert_ids_to_tokens(tokens.new_ids)))
        if tokens.untrained:
            logger.info(
                "The model has never learnt %s, so the adapter also trains those rows of the embedding and the head "
                "(as with lora_trainable_token_indices).",
                _listed(tokenizer.convert_ids_to_tokens(tokens.untrained)),
            )

    def as_policy(self, prepared: PreparedModel) -> Models:
        scorer = prepared.scorer
        scorer.plan.log("policy")
        weight = balancing_weight(scorer.model, scorer.plan.top_k, self.config.router_aux_loss_coef)
        if weight and self.config.max_tokens_per_batch:
            raise UsageError(
                "The experts' balancing loss is taken over a micro-batch, which max_tokens_per_batch would regroup; "
                "remove that key, or set router_aux_loss_coef: 0."
            )
        return Models(scorer, prepared.shell, prepared.fingerprint, balancing_weight=weight)

    def precompute(self, reference: Scorer, fingerprint: str) -> dict[str, Tensor]:
        return {
            part.data.digest: cached_reference_logps(part, reference, fingerprint, self.backend, self.config)
            for batched in self.datasets
            for part in batched.parts
        }


def _listed(tokens: list[str]) -> str:
    more = f" and {len(tokens) - _TOKENS_SHOWN} more" if len(tokens) > _TOKENS_SHOWN else ""
    return ", ".join(tokens[:_TOKENS_SHOWN]) + more


def _policy_as_reference(policy: Scorer, recipe: Recipe, config: Config) -> Scorer:
    if not recipe.is_trained:
        logger.warning("Reference: the model itself, so every reward is 0. Set ref_model_name_or_path to compare.")
        return policy
    copied = recipe.with_frozen_copy
    logger.info("Reference: the policy with %s.", "a frozen copy of its adapter" if copied else "its adapter off")
    switch = partial(lora.switched_to, lora.adapter_layers(policy.model), lora.FROZEN_COPY if copied else None)
    return replace(policy, switch=switch if config.disable_dropout else partial(_evaluating_too, policy.model, switch))


@contextmanager
def _evaluating_too(model: nn.Module, switch: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    with switch(), evaluating(model):
        yield


def check_settings_fit(plan: ExecutionPlan, config: Config, datasets: Sequence[BatchedData]) -> None:
    """Refuses keys that the plan cannot honour on this data."""
    parts = [part for batched in datasets for part in batched.parts]
    if why_padded := next(filter(None, (plan.why_padded(part.data.lengths) for part in parts)), plan.why_no_sharing):
        reason = f"{plan.name} cannot share prompts: {why_padded}"
        if config.sequence_parallel_size > 1:
            raise UsageError(f"{reason}. Sequence parallelism needs that layout; remove sequence_parallel_size.")
        if config.layout == "shared_prompt":
            raise UsageError(f"{reason}. Set layout: padded.")
    for mixer in plan.mixer_kinds:
        heads, unit = (mixer.scan.heads, "heads") if mixer.scan else (mixer.channels, "channels")
        if heads % (size := config.sequence_parallel_size):
            raise UsageError(
                f"sequence_parallel_size {size} must divide the {heads} {unit} of {plan.name}'s recurrent layers."
            )
    if isinstance(plan.head, str):
        asked = {
            "sequence_parallel_size": config.sequence_parallel_size > 1,
            "head_memory_gib": config.is_given("head_memory_gib"),
        }
        for key, is_asked in asked.items():
            if is_asked:
                raise UsageError(f"{plan.name}'s head cannot be fused: {plan.head}. {key} needs that; remove it.")
    for part in parts:
        part.batching.check_fits(part.data.lengths, plan.layout_for(part.data.lengths))
