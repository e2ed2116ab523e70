"""Loads a run's policy and reference, and sets them up under its backend."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig
from torch import nn

from dist_pref.backends.base import Backend
from dist_pref.errors import UsageError
from dist_pref.models import lora
from dist_pref.models.in_memory import InMemorySource
from dist_pref.models.layers import evaluating
from dist_pref.models.load import LoadedModel, LoadSpec, Shell, load_base_model, sharing_tensors
from dist_pref.models.plan import ExecutionPlan
from dist_pref.models.prepare import ImagePrompts, PreparedModel, Probed, load_on_all, prepare_model
from dist_pref.models.score.moe import balancing_weight
from dist_pref.models.score.scorer import Scorer
from dist_pref.models.source import ModelSource
from dist_pref.models.vocabulary import untrained_among
from dist_pref.parallel.broadcast import ParameterEntry
from dist_pref.parallel.world import World
from dist_pref.training.config import Config
from dist_pref.training.output.manifest import Manifest
from dist_pref.training.planning import Planning, agreed_gpu_bytes
from dist_pref.training.reference.reference import Reference
from dist_pref.training.setup.data import BatchedData
from dist_pref.training.setup.inputs import Inputs
from dist_pref.training.setup.sources import Sources

logger = logging.getLogger(__name__)

_TOKENS_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class Models:
    policy: Scorer
    reference: Reference | None
    # What the policy was loaded from. Both include the tokens that were found to be untrained.
    inputs: Inputs
    spec: LoadSpec
    fingerprint: str  # of the policy's weights as they were loaded
    shell: Shell | None  # on rank 0, if the policy is trained
    balancing_weight: float  # of the experts' balancing loss, or 0
    were_probed_with_images: bool
    planning: Planning

    @property
    def reference_fingerprint(self) -> str:
        return self.reference.fingerprint if self.reference else ""

    @property
    def scorers(self) -> list[Scorer]:
        """The models that are held, and that may score a micro-batch."""
        return [scorer for scorer in (self.policy, self.reference and self.reference.scorer) if scorer]

    @property
    def plans(self) -> list[ExecutionPlan]:
        """The plans of the models that will score further rows. It does not matter when a model is freed."""
        is_done = self.reference and self.reference.has_scored_all
        return [self.policy.plan] if is_done else [scorer.plan for scorer in self.scorers]

    def check_can_score(self, batched: BatchedData) -> None:
        """Refuses data that the models cannot score. This is for data that came after set-up, such as a stream's."""
        if batched.data.with_images and not self.were_probed_with_images:
            raise UsageError(
                f"{batched.data.label} has images, but none in its first window, on which the model was checked; "
                "start a new run with a larger streaming_buffer_size."
            )
        for plan in self.plans:
            _check_settings_fit(plan, self.inputs.config, [batched])


def policy_spec(config: Config, sources: Sources, *, is_trained: bool) -> LoadSpec:
    source = sources.policy
    adapter: LoraConfig | None = None
    if is_trained and config.use_peft and not source.adapter:
        adapter = lora.new_adapter(config, config.model_revision, source)
    if source.lacks_head and not (is_trained or source.adapter):
        raise UsageError(
            f"{source.name} is a language model, so its rewards would be random. Give a trained reward model, "
            "such as the output_dir of a run with task: reward."
        )
    if adapter and config.disable_dropout:  # peft refuses a dropout rate on stacked experts
        adapter.lora_dropout = 0.0
    if is_trained and (source.is_quantised or config.load_in_4bit) and not (adapter or source.adapter):
        raise UsageError("4-bit weights cannot be trained; set use_peft: true.")
    copies = is_trained and source.adapter is not None and config.needs_reference and not config.ref_model_name_or_path
    return LoadSpec(source, adapter, with_frozen_copy=copies, is_trained=is_trained, seed=config.seed)


def load_models(
    inputs: Inputs, backend: Backend, spec: LoadSpec, datasets: Sequence[BatchedData], gpu_bytes: int = 0
) -> Models:
    """`datasets` are all that the models will score, the training data first. A resumed run gives its `gpu_bytes`."""
    config, gpu_bytes = inputs.config, agreed_gpu_bytes(backend.world, gpu_bytes)
    loader = _Loader(inputs, backend, datasets, _image_prompts(datasets, config))
    base, probed, reference, reference_parameters = None, None, None, list[ParameterEntry]()

    # A separate reference comes first. If its scores are precomputed, it is gone before the policy takes any memory.
    if inputs.sources.has_separate_reference(config, is_trained=spec.is_trained):
        _log_separate_reference(inputs, backend)
        if inputs.reference is inputs.policy:  # then neither has an adapter, and both are read, hashed and probed once
            base = loader.load(spec)
        reference, reference_parameters, probed = loader.separate_reference(base)
        is_alone = inputs.sources.precomputes_named_reference(config)
        loader.precompute_if_asked(reference, Planning(inputs, spec, backend, gpu_bytes, for_reference_alone=is_alone))

    base = base or loader.load(spec)
    if spec.is_trained:
        spec = replace(spec, source=loader.with_untrained_tokens(base))
    policy = loader.prepare(spec, base, probed)
    del base
    if config.sync_ref_model and _shapes(policy.parameters) != _shapes(reference_parameters):
        raise UsageError("sync_ref_model needs a reference with the policy's architecture; remove one of the two.")
    policy.scorer.plan.log("reward model" if config.is_reward else "policy")
    weight = balancing_weight(policy.scorer.model, policy.scorer.plan.top_k, config.router_aux_loss_coef)
    planning = Planning(inputs, spec, backend, gpu_bytes, lambda: policy.scorer.guard.falls_back)

    if reference:
        reference.share_graphs_with(policy.scorer)
    elif config.needs_reference:
        scorer = _policy_as_reference(policy.scorer, spec, config)
        reference = Reference(scorer, policy.fingerprint, config, is_policy=True)
        loader.precompute_if_asked(reference, planning)
    else:
        logger.info("Reference: none.")
    return Models(
        policy=policy.scorer,
        reference=reference,
        inputs=inputs.with_policy(spec.source),
        spec=spec,
        fingerprint=policy.fingerprint,
        shell=policy.shell,
        balancing_weight=weight,
        were_probed_with_images=bool(loader.image_prompts),
        planning=planning,
    )


@dataclass(frozen=True)
class _Loader:
    inputs: Inputs
    backend: Backend
    datasets: Sequence[BatchedData]
    image_prompts: ImagePrompts

    def load(self, spec: LoadSpec) -> LoadedModel:
        base = load_on_all(spec, self.backend)
        if spec.source.adapter:
            check = partial(_check_base, spec.source, base.fingerprint, self.inputs.config)
            self.backend.world.on_main(check, no_timeout=True)
        return base

    def prepare(self, spec: LoadSpec, base: LoadedModel, probed: Probed | None = None) -> PreparedModel:
        config = self.inputs.config

        def check_plan(plan: ExecutionPlan) -> None:
            _check_settings_fit(plan, config, self.datasets)
            if spec.is_trained and config.layer_memory_gib and not plan.fused_layers:
                raise UsageError(f"layer_memory_gib is for fused layers, and {plan.name} has none here; remove it.")

        longest = self._longest_sequence()
        return prepare_model(base, spec, self.backend, config, self.image_prompts, check_plan, longest, probed)

    def _longest_sequence(self) -> float:
        if self.inputs.config.streaming:  # most rows have not been read yet
            return self.inputs.max_length or math.inf
        parts = (part for batched in self.datasets for part in batched.parts)
        return max((part.data.lengths.longest_sequences.max(initial=0) for part in parts), default=math.inf)

    def separate_reference(
        self, policy_base: LoadedModel | None
    ) -> tuple[Reference, list[ParameterEntry], Probed | None]:
        """Also returns the reference's parameters and, if it is made from `policy_base`, what its probes found."""
        config = self.inputs.config
        spec = LoadSpec(self.inputs.reference, is_synced=config.sync_ref_model)
        prepared = self.prepare(spec, sharing_tensors(policy_base) if policy_base else self.load(spec))
        if not policy_base:
            prepared.scorer.plan.log("reference")
        reference = Reference(prepared.scorer, prepared.fingerprint, config, is_policy=False)
        return reference, prepared.parameters, prepared.probed if policy_base else None

    def precompute_if_asked(self, reference: Reference, planning: Planning) -> None:
        if self.inputs.config.precompute_ref_log_probs:
            reference.precompute(self.datasets, planning)
            reference.free_model()
            torch.cuda.empty_cache()

    def with_untrained_tokens(self, base: LoadedModel) -> ModelSource:
        """Returns the policy's source, with the special tokens that the data scores but the model has never learnt.

        LoRA freezes the embedding and the head, so the adapter must also train those tokens' rows.
        """
        inputs, source, tokens = self.inputs, self.inputs.policy, self.inputs.policy.tokens

        def find() -> list[int]:
            special = set(inputs.tokenizer.get_added_vocab().values()) - set(tokens.new_ids)
            return untrained_among(base.model, self.datasets[0].data.scored_among(special))

        untrained = tokens.untrained
        is_asked = inputs.trains_adapter and inputs.config.lora_train_untrained_tokens and self.datasets
        if untrained is None and is_asked and lora.can_take_tokens(source):
            untrained = self.backend.world.on_main(find, no_timeout=True)
        if tokens.new:
            logger.info("New tokens: %s.", _listed(inputs.tokenizer.convert_ids_to_tokens(tokens.new_ids)))
        if untrained:
            logger.info(
                "The model has never learnt %s, so the adapter also trains those rows of the embedding and the head "
                "(as with lora_trainable_token_indices).",
                _listed(inputs.tokenizer.convert_ids_to_tokens(untrained)),
            )
        return source.changed(tokens=replace(tokens, untrained=untrained or []))


def _image_prompts(datasets: Sequence[BatchedData], config: Config) -> ImagePrompts:
    """Returns real prompts with images, for the probes. If a batch may have rows without images, so does the probe."""
    with_images = [batched.data for batched in datasets if batched.data.with_images]
    if not with_images:
        return []
    dummy, images = with_images[0].dummy
    assert images
    never_mixes = all(data.has_image.all() for data in with_images) and not config.streaming
    return [(dummy.prompt_ids, images)] * (2 if never_mixes else 1)


def _log_separate_reference(inputs: Inputs, backend: Backend) -> None:
    config = inputs.config
    logger.info(
        "Reference: a %s%scopy of %s%s.",
        "" if config.sync_ref_model else "frozen ",
        "sharded " if backend.shards_weights else "",
        inputs.reference.name,
        f", moved towards the policy every {config.ref_model_sync_steps} steps" if config.sync_ref_model else "",
    )


def _shapes(parameters: list[ParameterEntry]) -> list[tuple[object, ...]]:
    return [entry[:2] for entry in parameters]


def _listed(tokens: list[str]) -> str:
    more = f" and {len(tokens) - _TOKENS_SHOWN} more" if len(tokens) > _TOKENS_SHOWN else ""
    return ", ".join(tokens[:_TOKENS_SHOWN]) + more


def _policy_as_reference(policy: Scorer, spec: LoadSpec, config: Config) -> Scorer:
    if not spec.is_trained:
        logger.warning(
            "Reference: the model itself, so every reward is 0. Set ref_model_name_or_path to compare, or score a "
            "run's result with `dist-pref eval RUN`."
        )
        return policy
    copied = spec.with_frozen_copy
    logger.info("Reference: the policy with %s.", "a frozen copy of its adapter" if copied else "its adapter off")
    switch = partial(lora.switched_to, lora.adapter_layers(policy.model), lora.FROZEN_COPY if copied else None)
    return replace(policy, switch=switch if config.disable_dropout else partial(_evaluating_too, policy.model, switch))


@contextmanager
def _evaluating_too(model: nn.Module, switch: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    with switch(), evaluating(model):
        yield


def has_base(adapter: str, config: Config, *, fingerprint: str, dtype: str, with_vision: bool) -> bool:
    """Whether the adapter's base model has this fingerprint, when it is loaded on the host as the adapter's run did."""
    source = ModelSource(adapter, config.model_copy(update={"dtype": dtype}), code_revision=config.code_revision)
    spec = LoadSpec(source.changed(with_vision=with_vision))
    return load_base_model(spec, World.alone(on_gpu=False)).fingerprint == fingerprint


def _check_base(source: ModelSource, fingerprint: str, config: Config) -> None:
    """Refuses an adapter whose base model has changed. Another run may have written to the path that it names."""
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


def _check_settings_fit(plan: ExecutionPlan, config: Config, datasets: Sequence[BatchedData]) -> None:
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
    if why_unfused := plan.head.why_unfused:
        asked = {
            "sequence_parallel_size": config.sequence_parallel_size > 1,
            "head_memory_gib": config.is_given("head_memory_gib"),
        }
        for key, is_asked in asked.items():
            if is_asked:
                raise UsageError(f"{plan.name}'s head cannot be fused: {why_unfused}. {key} needs that; remove it.")
    for part in parts:
        part.planner.check_fits(part.data.lengths, plan.layout_for(part.data.lengths))
