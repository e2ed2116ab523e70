"""Everything a run reads before any weights: model configs, the tokenizer and the data."""

from pathlib import Path

import numpy as np
from transformers import ProcessorMixin

from dist_pref.data.encoding import CausalEncoding, EncoderDecoderEncoding, VisionEncoding
from dist_pref.data.images import IMAGE_COLUMNS, ImagePrompt
from dist_pref.data.preparation import PairDataset, prepare_pairs
from dist_pref.data.sources import columns_of, load_rows
from dist_pref.errors import UsageError
from dist_pref.models.adapters import check_adapter, check_settings_agree
from dist_pref.models.loading import ModelSource
from dist_pref.training.config import Config


class Inputs:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.policy = ModelSource(config.model_name_or_path, config.model_revision, config)
        self.tokenizer = self.policy.tokenizer()
        if config.chat_template_path:
            try:
                self.tokenizer.chat_template = Path(config.chat_template_path).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UsageError(f"Cannot read chat_template_path: {error}") from error
        self.processor: ProcessorMixin | None = None
        # Real prompts with images, for the probes.
        self.image_prompts: list[tuple[list[int], ImagePrompt]] = []
        self.reference = self.policy
        if config.ref_model_name_or_path:
            self.reference = ModelSource(config.ref_model_name_or_path, None, config)
            self._check_shared_vocabulary()
        if self.reference.config.is_encoder_decoder != self.policy.config.is_encoder_decoder:
            raise UsageError("Only one of the policy and the reference is an encoder-decoder; use two of one kind.")
        if config.keep_vision_tower and not self.policy.can_see:
            raise UsageError(f"{self.policy.name} is not a vision-language model; remove keep_vision_tower.")
        self._check_adapters()
        self.vocab_size = min(self.policy.vocab_size, self.reference.vocab_size)

    def train_pairs(self) -> PairDataset:
        config = self._config
        if config.dataset_name is None:
            raise UsageError("dataset_name is required: set it in the config file or with --dataset_name.")
        return self._pairs(config.dataset_name, config.dataset_train_split)

    def eval_pairs(self, *, held_out: bool) -> PairDataset:
        """With `held_out`, never fall back on the training data."""
        config = self._config
        name = config.eval_dataset_name or config.dataset_name
        if name is None:
            raise UsageError("There is nothing to score: set eval_dataset_name or dataset_name.")
        split = config.dataset_test_split
        if split is None and not config.eval_dataset_name:
            if held_out:
                split = "test"
            elif config.is_changed("dataset_train_split"):
                split = config.dataset_train_split
        return self._pairs(name, split)

    def _pairs(self, name: str, split: str | None) -> PairDataset:
        config = self._config
        subset = config.dataset_config if config.dataset_name in (name, None) else None
        label = name if split in ("train", None) else f"{name} ({split})"
        rows, folder = load_rows(name, subset, split), Path(name) if Path(name).is_dir() else Path(name).parent
        data = prepare_pairs(rows, label, folder, self._encoding(columns_of(rows), label), self.vocab_size, config)
        pair, image_prompt = data.stand_in
        if data.images and image_prompt and not self.image_prompts:
            # If batches will mix pairs with and without images, so does the probe.
            self.image_prompts = [(pair.prompt_ids, image_prompt)] * (2 if data.images.is_present.all() else 1)
        if data.images and config.sequence_parallel_size > 1:
            raise UsageError(f"{label} has images, which cannot be split over ranks; remove sequence_parallel_size.")
        prompts, answers = data.lengths[:, 0], data.lengths[:, 1:].max(1)
        longest = (np.maximum(prompts, answers) if self.policy.config.is_encoder_decoder else prompts + answers).max()
        for source in (self.policy, self.reference):
            if source.most_positions and longest > source.most_positions:
                raise UsageError(
                    f"{label} has a sequence of {longest} tokens, but {source.name} has only "
                    f"{source.most_positions} positions; set max_length to that."
                )
        return data

    def _encoding(self, columns: list[str], label: str) -> CausalEncoding:
        if has_column := bool(set(IMAGE_COLUMNS) & set(columns)):
            for source in (self.policy, self.reference):
                if not source.can_see:
                    raise UsageError(
                        f"{label} has a column of images, but {source.name} is not a decoder-only vision-language "
                        "model; use one, or remove the column."
                    )
                source.with_vision = True
            if type(self.reference.config) is not type(self.policy.config):
                raise UsageError("The reference gets the policy's processed images, so must be of the same kind.")
        if has_column or self.policy.needs_processor:
            self.processor = self.processor or self._load_processor()
            return VisionEncoding(self.processor, self._config, text_is_chat=has_column)
        kind = EncoderDecoderEncoding if self.policy.config.is_encoder_decoder else CausalEncoding
        return kind(self.tokenizer, self._config)

    def _load_processor(self) -> ProcessorMixin:
        processor = self.policy.processor()
        if self._config.chat_template_path or processor.chat_template is None:
            processor.chat_template = self.tokenizer.chat_template
        return processor

    @property
    def model_names(self) -> list[str]:
        return [name for source in (self.policy, self.reference) for name in (source.name, source.base.name)]

    @property
    def trains_adapter(self) -> bool:
        return self._config.use_peft or self.policy.adapter is not None

    def has_separate_reference(self, *, is_trained: bool) -> bool:
        """Whether the reference needs weights of its own."""
        config = self._config
        return config.needs_reference and bool(
            config.ref_model_name_or_path or (is_trained and not self.trains_adapter)
        )

    def _check_adapters(self) -> None:
        config = self._config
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
