"""Takes a dataset's rows to token ids, and reports what happened on the way."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import xxhash
from transformers import PreTrainedTokenizerBase

from dist_pref.data.formats import Format, Row, recognise, refuse_media
from dist_pref.data.options import DataOptions
from dist_pref.data.records import ChatPair, Note, Pair, UnusableRow
from dist_pref.data.sources import as_written, columns_of
from dist_pref.data.tokenising import PairTokenizer
from dist_pref.data.truncation import truncate
from dist_pref.errors import UsageError

logger = logging.getLogger(__name__)

_LENGTHS = ("prompt_length", "chosen_length", "rejected_length")
_FEATURES = datasets.Features(
    {column: datasets.List(datasets.Value("int32")) for column in Pair._fields}
    | {column: datasets.Value("int64") for column in (*_LENGTHS, "notes", "hash")}
)
_NOTE_BITS = {note: 1 << index for index, note in enumerate(Note)}


@dataclass(frozen=True)
class PairDataset:
    """The kept pairs in file order, memory-mapped."""

    table: datasets.Dataset
    lengths: np.ndarray  # [pairs, 3]: prompt, chosen, rejected
    # Of the token ids, in order.
    digest: str

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Pair]:
        return (Pair(**row) for row in self.table)

    def take(self, indices: Sequence[int]) -> list[Pair]:
        columns = self.table[indices]
        return list(map(Pair, *(columns[column] for column in Pair._fields)))


@dataclass(frozen=True)
class _RowReader:
    name: str
    columns: list[str]
    format: Format
    tokenise: PairTokenizer
    vocab_size: int
    options: DataOptions

    def __call__(self, row: Row, index: int) -> dict[str, Any]:
        notes: set[Note] = set()
        try:
            pair = self._read(dict.fromkeys(self.columns) | as_written(row), notes)
        except UnusableRow as unusable:
            pair, notes = Pair([], [], []), {unusable.note}
        except UsageError as error:
            raise UsageError(f"{self.name}, row {index + 1}: {error}") from None
        lengths = dict(zip(_LENGTHS, map(len, pair), strict=True))
        marks = {
            "notes": sum(_NOTE_BITS[note] for note in notes),
            "hash": xxhash.xxh3_64_intdigest(str(tuple(pair)).encode()) >> 1,  # Arrow's integers are signed
        }
        return pair._asdict() | lengths | marks

    def _read(self, row: Row, notes: set[Note]) -> Pair:
        refuse_media(row)
        example = self.format.read(row)
        if self.options.chat_template_kwargs and not isinstance(example, ChatPair):
            raise UsageError("chat_template_kwargs is set, but the row is not a conversation; remove the key.")
        whole = self.tokenise(example, notes)
        if (largest := max(max(ids, default=0) for ids in whole)) >= self.vocab_size:
            raise UsageError(f"token id {largest} is outside the model's vocabulary of {self.vocab_size}.")
        pair = truncate(whole, self.options.max_length, self.options.truncation_mode)
        if pair != whole:
            notes.add(Note.CUT)
        if pair.chosen_ids == pair.rejected_ids:
            notes.add(Note.EQUAL)
        return pair


def prepare_pairs(
    rows: datasets.Dataset, name: str, tokenizer: PreTrainedTokenizerBase, vocab_size: int, options: DataOptions
) -> PairDataset:
    rows = rows.with_format(None)
    columns = columns_of(rows)
    try:
        row_format = recognise(columns)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    tokenise = PairTokenizer(tokenizer, options.chat_template_kwargs)
    table = rows.map(
        _RowReader(name, columns, row_format, tokenise, vocab_size, options),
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
    table = table.select_columns(list(Pair._fields)).select(kept, keep_in_memory=True)
    return PairDataset(table, np.stack(lengths, 1)[kept], xxhash.xxh3_128_hexdigest(hashes[kept].tobytes()))


def _report(notes: np.ndarray) -> str:
    lines = []
    for note, bit in _NOTE_BITS.items():
        if len(rows := np.flatnonzero(notes & bit)):
            lines.append(f"\n  {len(rows)} {note.value} (first: row {rows[0] + 1})")
    return "".join(lines)
