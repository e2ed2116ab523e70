"""The result of a run, as files that transformers or peft opens."""

import shutil
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from dist_pref.backends.base import Backend
from dist_pref.models.adapters import TRAINED
from dist_pref.models.loading import ModelSource
from dist_pref.parallel.spreading import fill
from dist_pref.training.inputs import Inputs
from dist_pref.training.models import Models

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class TrainedModel:
    def __init__(self, models: Models, backend: Backend, inputs: Inputs) -> None:
        """Gathers the weights on rank 0. Every rank calls it."""
        self._shell: Any = models.shell
        self._inputs = inputs
        self._weights = backend.weights_on_main(models.policy.wrapper, only_trained=inputs.trains_adapter)

    def write(self, folder: Path) -> None:
        """On rank 0 alone, once."""
        shell, weights, config = self._shell, self._weights, self._inputs.config
        for name in list(weights):
            weight = weights.pop(name)
            fill(
                shell.get_parameter(name), weight.to(getattr(torch, config.save_dtype)) if config.save_dtype else weight
            )
        _write_model(shell, folder, self._inputs)


def _write_model(shell: Any, folder: Path, inputs: Inputs) -> None:
    if isinstance(shell, PeftModel):
        _save_adapter(shell, str(folder), inputs.policy)
    else:
        _save_whole(shell, str(folder))
    (inputs.processor or inputs.tokenizer).save_pretrained(folder)
    if hasattr(shell.config, "vision_config") and not inputs.processor:
        for source in filter(None, map(inputs.policy.base.path_of, _PROCESSOR_FILES)):
            shutil.copyfile(source, folder / Path(source).name)


def _save_adapter(shell: PeftModel, folder: str, source: ModelSource) -> None:
    shell.save_pretrained(folder, selected_adapters=[TRAINED], save_embedding_layers=False)
    Path(folder, "README.md").unlink(missing_ok=True)  # peft's empty card
    if source.saved_embedding_rows:  # the frozen embeddings that the starting adapter brought
        file = Path(folder, "adapter_model.safetensors")
        weights = source.adapter_weights() | {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(weights, file, {"format": "pt"})


def _save_whole(shell: Any, folder: str) -> None:
    # transformers may refuse to save generation settings that it has loaded, which must not cost a finished run.
    settings, shell.generation_config = shell.generation_config, GenerationConfig()
    # To unwrap a model, accelerate imports DeepSpeed, which fails on some machines. The shell has no wrapper.
    with patch("transformers.modeling_utils.unwrap_model", lambda model, **_: model):
        shell.save_pretrained(folder)
    settings.to_json_file(Path(folder, "generation_config.json"))
