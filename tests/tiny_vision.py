"""Tiny vision-language models with their processors, and rows with images."""

import copy

import numpy as np
import pytest
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import tiny
from tests.vision_families import FAMILIES, IMAGE, NEED_TORCHVISION, TEXT, VISION


def save_model(folder, kind, drift=0.0, tied=False):
    if kind in NEED_TORCHVISION:
        pytest.importorskip("torchvision")
    processor, own = FAMILIES[kind]()
    keys = {"model_type": kind, "text_config": TEXT, "vision_config": VISION, "image_token_id": IMAGE} | own
    config = AutoConfig.for_model(initializer_range=0.08, tie_word_embeddings=tied, **copy.deepcopy(keys))
    # Gemma's projector and Llama 3.2's gates start at zero, which would hide the images.
    return tiny.save_random(folder, AutoModelForImageTextToText, config, processor, drift + 0.02)


def rows_with_images(folder, counts):
    """A row for each count, with that many images of unequal sizes."""
    rng, rows = np.random.default_rng(0), []
    for number, count in enumerate(counts):
        files = [folder / f"{number}-{index}.png" for index in range(count)]
        for file in files:
            Image.fromarray(rng.integers(256, size=(*rng.integers(12, 40, 2), 3), dtype=np.uint8)).save(file)
        texts = {"prompt": "What is it" + "?" * number, "chosen": "A cat" + "!" * number, "rejected": "No idea"}
        rows.append(texts | {"images": list(map(str, files))})
    return rows


def as_conversation(row):
    return row | {"prompt": [{"role": "user", "content": row["prompt"]}]}
