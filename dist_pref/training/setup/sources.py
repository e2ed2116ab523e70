"""Where a run's models, tokenizer and datasets come from. Opening these reads small files only, and no weights."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from dist_pref.errors import UsageError
from dist_pref.models.in_memory import InMemorySource
from dist_pref.models.lora import check_adapter, check_settings_agree
from dist_pref.models.source import ModelSource
from dist_pref.training.config import Config
from dist_pref.training.setup.objects import Objects


@dataclass(frozen=True)
class Sources:
    policy: ModelSource
    reference: ModelSource  # the same object as `policy`, unless the config names a reference
    # The tokenizer as the model or the caller has it, before `chat_template_path` and `eos_token` change it.
    tokenizer: PreTrainedTokenizerBase
    given_processor: ProcessorMixin | None
    is_tokenizer_given: bool
    tables: Mapping[str, Any]  # see `Objects.tables`

    @classmethod
    def open(cls, config: Config, objects: Objects | None = None) -> Self:
        objects = objects or Objects()
        config.check_has_model()
        revisions = config.model_revision, config.code_revision
        policy = reference = _model_source(objects.model, config.model_name_or_path, config, *revisions)
        given = copy.deepcopy(objects.tokenizer)
        processor = given if isinstance(given, ProcessorMixin) else None
        tokenizer = policy.tokenizer() if given is None else getattr(processor, "tokenizer", given)
        if config.ref_model_name_or_path:
            revisions = config.ref_model_revision, config.ref_model_revision and config.code_revision
            reference = _model_source(objects.ref_model, config.ref_model_name_or_path, config, *revisions)
        sources = cls(policy, reference, tokenizer, processor, given is not None, objects.tables)
        sources.check(config)
        return sources

    def with_both(self, change: Callable[[ModelSource], ModelSource]) -> Self:
        policy = change(self.policy)
        reference = policy if self.reference is self.policy else change(self.reference)
        return replace(self, policy=policy, reference=reference)

    def with_policy(self, policy: ModelSource) -> Self:
        """Replaces the policy's source, and the reference's too if the two are the same."""
        return self.with_both(lambda source: policy if source is self.policy else source)

    def model_names(self, config: Config) -> list[str]:
        """Returns every folder or hub name that the run reads a model from, including the base models of adapters."""
        asked = config.model_name_or_path, config.ref_model_name_or_path
        read = (name for source in (self.policy, self.reference) for name in (source.name, source.base.name))
        return [*filter(None, asked), *read]

    def trains_adapter(self, config: Config) -> bool:
        return config.use_peft or self.policy.adapter is not None

    def has_separate_reference(self, config: Config, *, is_trained: bool) -> bool:
        """Whether the reference needs weights of its own."""
        return config.needs_reference and bool(
            config.ref_model_name_or_path or (is_trained and not self.trains_adapter(config))
        )

    def holds_reference(self, config: Config, *, is_trained: bool) -> bool:
        """Whether the reference's own weights take memory beside the policy's."""
        return self.has_separate_reference(config, is_trained=is_trained) and not config.precompute_ref_log_probs

    def precomputes_named_reference(self, config: Config) -> bool:
        """Whether a model with sizes of its own has the GPUs to itself, before the policy is loaded."""
        return self.has_separate_reference(config, is_trained=False) and config.precompute_ref_log_probs

    def runs_one_family_at_once(self, config: Config) -> bool:
        return config.precompute_ref_log_probs or type(self.policy.config) is type(self.reference.config)

    def check(self, config: Config) -> None:
        policy, reference = self.policy, self.reference
        if reference.config.is_encoder_decoder != policy.config.is_encoder_decoder:
            raise UsageError("Only one of the policy and the reference is an encoder-decoder; use two of one kind.")
        if config.keep_vision_tower and not policy.can_see:
            raise UsageError(f"{policy.name} is not a vision-language model; remove keep_vision_tower.")
        for source in (policy, reference):
            if source.adapter:
                check_adapter(source.adapter, source.name)
        if policy.adapter:
            check_settings_agree(policy.adapter, config)
        if config.sync_ref_model and (self.trains_adapter(config) or reference.adapter):
            raise UsageError("sync_ref_model mixes whole weights, so it cannot serve LoRA; remove one of the two.")


def _model_source(given: Any, name: str, config: Config, *revisions: str | None) -> ModelSource:
    if isinstance(given, str | None):
        return ModelSource(given or name, config, *revisions)
    return InMemorySource(given, config)
