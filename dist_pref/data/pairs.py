"""Tokenised pairs, in flat arrays that may be memory-mapped."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from transformers import ProcessorMixin

from dist_pref.data.images import ImagePrompt, read_images
from dist_pref.data.reading import ReadRow
from dist_pref.data.records import Pair
from dist_pref.data.sources import Origin

# Some pairs as named arrays, of which only slices are read.
Block = Mapping[str, Any]


def as_block(rows: Sequence[ReadRow]) -> dict[str, np.ndarray]:
    return {
        "lengths": np.array([row.lengths for row in rows], np.int64),
        "tokens": np.concatenate([row.tokens for row in rows]),
        "image_lengths": np.array([len(row.images) for row in rows], np.int64),
        "images": np.frombuffer(b"".join(row.images for row in rows), np.uint8),
        "hashes": np.array([row.hash for row in rows], np.int64),
    }


class PairDataset:
    """The kept pairs in file order. Images are read again for each batch."""

    def __init__(self, blocks: Sequence[Block], origin: Origin, processor: ProcessorMixin | None) -> None:
        self.label, self._folder, self._processor, self._blocks = origin.label, origin.folder, processor, blocks
        lengths, image_lengths = ([block[name][:] for block in blocks] for name in ("lengths", "image_lengths"))
        self._block_ends = np.cumsum(list(map(len, lengths)))
        self._ends = {
            "tokens": [each.sum(1).cumsum() for each in lengths],
            "images": list(map(np.cumsum, image_lengths)),
        }
        self.lengths = np.concatenate(lengths)  # [pairs, 3]: prompt, chosen, rejected
        self.has_image = np.concatenate(image_lengths) > 0
        self.with_images = bool(self.has_image.any())
        digest = xxhash.xxh3_128()
        for block in blocks:
            digest.update(block["hashes"][:].tobytes())
        if self._processor and self.with_images:
            digest.update(self._processor.image_processor.to_json_string().encode())
        # Of the token ids and images, in order.
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Pair]:
        return map(self._pair, range(len(self)))

    def take(self, indices: Sequence[int]) -> list[Pair]:
        return list(map(self._pair, indices))

    def image_prompts(self, indices: Sequence[int]) -> list[ImagePrompt | None]:
        return [self._image_prompt(index) if self.has_image[index] else None for index in indices]

    @cached_property
    def stand_in(self) -> tuple[Pair, ImagePrompt | None]:
        """A pair that costs little, and that uses every part of the model which the data does."""
        if not self.with_images:
            return Pair([0], [0], [0]), None
        index = int(np.where(self.has_image, self.lengths[:, 0], np.inf).argmin())
        prompt, chosen, rejected = self._pair(index)
        return Pair(prompt, chosen[:1], rejected[:1]), self._image_prompt(index)

    def _pair(self, index: int) -> Pair:
        return Pair(*(ids.tolist() for ids in np.split(self._read("tokens", index), self.lengths[index, :2].cumsum())))

    def _image_prompt(self, index: int) -> ImagePrompt:
        text, entries = json.loads(self._read("images", index).tobytes())
        return ImagePrompt(self._processor, text, read_images(entries, self._folder))

    def _read(self, name: str, index: int) -> np.ndarray:
        block = int(np.searchsorted(self._block_ends, index, "right"))
        ends, within = self._ends[name][block], index - (self._block_ends[block - 1] if block else 0)
        return self._blocks[block][name][int(ends[within - 1]) if within else 0 : int(ends[within])]
