"""Reads tokenizers, configs and weights, and turns the libraries' errors into ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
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
    """A model's folder or hub name."""

    def __init__(self, name: str, revision: str | None, options: ModelOptions) -> None:
        self.name = name
        self._revision = revision
        self._options = options
        self._hub_arguments: dict[str, Any] = {"revision": revision, "trust_remote_code": options.trust_remote_code}
        if revision is not None and Path(name).is_dir():
            raise UsageError(f"{name} is a folder, which has no revisions; remove model_revision.")
        with self._reading():
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(name, **self._hub_arguments)
        if self.config.is_encoder_decoder:
            raise UsageError(f"{name} is an encoder-decoder; only causal language models are supported.")

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    def has_file(self, file: str) -> bool:
        found = cached_file(self.name, file, revision=self._revision, _raise_exceptions_for_missing_entries=False)
        return found is not None

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with self._reading():
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self._hub_arguments)
        # Without its files, transformers makes up an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()):
            raise UsageError(f"{self.name} holds no tokenizer; save one there with tokenizer.save_pretrained.")
        return tokenizer

    def load(self, device: torch.device) -> PreTrainedModel:
        # SDPA has no soft cap, and some versions of transformers drop it in silence.
        has_cap = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        with self._reading():
            model, report = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=getattr(torch, self._options.dtype),
                attn_implementation="eager" if has_cap else None,
                output_loading_info=True,
                **self._hub_arguments,
            )
        if missing := sorted(report["missing_keys"]):
            raise UsageError(
                f"The files of {self.name} lack {len(missing)} tensors, which would be random: "
                f"{', '.join(missing[:5])}. Download or save the model again."
            )
        return model.to(device)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            where = "" if Path(self.name).is_dir() else " (there is no such folder, so it was taken as a hub name)"
            raise UsageError(f"Cannot load {self.name}{where}: {error}") from error
