"""Reads tokenizers, configs and weights, and turns the libraries' errors into ours."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import PeftConfig, load_peft_weights
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from dist_pref.errors import UsageError
from dist_pref.models.options import ModelOptions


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
        if self.config.is_encoder_decoder:
            raise UsageError(f"{name} is an encoder-decoder; only causal language models are supported.")

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def most_positions(self) -> int | None:
        """The size of a table of learned positions. Rotary ones have no hard limit."""
        config = self.config.get_text_config()
        return None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)

    def stored_config(self) -> dict[str, Any]:
        """The model's config as its file has it, without the defaults of this version of transformers."""
        return PreTrainedConfig.get_config_dict(self.base.name, revision=self.base._revision)[0]

    def has_file(self, file: str) -> bool:
        # An unreachable hub is reported by whatever must be read next.
        quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(self.name, file, revision=self._revision, **quietly) is not None

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.base is not self and not self.has_file("tokenizer_config.json"):
            return self.base.tokenizer()
        with self._reading():
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self._hub_arguments)
        # Without its files, transformers makes up an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()):
            raise UsageError(f"{self.name} holds no tokenizer; save one there with tokenizer.save_pretrained.")
        return tokenizer

    def load(self, *, as_oracle: bool = False) -> PreTrainedModel:
        """The model, without any adapter, in host memory. The oracle is float32, with eager attention."""
        base = self.base
        with base._reading():
            model, report = AutoModelForCausalLM.from_pretrained(
                base.name,
                config=copy.deepcopy(self.config),
                output_loading_info=True,
                **base._hub_arguments,
                **self._model_arguments(as_oracle),
            )
        check_complete(base.name, report["missing_keys"])
        return model

    def skeleton(self) -> PreTrainedModel:
        """The same model with parameters that take no memory."""
        arguments = self._model_arguments(as_oracle=False) | {"trust_remote_code": self._options.trust_remote_code}
        with self._reading(), init_empty_weights(include_buffers=False):
            return AutoModelForCausalLM.from_config(copy.deepcopy(self.config), **arguments)

    def adapter_weights(self) -> dict[str, Tensor]:
        with self._reading():
            return load_peft_weights(self.name, device="cpu", revision=self._revision)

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
        except (OSError, ValueError, SafetensorError) as error:
            where = "" if Path(self.name).is_dir() else " (there is no such folder, so it was taken as a hub name)"
            raise UsageError(f"Cannot load {self.name}{where}: {error}") from error


def check_complete(name: str, missing: Collection[str]) -> None:
    if missing:
        raise UsageError(
            f"The files of {name} lack {len(missing)} tensors, which would be random: "
            f"{', '.join(sorted(missing)[:5])}. Download or save the model again."
        )
