"""The run's folder: what may be written there, the resolved config, and the final model."""

import logging
import tempfile
from pathlib import Path

import torch
import yaml
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from dist_pref.errors import UsageError
from dist_pref.training.config import Config

logger = logging.getLogger(__name__)

CONFIG_FILE = "dist_pref.yaml"
_WEIGHT_FILES = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "adapter_config.json",
)


def _saved_weights(folder: Path) -> list[Path]:
    return [file for pattern in _WEIGHT_FILES for file in folder.glob(pattern)]


def check_output_dir(config: Config) -> None:
    folder = Path(config.output_dir)
    for key in ("model_name_or_path", "ref_model_name_or_path"):
        if (source := getattr(config, key)) and Path(source).resolve() == folder.resolve():
            raise UsageError(f"output_dir is also {key}, which would be lost; choose another output_dir.")
    if _saved_weights(folder) and not config.overwrite_output_dir:
        raise UsageError(f"{folder} already holds a model. Choose another output_dir, or set overwrite_output_dir.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Cannot write to output_dir: {error}") from error


def write_config(config: Config) -> None:
    resolved = config.model_dump() | {"bf16": config.compute_dtype == torch.bfloat16}
    text = yaml.safe_dump(resolved, allow_unicode=True)
    Path(config.output_dir, CONFIG_FILE).write_text(text, encoding="utf-8")


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: Config) -> None:
    """An earlier model in the folder stays whole until the new one is written."""
    folder = Path(config.output_dir)
    if config.save_dtype:
        model.to(getattr(torch, config.save_dtype))
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as staging:
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
        for stale in _saved_weights(folder):
            stale.unlink()
        for file in sorted(Path(staging).rglob("*")):
            destination = folder / file.relative_to(staging)
            destination.mkdir(exist_ok=True) if file.is_dir() else file.replace(destination)
    logger.info("Saved the model to %s.", folder)
