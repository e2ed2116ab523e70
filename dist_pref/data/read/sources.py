"""Finds the rows that a dataset's name and split stand for, in local files or in tables of the `datasets` library.

Local files do not go through `datasets`, which infers a type for each column and so changes what would be trained on:
"2025-03-01" becomes a timestamp, 1 becomes 1.0 beside a float, and a CSV row with a field too many shifts every column.
"""

import gzip
import itertools
import logging
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow
import pyarrow.parquet
from datasets.exceptions import DataFilesNotFoundError, DatasetsError

from dist_pref.data.read.csv_rows import csv_rows
from dist_pref.data.read.formats import TEXT_COLUMNS, Row, known_name, with_known_names
from dist_pref.data.read.images import IMAGE_COLUMNS
from dist_pref.data.read.json_rows import json_rows
from dist_pref.errors import UsageError
from dist_pref.limits import LARGEST_ROW, check_limits

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_ROWS_AT_ONCE = 64

# Each row, with its first line if it has one.
Rows = Iterator[tuple[int | None, Any]]
logger = logging.getLogger(__name__)

_ROWS_THAT_NAME_COLUMNS = 1000
_NEEDS_A_COUNT = re.compile(r"%|[\[:]-")

Split = list["File | Table"]


def suffix_of(file: str) -> str:
    return Path(file.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class File:
    name: str

    @property
    def files(self) -> list[str]:
        return [self.name]

    def __iter__(self) -> Rows:
        opener: Any = gzip.open if self.name.lower().endswith(".gz") else open
        suffix = suffix_of(self.name)
        with explaining(self.name):
            if suffix == ".parquet":
                with opener(self.name, "rb") as stream:
                    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                    yield from _arrow_rows(table.iter_batches(_ROWS_AT_ONCE, use_threads=False))
            elif "json" in suffix:
                with opener(self.name, "rt", encoding="utf-8-sig") as stream:
                    yield from json_rows(stream)
            else:
                with opener(self.name, "rt", encoding="utf-8-sig", newline="") as stream:
                    yield from csv_rows(stream, "\t,;" if suffix == ".tsv" else ",;\t")


@dataclass(frozen=True)
class Table:
    name: str
    dataset: datasets.Dataset | datasets.IterableDataset

    @property
    def files(self) -> list[str]:
        return [file["filename"] for file in self.dataset.cache_files]

    def __iter__(self) -> Rows:
        with explaining(self.name):
            yield from _arrow_rows(self.dataset.with_format("arrow").iter(_ROWS_AT_ONCE))


@contextmanager
def explaining(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 40) : error.end + 20]
        raise UsageError(f"Cannot read {name}: it is not UTF-8, at {near!r}; save it as UTF-8.") from error
    except (DatasetsError, OSError, EOFError, ValueError, TypeError, zlib.error, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot read {name}: {error.__cause__ or error}") from error


def _arrow_rows(batches: Iterable[pyarrow.RecordBatch | pyarrow.Table]) -> Rows:
    """Only columns that a format reads are converted, and images stay undecoded."""
    for batch in batches:
        names = batch.schema.names
        texts = [column for column in names if known_name(column, names) in TEXT_COLUMNS]
        features = datasets.Features.from_arrow_schema(batch.select(texts).schema)
        for row in batch.select([*texts, *(column for column in IMAGE_COLUMNS if column in names)]).to_pylist():
            row |= features.decode_example({column: row[column] for column in texts})
            yield None, {column: _without_nulls(row.get(column)) for column in names}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


class Place(NamedTuple):
    part: str
    row: int
    line: int | None

    def __str__(self) -> str:
        return f"{self.part}, row {self.row}" + ("" if self.line in (None, self.row) else f" (line {self.line})")


class Origin(NamedTuple):
    label: str
    folder: Path  # where relative paths of images start
    columns: list[str]

    @property
    def has_image_column(self) -> bool:
        return any(column in self.columns for column in IMAGE_COLUMNS)


class Source:
    """Without a `split`, it is the only one there is, or else `test`. With `streams`, nothing is written to disk."""

    def __init__(self, name: str, subset: str | None, split: str | None, *, streams: bool) -> None:
        label = name if split in ("train", None) else f"{name} ({split})"
        splits = _open(name, subset, streams)
        self.split = split or (next(iter(splits)) if len(splits) == 1 else "test")
        self._slices = _select(splits, self.split, name, streams)
        columns = {column: None for _, row in itertools.islice(self, _ROWS_THAT_NAME_COLUMNS) for column in row}
        if not columns:
            raise UsageError(f"Cannot read {label}: it holds no rows{'; widen the slice' * ('[' in self.split)}.")
        self.origin = Origin(label, Path(name) if Path(name).is_dir() else Path(name).parent, list(columns))

    def __iter__(self) -> Iterator[tuple[Place, Row]]:
        for parts, start, stop in self._slices:
            yield from itertools.islice(_rows(parts), start, stop)

    @property
    def files(self) -> list[str]:
        return [file for parts, _, _ in self._slices for part in parts for file in part.files]


def _rows(parts: Split) -> Iterator[tuple[Place, Row]]:
    for part in parts:
        for number, (line, row) in enumerate(part, start=1):
            place = Place(part.name, number, line)
            try:
                check_limits(row := with_known_names(row), LARGEST_ROW)
            except UsageError as error:
                raise UsageError(f"{place}: {error}") from None
            yield place, row


def _open(name: str, subset: str | None, streams: bool) -> dict[str, Split]:
    path, suffix = Path(name), suffix_of(name)
    is_saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    if subset is not None and (path.is_file() or is_saved):
        raise UsageError(f"{name} has no subsets; remove dataset_config.")
    if path.is_file():
        if suffix not in SUFFIXES:
            raise UsageError(f"Cannot tell what kind of file {name} is; name it {', '.join(SUFFIXES)}.")
        return {"train": [File(name)]}
    if suffix in SUFFIXES and not path.exists():
        raise UsageError(f"There is no file {path.absolute()}.")
    with explaining(name if path.exists() else f"{name}, which is no file or folder, as a hub dataset"):
        if is_saved:
            tables = datasets.load_from_disk(name, keep_in_memory=False)
        else:
            if path.is_dir() and (splits := _files_by_split(path, subset)):
                return splits
            tables = datasets.load_dataset(name, subset, streaming=streams, keep_in_memory=False)
    if not isinstance(tables, dict):
        return {"train": [Table(name, tables)]}
    return {str(split): [Table(f"{name} ({split})", table)] for split, table in tables.items()}


def _files_by_split(folder: Path, subset: str | None) -> dict[str, Split]:
    """Empty if only `datasets` can read the folder."""
    advice = "Give the files one extension, in lower case, or name one of them as the dataset."
    try:
        config = datasets.load_dataset_builder(str(folder), subset).config
    except DataFilesNotFoundError:
        raise UsageError(f"no file in it can be given to a split. {advice}") from None
    taken = {Path(file).parent.resolve() / Path(file).name for files in config.data_files.values() for file in files}
    for split, files in config.data_files.items():
        logger.info("%s: the split %s is %s.", folder, split, ", ".join(Path(file).name for file in files))
    beside = (file for parent in {folder.resolve(), *(file.parent for file in taken)} for file in parent.glob("*"))
    present = (file for file in beside if suffix_of(file.name) in SUFFIXES and file.is_file())
    if left_out := sorted(file.name for file in present if file not in taken):
        logger.warning("%s: no split has %s. If they hold pairs: %s", folder, ", ".join(left_out), advice)
    # A folder's README can ask for only some of a Parquet file's rows or columns.
    is_narrowed = any(getattr(config, key, None) is not None for key in ("filters", "columns"))
    if is_narrowed or not all(suffix_of(file) in SUFFIXES for files in config.data_files.values() for file in files):
        return {}
    return {str(split): list(map(File, files)) for split, files in config.data_files.items()}


def _select(splits: dict[str, Split], wanted: str, name: str, streams: bool) -> list[tuple[Split, int, int]]:
    named = [term.strip().partition("[")[0] for term in wanted.split("+")]
    if absent := [split for split in named if split not in splits]:
        raise UsageError(
            f"{name} has no split {absent[0]!r}, only: {', '.join(splits)}. Choose with dataset_train_split and "
            "dataset_test_split (slices such as train[:90%] work), or give eval_dataset_name."
        )
    counts = dict.fromkeys(named, sys.maxsize)
    if _NEEDS_A_COUNT.search(wanted):
        if streams:
            raise UsageError(f"A stream's length is unknown, so {wanted} cannot be found; count rows, as train[1000:].")
        counts = {split: sum(1 for part in splits[split] for _ in part) for split in counts}
    with explaining(name):
        terms = datasets.ReadInstruction.from_spec(wanted).to_absolute(counts)
    return [(splits[term.splitname], term.from_, term.to) for term in terms]
