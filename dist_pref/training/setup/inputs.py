"""Everything a run reads before any weights: model configs, the tokenizer and the data."""

import copy
import itertools
import logging
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from dist_pref.data.cache import hash_saved, prepared_chunks
from dist_pref.data.dataset import Chunks, ExampleDataset, MismatchedDataset
from dist_pref.data.example import ChatExample, UnusableRow
from dist_pref.data.read.images import ImagePrompt
from dist_pref.data.read.sources import Origin, Source
from dist_pref.data.tokenize.encoding import CausalEncoding, EncoderDecoderEncoding, TokenSettings, VisionEncoding
from dist_pref.data.tokenize.rows import RowReader
from dist_pref.errors import UsageError
from dist_pref.models.files import as_ids
from dist_pref.models.in_memory import InMemorySource
from dist_pref.models.lora import check_adapter, check_settings_agree
from dist_pref.models.source import PROCESSOR_FILES, ModelSource
from dist_pref.models.vocabulary import TokenChanges
from dist_pref.training.config import Config
from dist_pref.training.setup.data import BatchedData, Launch, check_loss_fits
from dist_pref.training.setup.objects import Objects
from dist_pref.training.setup.template import TokenizerEdits, lacking_tokens

logger = logging.getLogger(__name__)


class Inputs:
    def __init__(self, config: Config, objects: Objects | None = None) -> None:
        objects = objects or Objects()
        config.check_has_model()
        self.config, self.tables = config, objects.tables
        self.policy = _source(
            objects.model, config.model_name_or_path, config, config.model_revision, config.code_revision
        )
        given = copy.deepcopy(objects.tokenizer)
        self._given_processor = given if isinstance(given, ProcessorMixin) else None
        self._own_tokenizer = (
            self.policy.tokenizer() if given is None else getattr(self._given_processor, "tokenizer", given)
        )
        self.reference = self.policy
        if config.ref_model_name_or_path:
            self.reference = _source(objects.ref_model, config.ref_model_name_or_path, config)
        self._settle_tokens()
        if "strftime_now" in str(self.tokenizer.chat_template) and "date_string" not in config.chat_template_kwargs:
            logger.warning(
                "The chat template writes today's date, so a resume on another day may find that the data has changed. "
                "Set the date in chat_template_kwargs (Llama's key is date_string)."
            )
        self._hash_saved = cache(hash_saved)
        self._first_launch: Launch | None = None  # of a resumed run
        self.processor: ProcessorMixin | None = None
        # Real prompts with images, for the probes.
        self.image_prompts: list[tuple[list[int], ImagePrompt]] = []
        if self.reference.config.is_encoder_decoder != self.policy.config.is_encoder_decoder:
            raise UsageError("Only one of the policy and the reference is an encoder-decoder; use two of one kind.")
        if config.keep_vision_tower and not self.policy.can_see:
            raise UsageError(f"{self.policy.name} is not a vision-language model; remove keep_vision_tower.")
        self._check_adapters()

    def _settle_tokens(self) -> None:
        """Makes the run's tokenizer, and tells each model which of its tokens are new to it."""
        own, policy = self._own_tokenizer, self.policy
        self.edits, self.tokenizer = TokenizerEdits.of(self.config, own), own
        if self.edits != TokenizerEdits():
            self.edits.apply(tokenizer := copy.deepcopy(own))
            self.tokenizer = tokenizer
        policy.tokens = TokenChanges(stops=self.tokenizer.convert_tokens_to_ids(self.edits.stop_tokens))
        if len(self.tokenizer) > len(own):
            policy.tokens = replace(policy.tokens, new=lacking_tokens(self.tokenizer, own, policy))
        if self.reference is not policy:
            self.reference.tokens = TokenChanges(new=self._tokens_new_to_reference())

    def _tokens_new_to_reference(self) -> list[list[int]]:
        """These include the template's tokens that an earlier run has given the policy."""
        config, reference, tokenizer = self.config, self.reference, self.tokenizer
        theirs = reference.tokenizer() if reference.has_file("tokenizer_config.json") else self._own_tokenizer
        self._check_shared_vocabulary(theirs)
        adds_tokens = config.chat_template_path and config.add_template_tokens
        return lacking_tokens(tokenizer, theirs, reference) if adds_tokens else []

    def resume(self, config: Config, tokens: TokenChanges, first_launch: Launch) -> None:
        """Goes on with the tokens of the run that wrote a checkpoint, whatever the data now holds, and its groups."""
        self.config, before, self._first_launch = config, self.config, first_launch
        if config.add_template_tokens != before.add_template_tokens:
            self._settle_tokens()
        self.policy.tokens = replace(self.policy.tokens, untrained=tokens.untrained)

    @property
    def vocab_size(self) -> int:
        return min(self.policy.vocab_size, self.reference.vocab_size)

    @property
    def max_length(self) -> int | None:
        if self.config.max_length != "auto":
            return self.config.max_length
        return min(filter(None, (self.policy.context_length, self.reference.context_length)), default=None)

    def stop_ids(self) -> list[int]:
        """The tokens at which the trained model stops."""
        return list(dict.fromkeys([*self.trained_ends(), *self.policy.stop_token_ids()]))

    def trained_ends(self) -> list[int]:
        """The token that ends a reply in the chat template, the tokenizer's, and the stops that the run adds."""
        tokenizer, ends = getattr(self.processor, "tokenizer", self.tokenizer), []
        chat = ChatExample([{"role": "user", "content": "Hello."}], [[{"role": "assistant", "content": "Hello."}]])
        settings = TokenSettings(None, "", self.config.chat_template_kwargs, self.policy.stop_token_ids())
        encoding = CausalEncoding(tokenizer, settings)
        if self.processor and self.policy.needs_processor:
            encoding = VisionEncoding(self.processor, settings, text_is_chat=False)
        with suppress(UsageError, UnusableRow):  # it has no template
            reply = encoding.encode(chat, [], set()).whole.answers[0]
            ends = [token for token in reply if tokenizer.decode(token).strip()][-1:]
        ends = [token for token in ends if token in tokenizer.added_tokens_decoder]
        return list(dict.fromkeys([*ends, *as_ids(tokenizer.eos_token_id), *self.policy.tokens.stops]))

    def readers(self, sources: list[Source]) -> list[RowReader]:
        config, encodings = self.config, self.encodings([source.origin for source in sources])
        keys: dict[str, Any] = {"workers": config.dataset_num_proc, "takes_lone_answers": config.learns_chosen_alone}
        return [
            RowReader(source, encoding, self.vocab_size, **keys)
            for source, encoding in zip(sources, encodings, strict=True)
        ]

    def prepare(self, sources: list[Source]) -> ExampleDataset:
        readers = self.readers(sources)
        hashes = [self._hash_saved(reader.encoding.processor or self.tokenizer) for reader in readers]
        chunks, reports = zip(*map(prepared_chunks, readers, hashes), strict=True)
        data = ExampleDataset(Chunks([*itertools.chain(*chunks)]), reports, self.processor)
        return self.admit(data, before_probes=True)

    def batched(self, data: ExampleDataset, *, is_trained: bool) -> BatchedData:
        """Refuses data that the loss cannot use."""
        config, first = self.config, self._first_launch
        seed, batching = (config.shuffle_seed, config.train_batching) if is_trained else (None, config.eval_batching)
        check_loss_fits(data, config)
        if not config.needs_kl:
            return BatchedData(data, seed, batching)
        limit = None if self.policy.config.is_encoder_decoder else self.max_length
        per_device = first.per_device if first else config.per_device_train_batch_size
        kl_group = (per_device if is_trained else batching.per_device) * first.processes if first else None
        return BatchedData(data, seed, batching, MismatchedDataset(data, seed, max(per_device, 2), limit), kl_group)

    def admit(self, data: ExampleDataset, *, before_probes: bool) -> ExampleDataset:
        """Refuses examples that the models cannot take."""
        if data.with_images and self.config.sequence_parallel_size > 1:
            raise UsageError(
                f"{data.label} has images, which cannot be split over ranks; remove sequence_parallel_size."
            )
        if data.with_images and not self.image_prompts:
            dummy, image_prompt = data.dummy
            if not (before_probes and image_prompt):
                raise UsageError(
                    f"{data.label} has images, but none in its first window, on which the model was checked; "
                    "start a new run with a larger streaming_buffer_size."
                )
            # If batches may mix rows with and without images, so does the probe.
            never_mixes = data.has_image.all() and not self.config.streaming
            self.image_prompts = [(dummy.prompt_ids, image_prompt)] * (2 if never_mixes else 1)
        prompts, answers = data.lengths.prompts, data.lengths.longest_answers
        longest = (np.maximum(prompts, answers) if self.policy.config.is_encoder_decoder else prompts + answers).max()
        for source in (self.policy, self.reference):
            if source.max_positions and longest > source.max_positions:
                raise UsageError(
                    f"{data.label} has a sequence of {longest} tokens, but {source.name} has only "
                    f"{source.max_positions} positions; set max_length to that."
                )
        return data

    def encodings(self, origins: list[Origin]) -> list[CausalEncoding]:
        for origin in (origin for origin in origins if origin.has_image_column):
            for source in (self.policy, self.reference):
                if not source.can_see:
                    raise UsageError(
                        f"{origin.label} has a column of images, but {source.name} is not a decoder-only "
                        "vision-language model; use one, or remove the column."
                    )
                source.with_vision = source.keeps_towers = True
            if type(self.reference.config) is not type(self.policy.config):
                raise UsageError("The reference gets the policy's processed images, so must be of the same kind.")
        return list(map(self._encoding, origins))

    def _encoding(self, origin: Origin) -> CausalEncoding:
        config = self.config
        settings = TokenSettings(
            self.max_length, config.truncation_mode, config.chat_template_kwargs, self.policy.stop_token_ids()
        )
        if origin.has_image_column or self.policy.needs_processor:
            self.processor = self.processor or self._load_processor()
            return VisionEncoding(self.processor, settings, text_is_chat=origin.has_image_column)
        kind = EncoderDecoderEncoding if self.policy.config.is_encoder_decoder else CausalEncoding
        return kind(self.tokenizer, settings)

    def hold_towers_as(self, were_set_aside: bool) -> None:
        """A resumed run trains the same parameters as the run that wrote its checkpoint."""
        if were_set_aside and not self.policy.sets_towers_aside:
            raise UsageError(
                "Cannot resume from the checkpoint: its run had no images, and this one has. "
                "Remove them, or start a new run in another output_dir."
            )
        for source in (self.policy, self.reference):
            source.keeps_towers |= self.policy.with_vision and not were_set_aside

    def use_any_processor(self) -> None:
        """Without data to say whether a processor is needed: takes it where the model runs with its towers."""
        source = self.policy
        has_one = any(each.has_file(file) for each in (source, source.base) for file in PROCESSOR_FILES[:2])
        if source.needs_processor or (source.with_vision and source.keeps_towers and has_one):
            self.processor = self._load_processor()

    def _load_processor(self) -> ProcessorMixin:
        processor = self._given_processor or self.policy.processor()
        self.edits.apply(processor)
        if self.policy.tokens.new and processor.tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise UsageError(
                f"The processor of {self.policy.name} adds tokens of its own, so the chat template's have no place. "
                "Save the processor into the model's folder first, or set add_template_tokens: false."
            )
        if processor.chat_template is None:
            processor.chat_template = self.tokenizer.chat_template
        return processor

    @property
    def model_names(self) -> list[str]:
        asked = self.config.model_name_or_path, self.config.ref_model_name_or_path
        read = (name for source in (self.policy, self.reference) for name in (source.name, source.base.name))
        return [*filter(None, asked), *read]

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

    def _check_shared_vocabulary(self, tokenizer: PreTrainedTokenizerBase) -> None:
        ours, theirs = self.tokenizer.get_vocab(), tokenizer.get_vocab()
        new_ids = set(self.policy.tokens.new_ids)
        if any(ours[token] != theirs[token] for token in ours.keys() & theirs.keys()) or any(
            theirs[token] in new_ids for token in theirs.keys() - ours.keys()
        ):
            raise UsageError(
                f"The reference {self.reference.name} numbers its tokens differently from {self.policy.name}; "
                "use a reference with the same tokenizer."
            )


def _source(given: Any, name: str, config: Config, *revisions: str | None) -> ModelSource:
    if isinstance(given, str | None):
        return ModelSource(given or name, config, *revisions)
    return InMemorySource(given, config)
