"""Everything a run reads before any weights: model configs, the tokenizer and the data."""

import logging
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import ProcessorMixin

from dist_pref.data.batch.plan import Batching
from dist_pref.data.cache import hash_saved, prepared_pairs
from dist_pref.data.dataset import PairDataset
from dist_pref.data.read.images import ImagePrompt
from dist_pref.data.read.sources import Origin, Source
from dist_pref.data.tokenize.encoding import CausalEncoding, EncoderDecoderEncoding, VisionEncoding
from dist_pref.data.tokenize.workers import RowReader
from dist_pref.errors import UsageError
from dist_pref.models.lora import check_adapter, check_settings_agree
from dist_pref.models.source import ModelSource
from dist_pref.training.config import Config

logger = logging.getLogger(__name__)


class Inputs:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.policy = ModelSource(config.model_name_or_path, config, config.model_revision, config.code_revision)
        self.tokenizer = self.policy.tokenizer()
        if config.chat_template_path:
            try:
                self.tokenizer.chat_template = Path(config.chat_template_path).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UsageError(f"Cannot read chat_template_path: {error}") from error
        if "strftime_now" in str(self.tokenizer.chat_template) and "date_string" not in config.chat_template_kwargs:
            logger.warning(
                "The chat template writes today's date, so a resume on another day may find that the data has changed. "
                "Set the date in chat_template_kwargs (Llama's key is date_string)."
            )
        self._hash_saved = cache(hash_saved)
        self.processor: ProcessorMixin | None = None
        # Real prompts with images, for the probes.
        self.image_prompts: list[tuple[list[int], ImagePrompt]] = []
        self.reference = self.policy
        if config.ref_model_name_or_path:
            self.reference = ModelSource(config.ref_model_name_or_path, config)
            self._check_shared_vocabulary()
        if self.reference.config.is_encoder_decoder != self.policy.config.is_encoder_decoder:
            raise UsageError("Only one of the policy and the reference is an encoder-decoder; use two of one kind.")
        if config.keep_vision_tower and not self.policy.can_see:
            raise UsageError(f"{self.policy.name} is not a vision-language model; remove keep_vision_tower.")
        self._check_adapters()
        self.vocab_size = min(self.policy.vocab_size, self.reference.vocab_size)

    def train_source(self) -> Source:
        config = self.config
        if config.dataset_name is None:
            raise UsageError("dataset_name is required: set it in the config file or with --dataset_name.")
        return self._source(config.dataset_name, config.dataset_train_split)

    def eval_source(self, *, held_out: bool) -> Source:
        """With `held_out`, never fall back on the training data."""
        config = self.config
        name = config.eval_dataset_name or config.dataset_name
        if name is None:
            raise UsageError("There is nothing to score: set eval_dataset_name or dataset_name.")
        split = config.dataset_test_split
        if split is None and not config.eval_dataset_name:
            if held_out:
                split = "test"
            elif config.is_given("dataset_train_split"):
                split = config.dataset_train_split
        return self._source(name, split)

    def _source(self, name: str, split: str | None) -> Source:
        subset = self.config.dataset_config if self.config.dataset_name in (name, None) else None
        return Source(name, subset, split, streams=self.config.streaming)

    def reader(self, source: Source) -> RowReader:
        return RowReader(source, self.encoding(source.origin), self.vocab_size, self.config)

    def prepare(self, source: Source) -> PairDataset:
        reader = self.reader(source)
        tokenizer_hash = self._hash_saved(reader.encoding.processor or self.tokenizer)
        return self.admit(prepared_pairs(reader, tokenizer_hash), before_probes=True)

    def admit(self, data: PairDataset, *, before_probes: bool) -> PairDataset:
        """Refuses pairs that the models cannot take."""
        if data.with_images and self.config.sequence_parallel_size > 1:
            raise UsageError(
                f"{data.label} has images, which cannot be split over ranks; remove sequence_parallel_size."
            )
        if data.with_images and not self.image_prompts:
            pair, image_prompt = data.dummy_pair
            if not (before_probes and image_prompt):
                raise UsageError(
                    f"{data.label} has images, but none in its first window, on which the model was checked; "
                    "start a new run with a larger streaming_buffer_size."
                )
            # If batches may mix pairs with and without images, so does the probe.
            never_mixes = data.has_image.all() and not self.config.streaming
            self.image_prompts = [(pair.prompt_ids, image_prompt)] * (2 if never_mixes else 1)
        prompts, answers = data.lengths[:, 0], data.lengths[:, 1:].max(1)
        longest = (np.maximum(prompts, answers) if self.policy.config.is_encoder_decoder else prompts + answers).max()
        for source in (self.policy, self.reference):
            if source.max_positions and longest > source.max_positions:
                raise UsageError(
                    f"{data.label} has a sequence of {longest} tokens, but {source.name} has only "
                    f"{source.max_positions} positions; set max_length to that."
                )
        return data

    def encoding(self, origin: Origin) -> CausalEncoding:
        if origin.has_image_column:
            for source in (self.policy, self.reference):
                if not source.can_see:
                    raise UsageError(
                        f"{origin.label} has a column of images, but {source.name} is not a decoder-only "
                        "vision-language model; use one, or remove the column."
                    )
                source.with_vision = source.keeps_towers = True
            if type(self.reference.config) is not type(self.policy.config):
                raise UsageError("The reference gets the policy's processed images, so must be of the same kind.")
        if origin.has_image_column or self.policy.needs_processor:
            self.processor = self.processor or self._load_processor()
            return VisionEncoding(self.processor, self.config, text_is_chat=origin.has_image_column)
        kind = EncoderDecoderEncoding if self.policy.config.is_encoder_decoder else CausalEncoding
        return kind(self.tokenizer, self.config)

    def hold_towers_as(self, were_set_aside: bool) -> None:
        """A resumed run trains the same parameters as the run that wrote its checkpoint."""
        if were_set_aside and not self.policy.sets_towers_aside:
            raise UsageError(
                "Cannot resume from the checkpoint: its run had no images, and this one has. "
                "Remove them, or start a new run in another output_dir."
            )
        for source in (self.policy, self.reference):
            source.keeps_towers |= self.policy.with_vision and not were_set_aside

    def _load_processor(self) -> ProcessorMixin:
        processor = self.policy.processor()
        if self.config.chat_template_path or processor.chat_template is None:
            processor.chat_template = self.tokenizer.chat_template
        return processor

    @property
    def model_names(self) -> list[str]:
        return [name for source in (self.policy, self.reference) for name in (source.name, source.base.name)]

    @property
    def trains_adapter(self) -> bool:
        return self.config.use_peft or self.policy.adapter is not None

    def has_separate_reference(self, *, is_trained: bool) -> bool:
        """Whether the reference needs weights of its own."""
        config = self.config
        return config.needs_reference and bool(
            config.ref_model_name_or_path or (is_trained and not self.trains_adapter)
        )

    def _check_adapters(self) -> None:
        config = self.config
        for source in (self.policy, self.reference):
            if source.adapter:
                check_adapter(source.adapter, source.name)
        if self.policy.adapter:
            check_settings_agree(self.policy.adapter, config)
        tokens = config.lora_trainable_token_indices or []
        if len(set(tokens) & set(range(self.policy.vocab_size))) < len(tokens):
            raise UsageError(
                f"lora_trainable_token_indices must be distinct ids from 0 to {self.policy.vocab_size - 1}."
            )
        if config.sync_ref_model and (self.trains_adapter or self.reference.adapter):
            raise UsageError("sync_ref_model mixes whole weights, so it cannot serve LoRA; remove one of the two.")

    def _check_shared_vocabulary(self) -> None:
        if not self.reference.has_file("tokenizer_config.json"):
            return
        ours, theirs = self.tokenizer.get_vocab(), self.reference.tokenizer().get_vocab()
        if any(ours[token] != theirs[token] for token in ours.keys() & theirs.keys()):
            raise UsageError(
                f"The reference {self.reference.name} numbers its tokens differently from {self.policy.name}; "
                "use a reference with the same tokenizer."
            )


class BatchedData(NamedTuple):
    """A dataset with the policy's order and batching. Precomputing uses them, so that bf16 rounding matches."""

    data: PairDataset
    seed: int | None
    batching: Batching
