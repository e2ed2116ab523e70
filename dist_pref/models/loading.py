"""Reads tokenizers, configs and weights, and turns the libraries' errors into ours."""

import copy
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import PeftConfig, load_peft_weights
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import cached_file

from dist_pref.errors import UsageError
from dist_pref.models.options import ModelOptions

_EMBEDDING = re.compile(r"\.(embed_tokens|wte|shared|lm_head)(\.base_layer|\.token_adapter\.base_layer)?\.weight$")


class ModelSource:
    """A folder or hub name that holds a model, or an adapter that names its base model."""

    def __init__(self, name: str, revision: str | None, options: ModelOptions) -> None:
        self.name = name
        self._revision = revision
        self._options = options
        self._hub_arguments: dict[str, Any] = {"revision": revision, "trust_remote_code": options.trust_remote_code}
        if revision is not None and Path(name).is_dir():
            raise UsageError(f"{name} is a folder, which has no revisions; remove model_revision.")
        self.adapter: PeftConfig | None = None
        self.base = self
        with self._reading():
            if self.has_file("adapter_config.json"):
                self.adapter = PeftConfig.from_pretrained(name, revision=revision)
                self.base = ModelSource(self.adapter.base_model_name_or_path, self.adapter.revision, options)
                self.config: PreTrainedConfig = self.base.config
            else:
                self.config = AutoConfig.from_pretrained(name, **self._hub_arguments)
        # Some vision models also load as their language model alone, which is all that text needs.
        self.with_vision = self.can_see and (
            options.keep_vision_tower
            or self.needs_processor
            or (self.adapter is not None and self._adapter_needs_vision())
        )
        if self.is_quantised and find_spec("bitsandbytes") is None:
            raise UsageError("4-bit weights need bitsandbytes; run: pip install bitsandbytes")

    @property
    def needs_processor(self) -> bool:
        """Even for text: the chat template of a model that is for vision alone takes no plain strings."""
        return self.can_see and type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING

    def _adapter_needs_vision(self) -> bool:
        return self.drops_vision_for_text and any(".language_model." in name for name in self.adapter_weights())

    @property
    def drops_vision_for_text(self) -> bool:
        kind = type(self.config)
        return self.can_see and MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None) not in (
            None,
            MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind],
        )

    @property
    def can_see(self) -> bool:
        return type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not self.config.is_encoder_decoder

    @property
    def is_quantised(self) -> bool:
        stored = getattr(self.config, "quantization_config", None) or {}
        return self._options.load_in_4bit or bool(stored.get("load_in_4bit"))

    @cached_property
    def saved_embedding_rows(self) -> dict[str, int]:
        """Of each embedding or head that the adapter holds."""
        weights = self.adapter_weights() if self.adapter else {}
        return {name: len(weight) for name, weight in weights.items() if _EMBEDDING.search(name)}

    @cached_property
    def _resized_vocab_size(self) -> int | None:
        """If tokens were added to the adapter's base model. An embedding may also have more rows than its head."""
        if not self.saved_embedding_rows:
            return None
        base = self.base.skeleton()
        for name, rows in self.saved_embedding_rows.items():
            own: Any = base.get_output_embeddings() if ".lm_head." in name else base.get_input_embeddings()
            if rows != len(own.weight):
                return rows
        return None

    @property
    def vocab_size(self) -> int:
        return self._resized_vocab_size or self.config.get_text_config(decoder=True).vocab_size

    @property
    def most_positions(self) -> int | None:
        """The size of a table of learned positions. Rotary ones have no hard limit."""
        config = self.config.get_text_config()
        size = getattr(config, "max_position_embeddings", None) or 0
        return None if getattr(config, "rope_parameters", None) or size < 1 else size

    def stored_config(self) -> dict[str, Any]:
        """The model's config as its file has it, without the defaults of this version of transformers."""
        return PreTrainedConfig.get_config_dict(self.base.name, revision=self.base._revision)[0]

    def has_file(self, file: str) -> bool:
        return self.path_of(file) is not None

    def path_of(self, file: str) -> str | None:
        # An unreachable hub is reported by whatever must be read next.
        quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(self.name, file, revision=self._revision, **quietly)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.base is not self and not self.has_file("tokenizer_config.json"):
            return self.base.tokenizer()
        with self._reading():
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self._hub_arguments)
        # Without its files, transformers makes up an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()):
            raise UsageError(f"{self.name} holds no tokenizer; save one there with tokenizer.save_pretrained.")
        return tokenizer

    def processor(self) -> ProcessorMixin:
        if self.base is not self and not any(map(self.has_file, ("processor_config.json", "preprocessor_config.json"))):
            return self.base.processor()
        with self._reading():
            processor = AutoProcessor.from_pretrained(self.name, **self._hub_arguments)
        if not hasattr(processor, "image_processor"):
            raise UsageError(f"{self.name} holds no image processor; save one there with processor.save_pretrained.")
        return processor

    def load(
        self, device: torch.device, *, unquantised: Collection[str] = (), as_oracle: bool = False
    ) -> PreTrainedModel:
        """The model, without any adapter: in host memory or, if it is quantised, on `device`.

        The oracle is float32, with eager attention.
        """
        base, options = self.base, self._options
        arguments = self._model_arguments(as_oracle)
        if self.is_quantised:
            arguments["device_map"] = {"": device}
        if options.load_in_4bit:
            arguments["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_compute_dtype=arguments["dtype"],
                bnb_4bit_quant_type=options.bnb_4bit_quant_type,
                bnb_4bit_use_double_quant=options.use_bnb_nested_quant,
                llm_int8_skip_modules=self._with_head(unquantised) if unquantised else None,
            )
        with base._reading():
            model, report = self._auto_class.from_pretrained(
                base.name,
                config=copy.deepcopy(self.config),
                output_loading_info=True,
                **base._hub_arguments,
                **arguments,
            )
        check_complete(base.name, report["missing_keys"])
        for module in model.modules():
            # On some CPUs, bitsandbytes would repack a layer for inference on its first call without gradients.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return self._with_added_tokens(model)

    def skeleton(self) -> PreTrainedModel:
        """The same model with parameters that take no memory."""
        arguments = self._model_arguments(as_oracle=False) | {"trust_remote_code": self._options.trust_remote_code}
        with self._reading(), init_empty_weights(include_buffers=False):
            return self._with_added_tokens(self._auto_class.from_config(copy.deepcopy(self.config), **arguments))

    def adapter_weights(self) -> dict[str, Tensor]:
        with self._reading():
            return load_peft_weights(self.name, device="cpu", revision=self._revision)

    @property
    def _auto_class(self) -> Any:
        if self.config.is_encoder_decoder:
            return AutoModelForSeq2SeqLM
        return AutoModelForImageTextToText if self.with_vision else AutoModelForCausalLM

    def _with_head(self, endings: Collection[str]) -> list[str]:
        """The full names of these modules, and of the head, which transformers spares only if none is named."""
        model = self.skeleton()
        head = model.get_output_embeddings()
        return [name for name, module in model.named_modules() if module is head or name.endswith(tuple(endings))]

    def _with_added_tokens(self, model: PreTrainedModel) -> PreTrainedModel:
        if self._resized_vocab_size:
            torch.manual_seed(0)  # the new rows are fingerprinted before the adapter's replace them
            model.resize_token_embeddings(self._resized_vocab_size, mean_resizing=False)
        return model

    def _model_arguments(self, as_oracle: bool) -> dict[str, Any]:
        # SDPA has no soft cap, and some versions of transformers drop it in silence.
        has_cap = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        return {
            "dtype": torch.float32 if as_oracle else getattr(torch, self._options.dtype),
            "attn_implementation": "eager" if has_cap or as_oracle else None,
        }

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            where = "" if Path(self.name).is_dir() else " (there is no such folder, so it was taken as a hub name)"
            raise UsageError(f"Cannot load {self.name}{where}: {error}") from error


def check_complete(name: str, missing: Collection[str]) -> None:
    if missing:
        raise UsageError(
            f"The files of {name} lack {len(missing)} tensors, which would be random: "
            f"{', '.join(sorted(missing)[:5])}. Download or save the model again."
        )
