"""Takes a dataset's rows to token ids, and reports what happened on the way."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute
import xxhash
from transformers import ProcessorMixin

from dist_pref.data.encoding import CausalEncoding
from dist_pref.data.formats import Format, Row, recognise, refuse_media
from dist_pref.data.images import ImagePrompt, read_images
from dist_pref.data.options import DataOptions
from dist_pref.data.records import ChatPair, Note, Pair, UnusableRow
from dist_pref.data.sources import as_written, columns_of
from dist_pref.errors import UsageError

logger = logging.getLogger(__name__)

_LENGTHS = ("prompt_length", "chosen_length", "rejected_length")
_FEATURES = datasets.Features(
    {column: datasets.List(datasets.Value("int32")) for column in Pair._fields}
    | {column: datasets.Value("int64") for column in (*_LENGTHS, "notes", "hash")}
    | {"image_prompt": datasets.Value("large_string")}
)
_NOTE_BITS = {note: 1 << index for index, note in enumerate(Note)}


@dataclass(frozen=True)
class _Images:
    """Images stay where the dataset has them, and are read again for each batch."""

    rows: datasets.Dataset
    prompts: datasets.Dataset
    is_present: np.ndarray
    folder: Path
    processor: ProcessorMixin

    def of(self, index: int) -> ImagePrompt | None:
        if not self.is_present[index]:
            return None
        images = read_images(as_written(self.rows[index]), self.folder)
        return ImagePrompt(self.processor, self.prompts[index]["image_prompt"], images)


@dataclass(frozen=True)
class PairDataset:
    """The kept pairs in file order, memory-mapped."""

    table: datasets.Dataset
    lengths: np.ndarray  # [pairs, 3]: prompt, chosen, rejected
    # Of the token ids and images, in order.
    digest: str
    images: _Images | None = None

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Pair]:
        return (Pair(**row) for row in self.table)

    def take(self, indices: Sequence[int]) -> list[Pair]:
        columns = self.table[indices]
        return list(map(Pair, *(columns[column] for column in Pair._fields)))

    def image_prompts(self, indices: Sequence[int]) -> list[ImagePrompt | None]:
        return [self.images.of(index) if self.images else None for index in indices]

    @cached_property
    def stand_in(self) -> tuple[Pair, ImagePrompt | None]:
        """A pair that costs little, and that uses every part of the model which the data does."""
        if self.images is None:
            return Pair([0], [0], [0]), None
        index = int(np.where(self.images.is_present, self.lengths[:, 0], np.inf).argmin())
        prompt, chosen, rejected = self.take([index])[0]
        return Pair(prompt, chosen[:1], rejected[:1]), self.images.of(index)


@dataclass(frozen=True)
class _RowReader:
    name: str
    columns: list[str]
    format: Format
    folder: Path
    encoding: CausalEncoding
    vocab_size: int
    options: DataOptions

    def __call__(self, row: Row, index: int) -> dict[str, Any]:
        notes: set[Note] = set()
        try:
            pair, image_prompt, pixels = self._read(dict.fromkeys(self.columns) | as_written(row), notes)
        except UnusableRow as unusable:
            pair, image_prompt, pixels, notes = Pair([], [], []), "", b"", {unusable.note}
        except UsageError as error:
            raise UsageError(f"{self.name}, row {index + 1}: {error}") from None
        lengths = dict(zip(_LENGTHS, map(len, pair), strict=True))
        marks = {
            "notes": sum(_NOTE_BITS[note] for note in notes),
            "hash": xxhash.xxh3_64_intdigest(str(tuple(pair)).encode() + pixels) >> 1,  # Arrow's integers are signed
        }
        return pair._asdict() | lengths | marks | {"image_prompt": image_prompt}

    def _read(self, row: Row, notes: set[Note]) -> tuple[Pair, str, bytes]:
        refuse_media(row)
        example = self.format.read(row)
        images = read_images(row, self.folder)
        if self.options.chat_template_kwargs and not (images or isinstance(example, ChatPair)):
            raise UsageError("chat_template_kwargs is set, but the row is not a conversation; remove the key.")
        whole, image_prompt = encoded = self.encoding.encode(example, images, notes)
        if (largest := max(max(ids, default=0) for ids in whole)) >= self.vocab_size:
            raise UsageError(f"token id {largest} is outside the model's vocabulary of {self.vocab_size}.")
        pair = self.encoding.cut(encoded)
        if pair != whole:
            notes.add(Note.CUT)
        if pair.chosen_ids == pair.rejected_ids:
            notes.add(Note.EQUAL)
        return pair, image_prompt, b"".join(str(image.size).encode() + image.tobytes() for image in images)


def prepare_pairs(
    rows: datasets.Dataset, name: str, folder: Path, encoding: CausalEncoding, vocab_size: int, options: DataOptions
) -> PairDataset:
    """Relative paths of images start from `folder`."""
    rows = rows.with_format(None)
    columns = columns_of(rows)
    try:
        row_format = recognise(columns)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    table = rows.map(
        _RowReader(name, columns, row_format, folder, encoding, vocab_size, options),
        with_indices=True,
        remove_columns=rows.column_names,
        features=_FEATURES,
        num_proc=options.dataset_num_proc,
        # The fingerprint does not cover this library's code, so a cached result could be stale.
        load_from_cache_file=False,
        desc="Tokenising",
    )
    notes, hashes, *lengths = (table.data.column(column).to_numpy() for column in ("notes", "hash", *_LENGTHS))
    kept = np.flatnonzero(lengths[0])
    report = _report(notes)
    if unused := row_format.unused(columns):
        report += f"\n  Columns that are not used: {', '.join(map(repr, unused))}"
    if not len(kept):
        raise UsageError(f"{name}: none of its {len(rows)} rows is usable (read as {row_format.name}).{report}")
    logger.info("%s: kept %d of %d rows (format: %s).%s", name, len(kept), len(rows), row_format.name, report)
    has_image = pyarrow.compute.binary_length(table.data.column("image_prompt")).to_numpy()[kept] > 0
    table, digest, images = table.select(kept, keep_in_memory=True), xxhash.xxh3_128(hashes[kept].tobytes()), None
    if encoding.processor and has_image.any():
        rows = rows.select(kept, keep_in_memory=True)
        images = _Images(rows, table.select_columns("image_prompt"), has_image, folder, encoding.processor)
        digest.update(encoding.processor.image_processor.to_json_string().encode())
    return PairDataset(table.select_columns(list(Pair._fields)), np.stack(lengths, 1)[kept], digest.hexdigest(), images)


def _report(notes: np.ndarray) -> str:
    lines = []
    for note, bit in _NOTE_BITS.items():
        if len(rows := np.flatnonzero(notes & bit)):
            lines.append(f"\n  {len(rows)} {note.value} (first: row {rows[0] + 1})")
    return "".join(lines)
