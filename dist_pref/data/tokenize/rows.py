"""Turns a source's rows into token ids, in order, and notes what happens to each row."""

import itertools
import json
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import xxhash
from PIL.Image import Image

from dist_pref.data.example import ChatExample, Example, Note, UnusableRow
from dist_pref.data.read.columns import ID_COLUMN, Row, is_sampled
from dist_pref.data.read.conversation import unused_keys
from dist_pref.data.read.formats import AnyExample, Format, guesses_prompt, read_unfinished, recognise, refuse_media
from dist_pref.data.read.images import image_entries, read_images
from dist_pref.data.read.scores import ORDER_COLUMNS, unread_order
from dist_pref.data.read.sources import ROWS_THAT_NAME_COLUMNS, Place, Source
from dist_pref.data.report import Report
from dist_pref.data.tokenize.encoding import CausalEncoding
from dist_pref.data.tokenize.workers import read_rows
from dist_pref.errors import UsageError, errors_about


class ReadRow(NamedTuple):
    place: Place
    notes: set[Note]
    # The other fields are empty if the row was dropped.
    # The prompt's tokens, then each answer's. A token that is not scored is stored as ~id, which is negative.
    tokens: np.ndarray = np.zeros(0, np.int32)
    prompt_length: int = 0
    answer_lengths: Sequence[int] = ()
    scored_lengths: Sequence[int] = ()
    values: Mapping[str, Sequence[float]] = {}  # `Example.values_for_loss`
    # A JSON list: the text for the processor, where the images are, and the folder that their paths start from.
    images: bytes = b""
    pixels: int = 0  # as in `Lengths`
    hash: int = 0
    id: bytes = b""  # the row's own, as JSON


def kept_rows(rows: Iterable[ReadRow], report: Report) -> Iterator[ReadRow]:
    """Counts every row in `report`, and yields those that were not dropped."""
    for row in rows:
        report.count(row.place, row.notes, is_kept=row.prompt_length > 0)
        if row.prompt_length:
            yield row


class RowReader:
    def __init__(
        self,
        source: Source,
        encoding: CausalEncoding,
        vocab_size: int,
        *,
        workers: int | None,
        takes_lone_answers: bool,
        keeps_best_only: bool,
    ) -> None:
        """With `takes_lone_answers`, a row needs no rejected answer. `keeps_best_only` cuts a list to one answer."""
        self.source, self.encoding, self.vocab_size = source, encoding, vocab_size
        self._workers, self.takes_lone_answers, self.keeps_best_only = workers, takes_lone_answers, keeps_best_only
        self._columns = dict.fromkeys(source.origin.columns)
        encoding.check_template_kwargs({})
        with errors_about(source.origin.label):
            self.format = self._recognise(source.origin.columns)
            self._check_has_values()
        self._other_prompts = self._unused(source.origin.possible_prompts)
        if self.format.answers.is_list and (others := self._unused(source.origin.possible_scores)):
            also = f" So may {', '.join(map(repr, others[1:]))}." if others[1:] else ""
            raise UsageError(f"{source.origin.label} {unread_order(others[0])}{also}")
        self._read_row = partial(self.format.read, takes_lone_answers=takes_lone_answers, render=encoding.render)

    def new_report(self) -> Report:
        unused = self._unused(self._columns), self._unused_keys
        return Report(self.source.origin.label, self.format.name, *unused, self._skips_template)

    def rows(self, skipped: int = 0, ahead: int = 0) -> Generator[ReadRow, None, None]:
        """Yields the rows after the first `skipped`. Worker processes keep up to `ahead` rows ready."""
        return read_rows(self.read, itertools.islice(self.source, skipped, None), self._workers, ahead)

    def read(self, place: Place, row: Row) -> ReadRow | UsageError:
        try:
            return self._read(place, row)
        except UnusableRow as unusable:
            return ReadRow(place, {unusable.note})
        except UsageError as error:
            return UsageError(f"{place}: {error}")
        except (TypeError, UnicodeError):
            if not any("\ud800" <= letter <= "\udfff" for letter in json.dumps(row, ensure_ascii=False, default=str)):
                raise
            return UsageError(f"{place}: it holds half of a surrogate pair, as when an emoji is cut; remove that.")

    @cached_property
    def _unused_keys(self) -> list[str]:
        """Finding them reads the first rows again, so the epochs of a stream share the result."""
        if "prompt_ids" in self.format.columns:
            return []
        conversations = (example for example in self._first_examples() if isinstance(example, ChatExample))
        return unused_keys(conversations, self.encoding.render)

    @cached_property
    def _skips_template(self) -> bool:
        """Samples are left out, since they must be trained on with the very prompt that they answered."""
        if "prompt" not in self.format.columns or self.source.origin.has_image_column or is_sampled(self._columns):
            return False
        return any(map(self.encoding.skips_template, itertools.islice(self._first_examples(), 1)))

    def _first_examples(self) -> Iterator[AnyExample]:
        for _, row in itertools.islice(self.source, ROWS_THAT_NAME_COLUMNS):
            with suppress(UsageError, UnusableRow):  # `read` will refuse or count the row
                yield self._read_row(dict.fromkeys(self._columns) | row)

    def _recognise(self, columns: list[str]) -> Format:
        return recognise(columns, self.source.columns.of_format, takes_lone_answers=self.takes_lone_answers)

    def _unused(self, columns: Collection[str]) -> list[str]:
        return [name for name in self.format.unused(columns) if name not in (*self.source.columns.values, ID_COLUMN)]

    def _check_has_values(self) -> None:
        for name in self.source.columns.values:
            if name not in self._columns:
                raise UsageError(
                    f"the loss reads the column {name!r}, but the data has only {list(self._columns)}. "
                    f"Map one to it, as in dataset_columns: {{{name}: yours}}."
                )
            if name == "scores" and not self.format.answers.is_list:
                raise UsageError("the loss reads 'scores', which only a ranked list has; give prompt and completions.")

    def _example(self, row: Row, late: list[str]) -> AnyExample:
        """Parses a row. `late` lists its columns that the source's first rows lack."""
        if late and (own := self._recognise([*self._columns, *late])) is not self.format:
            raise UsageError(f"its format is {own.name}, but the first rows' is {self.format.name}; use one.")
        if self.format.answers.is_list and any(column in late for column in ORDER_COLUMNS):
            raise UsageError("it has scores, but the first rows have none; give every row its scores.")
        if self._other_prompts and "prompt" not in self.source.columns.mapped and guesses_prompt(self.format, row):
            name = self._other_prompts[0]
            raise UsageError(
                f"no column is known to hold the prompt, but {' or '.join(map(repr, self._other_prompts))} may. Set "
                f"dataset_columns: {{question: {name}}} to put it through the chat template, {{prompt: {name}}} for "
                "plain text, or {prompt: null} if the prompt is the start that the answers share."
            )
        example = self._read_row(row)
        if late and type(example) is not type(self._read_row({column: row[column] for column in self._columns})):
            raise UsageError(f"{late} make it a conversation, but the first rows are plain text; add them to row 1.")
        return example

    def _read(self, place: Place, row: Row) -> ReadRow:
        refuse_media(row)
        late = [column for column, value in row.items() if value is not None and column not in self._columns]
        row = {column: row.get(column) for column in (*self._columns, *late)}
        example, notes, origin = self._example(row, late), set[Note](), self.source.origin
        if not isinstance(example, Example) and (empty := example.empty_answers):
            if empty == len(example.answers) and "label" not in self.format.columns:
                raise UnusableRow(Note.ALL_EMPTY)
            notes.add(Note.EMPTY)
        if not isinstance(example, Example) and example.has_empty_prompt and not origin.has_image_column:
            notes.add(Note.EMPTY_PROMPT)
        entries = image_entries(row)
        if entries and not origin.has_image_column:
            raise UsageError("the row has images, but the first rows have no such column; give every row one.")
        images = read_images(entries, origin.folder)
        if self.encoding.settings.template_kwargs and not (images or isinstance(example, ChatExample)):
            raise UsageError("chat_template_kwargs is set, but the row is not a conversation; remove the key.")
        if isinstance(example, ChatExample):
            self.encoding.check_template_kwargs(example.template_kwargs)

        encoded, unfinished = self.encoding.encode(example, images, notes), read_unfinished(row, len(example.answers))
        if any(unfinished) and not isinstance(example, Example):  # token ids have been given no end token
            encoded = encoded._replace(whole=self.encoding.without_ends(encoded.whole, unfinished))
        whole, image_prompt, pixels = encoded
        # An image's token is never scored, and Llama 3.2 Vision's head has no row for it.
        prompt_ids = set(whole.prompt_ids) - {self.encoding.placeholder} if images else whole.prompt_ids
        if (largest := max(max(ids, default=0) for ids in (prompt_ids, *whole.answers))) >= self.vocab_size:
            raise UsageError(
                f"token id {largest} is outside the model's vocabulary of {self.vocab_size}. If it is a chat "
                "template's token that only the reference lacks, name the policy in chat_template_path."
            )
        if (cut := self.encoding.cut(encoded)) != whole:
            notes.add(Note.CUT)
        if (distinct := len(set(map(tuple, cut.answers)))) < len(cut.answers):
            notes.add(Note.EQUAL if distinct == 1 else Note.SOME_EQUAL)
        kept = self.format.arrange(row, cut, self.source.columns.values, keeps_best_only=self.keeps_best_only)
        return ReadRow(
            place,
            notes,
            tokens=_stored_tokens(kept),
            prompt_length=len(kept.prompt_ids),
            answer_lengths=list(map(len, kept.answers)),
            scored_lengths=kept.scored_lengths,
            values=kept.values_for_loss,
            images=json.dumps([image_prompt, entries, str(origin.folder)]).encode() if image_prompt else b"",
            pixels=pixels,
            hash=_hash(kept, images),
            id=b"" if row.get(ID_COLUMN) is None else json.dumps(row[ID_COLUMN], default=str).encode(),
        )


def _stored_tokens(example: Example) -> np.ndarray:
    tokens = np.array([*example.prompt_ids, *itertools.chain(*example.answers)], np.int32)
    if example.masks:
        tokens[len(example.prompt_ids) :] ^= np.array([*itertools.chain(*example.masks)], np.int32) - 1
    return tokens


def _hash(example: Example, images: list[Image]) -> int:
    """Checkpoints and the reference's cache identify their data by these hashes, so a row's hash must never change."""
    # Other values enter only `ExampleDataset.digest`, so that runs with and without weights hold out the same rows.
    scores = example.values.get("scores") if len(example.answers) > 2 else None
    parts = (example.prompt_ids, *example.answers, *filter(None, [example.masks, scores]))
    pixels = b"".join(str(image.size).encode() + image.tobytes() for image in images)
    return xxhash.xxh3_64_intdigest(str(parts).encode() + pixels) >> 1
