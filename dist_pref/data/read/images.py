"""A row's images: reading them, and turning them into a model's inputs through its processor."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import ProcessorMixin
from transformers.image_utils import load_image

from dist_pref.data.read.values import describe
from dist_pref.errors import UsageError

IMAGE_COLUMNS = ("images", "image")


def image_entries(row: Mapping[str, Any]) -> list[Any]:
    """Where each image is, in a form that JSON can hold."""
    entries: list[Any] = []
    for value in map(row.get, IMAGE_COLUMNS):
        entries += value if isinstance(value, list) else [value]
    return [_as_url(entry) for entry in entries if entry not in (None, "")]


def _as_url(entry: Any) -> Any:
    content = entry.get("bytes") if isinstance(entry, dict) else entry
    return f"data:image/*;base64,{base64.b64encode(content).decode()}" if isinstance(content, bytes) else entry


def stamp_of(entry: Any, folder: Path) -> tuple[int, int] | None:
    """The size and modification time of an image's file, or None if the image is not a file."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        status = (Path(entry["path"]) if isinstance(entry, dict) else folder / entry).stat()
        return status.st_size, status.st_mtime_ns
    return None


def read_images(entries: Sequence[Any], folder: Path) -> list[Image]:
    """Relative paths start from `folder`."""
    return [_read_image(entry, folder) for entry in entries]


def _read_image(entry: Any, folder: Path) -> Image:
    try:
        if isinstance(entry, dict):  # as Parquet files hold them
            entry = datasets.Image().decode_example({"bytes": None, "path": None} | entry)
        elif isinstance(entry, str) and not entry.startswith(("http://", "https://", "data:image/")):
            entry = str((folder / entry).resolve(strict=True))
        return load_image(entry)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"cannot read the image {describe(entry)}: {error!s:.200}") from error


@dataclass(frozen=True)
class ImagePrompt:
    """A prompt as the processor takes it: the chat template's text, with one placeholder an image."""

    processor: ProcessorMixin
    text: str
    images: list[Image]


class ImageInputs(NamedTuple):
    # For each prompt, the outputs that have an entry per token, such as `input_ids`. Empty for a prompt without images.
    per_token: list[dict[str, np.ndarray]]
    others: dict[str, Any]


def process(prompts: Sequence[ImagePrompt | None]) -> ImageInputs:
    """Runs the processor on all the prompts in one call, since only it knows how to pad or join its outputs."""
    present = [prompt for prompt in prompts if prompt]
    if not present:
        return ImageInputs([{} for _ in prompts], {})
    processor: Any = present[0].processor
    try:
        outputs = processor(
            text=[prompt.text for prompt in present],
            images=[prompt.images for prompt in present],
            padding=True,
            add_special_tokens=False,
            return_tensors="pt",
        )
    except ValueError as error:
        raise UsageError(f"the processor refuses the row: {error}") from error
    if "labels" in outputs:
        raise UsageError(
            "the processor makes its own labels, for prefix attention as in PaliGemma, which is not supported."
        )
    is_token = outputs.pop("attention_mask").bool()
    # Shapes alone cannot tell the outputs apart: an image may have as many patches as the longest prompt has tokens.
    of_text = {
        name: value for name, value in outputs.items() if name not in processor.image_processor.model_input_names
    }
    names = [name for name, value in of_text.items() if isinstance(value, Tensor) and value.shape[:2] == is_token.shape]
    rows = ({name: outputs[name][row][kept].numpy() for name in names} for row, kept in enumerate(is_token))
    others = {name: value for name, value in outputs.items() if name not in names}
    return ImageInputs([next(rows) if prompt else {} for prompt in prompts], others)


def extend_over_answer(values: np.ndarray, prompt_tokens: int, answer_tokens: int) -> np.ndarray:
    """Extends a per-token output of the processor over an answer, by repeating the prompt's last (text) entry."""
    return values[np.minimum(np.arange(prompt_tokens + answer_tokens), prompt_tokens - 1)]


def sequence_inputs(
    prompt: list[int], answer: list[int], image_prompt: ImagePrompt | None, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """A causal model's arguments for one sequence."""
    (per_token,), inputs = process([image_prompt])
    inputs |= {
        name: torch.as_tensor(extend_over_answer(values, len(prompt), len(answer)))[None]
        for name, values in per_token.items()
    }
    inputs["input_ids"] = torch.tensor([prompt + answer])
    return {
        name: value.to(device, dtype if value.is_floating_point() else None) if isinstance(value, Tensor) else value
        for name, value in inputs.items()
    }
