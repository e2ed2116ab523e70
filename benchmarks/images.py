"""What the whole-step benchmark needs for Qwen's vision-language models, with one JPEG for each pair."""

from pathlib import Path

import numpy as np
from PIL import Image
from transformers import (
    PreTrainedTokenizerBase,
    Qwen2VLImageProcessor,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

# One token stands for a square of this many pixels a side. An image's sides have from 480 to 1024 pixels.
TOKEN_PIXELS, SIDES = 32, (480, 1024)
MOST_TOKENS = (SIDES[1] // TOKEN_PIXELS) ** 2
# The config's keys, and their tokens.
TOKENS = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
# It adds nothing but each answer's end, so that the lengths stay those drawn.
_TEMPLATE = (
    "{% for turn in messages %}{% for part in turn.content %}"
    "{{ '<|image_pad|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{{ ' <end>' if turn.role == 'assistant' }}{% endfor %}"
)


def processor_with(tokenizer: PreTrainedTokenizerBase) -> Qwen3VLProcessor:
    """Adds the images' tokens to `tokenizer`."""
    tokenizer.add_tokens(list(TOKENS.values()), special_tokens=True)
    images = Qwen2VLImageProcessor(patch_size=TOKEN_PIXELS // 2, size={"shortest_edge": 2**16, "longest_edge": 2**24})
    return Qwen3VLProcessor(images, tokenizer, Qwen3VLVideoProcessor(), chat_template=_TEMPLATE)


def with_images(pairs: list[list[np.ndarray]]) -> list[list[np.ndarray]]:
    """Starts each prompt with a negative word for each token of an image: minus the image's width in tokens.

    So an image counts wherever pairs are measured or sorted by length.
    """
    sides = np.random.default_rng(0).integers(*SIDES, (len(pairs), 2), endpoint=True)
    sizes = np.rint(sides / TOKEN_PIXELS).astype(int)
    return [
        [np.append(np.full(height * width, -width), prompt), *answers]
        for (prompt, *answers), (height, width) in zip(pairs, sizes, strict=True)
    ]


def write_image(prompt: np.ndarray, file: Path) -> str:
    """Writes the image that `prompt` starts with. Like a photo, it is smooth with some grain, and must be resized."""
    width, rng = -prompt[0], np.random.default_rng(0)
    size = (np.array([width, (prompt < 0).sum() // width]) * TOKEN_PIXELS - 5).clip(*SIDES).tolist()
    smooth = Image.fromarray(rng.integers(32, 224, (24, 24, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    grainy = np.asarray(smooth) + rng.integers(-12, 12, (size[1], size[0], 1))
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, quality=90)
    return str(file)
