"""Tokenised pairs in flat arrays: a whole dataset, perhaps memory-mapped, or one window of a stream."""

import itertools
import json
import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash
from transformers import ProcessorMixin

from dist_pref.data.example import Pair
from dist_pref.data.read.images import ImagePrompt, read_images
from dist_pref.data.read.sources import Origin
from dist_pref.data.tokenize.workers import ReadRow, RowReader, Tally

# Some pairs as named arrays, of which only slices are read.
Chunk = Mapping[str, Any]
logger = logging.getLogger(__name__)


def as_chunk(rows: Sequence[ReadRow]) -> dict[str, np.ndarray]:
    return {
        "lengths": np.array([row.lengths for row in rows], np.int64),
        "tokens": np.concatenate([row.tokens for row in rows]),
        "image_lengths": np.array([len(row.images) for row in rows], np.int64),
        "images": np.frombuffer(b"".join(row.images for row in rows), np.uint8),
        "hashes": np.array([row.hash for row in rows], np.int64),
    }


class PairDataset:
    """The kept pairs in file order. Images are read again for each batch."""

    def __init__(self, chunks: Sequence[Chunk], origin: Origin, processor: ProcessorMixin | None) -> None:
        self.label, self._folder, self._processor, self._chunks = origin.label, origin.folder, processor, chunks
        lengths, image_lengths = ([chunk[name][:] for chunk in chunks] for name in ("lengths", "image_lengths"))
        self._chunk_ends = np.cumsum(list(map(len, lengths)))
        self._ends = {
            "tokens": [each.sum(1).cumsum() for each in lengths],
            "images": list(map(np.cumsum, image_lengths)),
        }
        self.lengths = np.concatenate(lengths)  # [pairs, 3]: prompt, chosen, rejected
        self.has_image = np.concatenate(image_lengths) > 0
        self.with_images = bool(self.has_image.any())
        digest = xxhash.xxh3_128()
        for chunk in chunks:
            digest.update(chunk["hashes"][:].tobytes())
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
    def dummy_pair(self) -> tuple[Pair, ImagePrompt | None]:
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
        chunk = int(np.searchsorted(self._chunk_ends, index, "right"))
        ends, within = self._ends[name][chunk], index - (self._chunk_ends[chunk - 1] if chunk else 0)
        return self._chunks[chunk][name][int(ends[within - 1]) if within else 0 : int(ends[within])]


class Window(NamedTuple):
    chunk: Chunk
    rows_before: int


def windows(open_reader: Callable[[], RowReader], pairs: int | None, skipped: int = 0) -> Generator[Window, None, None]:
    """One pass, from past the first `skipped` rows. Without `pairs` it is one window. The last may be short."""
    reader = open_reader()
    tally, rows_before, reported = Tally(reader), skipped, 0
    with closing(reader.rows(skipped, ahead=pairs or 0)) as rows:
        usable = tally.usable(rows)
        while window := list(itertools.islice(usable, pairs)):
            if tally.rows >= 10 * reported:
                logger.info("So far, %s", tally.report())
                reported = tally.rows
            yield Window(as_chunk(window), rows_before)
            rows_before = skipped + tally.rows
    if tally.rows > reported or not (tally.rows or skipped):  # the report refuses a stream with no rows
        logger.info("%s", tally.report())
