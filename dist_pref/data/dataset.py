"""Tokenised examples in flat arrays: a whole dataset, perhaps memory-mapped, or one window of a stream."""

import itertools
import json
import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from transformers import ProcessorMixin

from dist_pref.common.ragged import Ragged, Rows, offsets
from dist_pref.data.batch.steps import epoch_order
from dist_pref.data.example import Example
from dist_pref.data.lengths import Lengths
from dist_pref.data.read.images import ImagePrompt, read_images
from dist_pref.data.report import Report
from dist_pref.data.tokenize.rows import ReadRow, RowReader, kept_rows
from dist_pref.losses.pairing import Pairing

# Some examples as named flat arrays. An array may be on disk, so `[:]` or a narrower slice must be used to read it.
Chunk = Mapping[str, Any]
# The prefix of the arrays that hold the rows' further values.
_VALUES = "values."


def as_chunk(rows: Sequence[ReadRow]) -> dict[str, np.ndarray]:
    def joined(per_answer: Iterable[Sequence[float]], dtype: type) -> np.ndarray:
        return np.fromiter(itertools.chain.from_iterable(per_answer), dtype)

    files = list(dict.fromkeys(row.place.part for row in rows))
    chunk = {
        "files": np.frombuffer(json.dumps(files).encode(), np.uint8),
        "tokens": np.concatenate([row.tokens for row in rows]),
        "images": np.frombuffer(b"".join(row.images for row in rows), np.uint8),
        "ids": np.frombuffer(b"".join(row.id for row in rows), np.uint8),
        # One entry for each example:
        "places": np.array([(files.index(row.place.part), row.place.row) for row in rows], np.int64),
        "token_counts": np.array([len(row.tokens) for row in rows], np.int64),
        "image_bytes": np.array([len(row.images) for row in rows], np.int64),
        "id_bytes": np.array([len(row.id) for row in rows], np.int64),
        "pixels": np.array([row.pixels for row in rows], np.int64),
        "prompt_lengths": np.array([row.prompt_length for row in rows], np.int64),
        "answer_counts": np.array([len(row.answer_lengths) for row in rows], np.int64),
        "hashes": np.array([row.hash for row in rows], np.int64),
        "prompt_hashes": np.array(list(map(_prompt_hash, rows)), np.int64),
        # One entry for each answer:
        "answer_lengths": joined((row.answer_lengths for row in rows), np.int64),
        "scored_lengths": joined((row.scored_lengths for row in rows), np.int64),
    }
    for name in dict.fromkeys(name for row in rows for name in row.values):
        values = (row.values.get(name, [math.nan] * len(row.answer_lengths)) for row in rows)
        chunk[_VALUES + name] = joined(values, np.float64)
    return chunk


def _prompt_hash(row: ReadRow) -> int:
    return xxhash.xxh3_64_intdigest(row.tokens[: row.prompt_length].tobytes() + row.images) >> 1


def _has_pairs_with_scores(scores: Ragged) -> bool:
    """Whether a row of two answers has other scores than the 1 and 0 that its order implies."""
    of_pairs = scores[scores.counts == 2].flat.reshape(-1, 2)
    return bool((abs(of_pairs - [1, 0]) > 0).any())  # an absent side has NaN, which compares as false


class Chunks:
    """The rows of several chunks, numbered consecutively."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks
        self._first_rows = offsets(np.array([len(chunk["hashes"][:]) for chunk in chunks]))
        self._starts = {
            "tokens": [offsets(chunk["token_counts"][:]) for chunk in chunks],
            "images": [offsets(chunk["image_bytes"][:]) for chunk in chunks],
            "ids": [offsets(chunk["id_bytes"][:]) for chunk in chunks],
        }

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([chunk[name][:] for chunk in self._chunks])

    def per_answer(self, name: str) -> Ragged:
        """A chunk that lacks the array gives NaN. In a mixture, a further value may be in only some sources."""
        parts = [
            chunk[name][:] if name in chunk else np.full(len(chunk["answer_lengths"][:]), math.nan)
            for chunk in self._chunks
        ]
        return Ragged(np.concatenate(parts), self.column("answer_counts"))

    def values(self) -> dict[str, Ragged]:
        names = sorted({name for chunk in self._chunks for name in chunk if name.startswith(_VALUES)})
        return {name.removeprefix(_VALUES): self.per_answer(name) for name in names}

    def read(self, name: str, row: int) -> np.ndarray:
        """One row's "tokens", "images" or "ids"."""
        chunk, within = self._locate(row)
        start, end = self._starts[name][chunk][within : within + 2].tolist()
        return self._chunks[chunk][name][start:end] if end > start else np.zeros(0, np.uint8)

    def scored_among(self, tokens: Collection[int], rows: np.ndarray) -> set[int]:
        found, is_wanted = set[int](), np.isin(np.arange(self._first_rows[-1]), rows)
        for chunk, wanted in zip(self._chunks, np.split(is_wanted, self._first_rows[1:-1]), strict=True):
            prompts = chunk["prompt_lengths"][:]
            runs = np.column_stack([prompts, chunk["token_counts"][:] - prompts]).ravel()
            answers = chunk["tokens"][:][np.column_stack([np.zeros_like(wanted), wanted]).ravel().repeat(runs)]
            found.update(answers[np.isin(answers, list(tokens))].tolist())  # an unscored token is stored negative
        return found

    def place(self, row: int) -> dict[str, Any]:
        chunk, within = self._locate(row)
        file, number = self._chunks[chunk]["places"][within : within + 1][0].tolist()
        place = {"file": json.loads(self._chunks[chunk]["files"][:].tobytes())[file], "row": number}
        return place | {"id": json.loads(own)} if (own := self.read("ids", row).tobytes()) else place

    def _locate(self, row: int) -> tuple[int, int]:
        """The row's chunk, and its index there."""
        chunk = int(self._first_rows.searchsorted(row, "right")) - 1
        return chunk, int(row - self._first_rows[chunk])


class ExampleDataset:
    """The kept examples, in file order. Tokens stay in the chunks, and images in their files, until a batch is made."""

    def __init__(
        self, chunks: Chunks, reports: Sequence[Report], processor: ProcessorMixin | None, rows: Rows = slice(None)
    ) -> None:
        self.reports, self.label = reports, " + ".join(report.label for report in reports)
        self._chunks, self._processor = chunks, processor
        hashes = chunks.column("hashes")
        self._rows, self.hashes = np.arange(len(hashes))[rows], hashes[rows]
        prompts, pixels = chunks.column("prompt_lengths"), chunks.column("pixels")
        self.lengths = Lengths(prompts, chunks.per_answer("answer_lengths"), pixels if pixels.any() else None)[rows]
        self.scored_lengths = chunks.per_answer("scored_lengths")[rows]  # the tokens that count for the loss
        self.values = {name: each[rows] for name, each in chunks.values().items()}  # `Example.values_for_loss`
        self._has_mask = self.scored_lengths.sums() < self.lengths.answer_tokens
        self.has_lists = bool((self.scored_lengths.counts > 2).any())
        self.has_image = chunks.column("image_bytes")[rows] > 0
        self.with_images = bool(self.has_image.any())
        digest = xxhash.xxh3_128(self.hashes.tobytes())
        for name, each in self.values.items():
            # The rows' hashes cover their scores, except those of a list of two, which a loss may have asked to keep.
            if name != "scores" or _has_pairs_with_scores(each):
                digest.update(name.encode() + each.flat.tobytes())
        if processor and self.with_images:
            digest.update(processor.image_processor.to_json_string().encode())
        # Identifies the examples and their order. Checkpoints and stored reference scores record it.
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Example]:
        return map(self._example, range(len(self)))

    def take(self, indices: Sequence[int]) -> list[Example]:
        return list(map(self._example, indices))

    def pairing(self, indices: np.ndarray, device: torch.device) -> Pairing:
        return Pairing({name: each[indices] for name, each in self.values.items()}, device)

    def image_prompts(self, indices: Sequence[int]) -> list[ImagePrompt | None]:
        return [self._image_prompt(index) if self.has_image[index] else None for index in indices]

    def place(self, index: int) -> dict[str, Any]:
        """The example's `file`, its `row` there, counted from 1, and its `id` if it has one."""
        return self._chunks.place(self._rows[index])

    def scored_among(self, tokens: Collection[int]) -> set[int]:
        """Those of `tokens` that count for the loss in at least one answer."""
        return self._chunks.scored_among(tokens, self._rows)

    @cached_property
    def prompt_hashes(self) -> np.ndarray:
        """A hash of each prompt's tokens and images."""
        return self._chunks.column("prompt_hashes")[self._rows]

    def subset(self, is_kept: np.ndarray) -> "ExampleDataset":
        return ExampleDataset(self._chunks, self.reports, self._processor, self._rows[is_kept])

    @cached_property
    def dummy(self) -> tuple[Example, ImagePrompt | None]:
        """A cheap example that runs every part of the model that the data runs, such as a vision tower."""
        if not self.with_images:
            return Example([0], [[0], [0]]), None
        index = int(np.where(self.has_image, self.lengths.prompts, np.inf).argmin())
        example = self._example(index)
        answer = max(example.answers, key=len)[:1]  # not token 0, which may be an image's placeholder
        return Example(example.prompt_ids, [answer, answer]), self._image_prompt(index)

    def _example(self, index: int) -> Example:
        tokens = self._chunks.read("tokens", self._rows[index]).tolist()
        edges = itertools.accumulate([0, self.lengths.prompts[index], *self.lengths.answers.row(index).tolist()])
        prompt, *answers = (tokens[start:end] for start, end in itertools.pairwise(edges))
        masks = None
        if self._has_mask[index]:
            masks = [[int(token >= 0) for token in ids] for ids in answers]
            answers = [[max(token, ~token) for token in ids] for ids in answers]
        return Example(prompt, answers, masks, {name: each.row(index).tolist() for name, each in self.values.items()})

    def _image_prompt(self, index: int) -> ImagePrompt:
        text, entries, folder = json.loads(self._chunks.read("images", self._rows[index]).tobytes())
        return ImagePrompt(self._processor, text, read_images(entries, Path(folder)))


class MismatchedDataset(ExampleDataset):
    """Each prompt with another row's answers, on which KTO estimates the policy's KL divergence from the reference.

    As in TRL, the other row is the previous one in the first epoch's order. The first row of each `group` of rows takes
    the answers of the group's last.
    """

    def __init__(self, data: ExampleDataset, seed: int | None, group: int, max_length: int | None) -> None:
        vars(self).update(vars(data))  # it shares all but the lengths and the digest with `data`
        order, place = epoch_order(len(data), seed, 0), np.arange(len(data))
        self._matched, self._partners = data, np.empty_like(order)
        self._partners[order] = order[np.where(place % group, place, np.minimum(place + group, len(data))) - 1]
        prompts, answers = data.lengths.prompts, data.lengths.answers[self._partners]
        if max_length:
            answers = Ragged(np.minimum(answers.flat, max_length - prompts[answers.owners]), answers.counts)
        self.lengths = Lengths(prompts, answers, data.lengths.pixels)
        self.digest += f", mismatched within {group} rows of order {seed} and cut to {max_length}"

    def _example(self, index: int) -> Example:
        own, partner = self._matched.take([index, self._partners[index]])
        return partner._replace(prompt_ids=own.prompt_ids).cut_to(self.lengths.longest_answers[index])


class Window(NamedTuple):
    chunk: Chunk
    rows_before: int
    reports: list[Report]  # of the rows read so far


def windows(
    open_readers: Callable[[], Sequence[RowReader]], size: int | None, skipped: int = 0
) -> Generator[Window, None, None]:
    """Reads the data once, after its first `skipped` rows, in windows of `size` examples. None gives one window."""
    readers = open_readers()
    reports, rows_before, logged = [reader.new_report() for reader in readers], skipped, 0
    with closing(_usable_rows(readers, reports, skipped, ahead=size or 0)) as usable:
        while window := list(itertools.islice(usable, size)):
            begun, rows = [report for report in reports if report.rows], sum(report.rows for report in reports)
            if rows >= 10 * logged:
                for report in begun:
                    report.log("So far, " if size else "")
                logged = rows
            yield Window(as_chunk(window), rows_before, begun)
            rows_before = skipped + rows
    if sum(report.rows for report in reports) > logged:
        for report in reports:
            report.log()


def _usable_rows(
    readers: Sequence[RowReader], reports: Sequence[Report], skipped: int, ahead: int
) -> Generator[ReadRow, None, None]:
    for reader, report in zip(readers, reports, strict=True):
        with closing(reader.rows(skipped, ahead)) as rows:
            yield from kept_rows(rows, report)
        if not skipped:
            report.refuse_if_unusable()
        elif reader is not readers[-1]:
            skipped = 0 if report.rows else skipped - len(reader.source)
