"""Reads the rows of a local file, or of a table of the `datasets` library.

Local files do not go through `datasets`, which infers a type for each column and so changes what would be trained on:
"2025-03-01" becomes a timestamp, 1 becomes 1.0 beside a float, and a CSV row with a field too many shifts every column.
"""

import gzip
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet
import xxhash
from datasets.exceptions import DatasetsError

from dist_pref.common.hashing import hash_file
from dist_pref.data.read.csv_rows import csv_rows
from dist_pref.data.read.images import IMAGE_COLUMNS
from dist_pref.data.read.json_rows import json_rows
from dist_pref.errors import UsageError

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_ROWS_AT_ONCE = 64

# Yields the line on which each row starts (None for a table), and the row.
Rows = Generator[tuple[int | None, Any], None, None]
# Says whether a column's values are needed. In a table's rows, the other columns are None.
Wanted = Callable[[str], bool]


def suffix_of(file: str) -> str:
    return Path(file.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class File:
    name: str

    def hashes(self) -> list[str]:
        return [hash_file(self.name)]

    def rows(self, is_wanted: Wanted) -> Rows:
        opener: Any = gzip.open if self.name.lower().endswith(".gz") else open
        suffix = suffix_of(self.name)
        with explaining(self.name):
            if suffix == ".parquet":
                with opener(self.name, "rb") as stream:
                    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                    yield from _arrow_rows(table.iter_batches(_ROWS_AT_ONCE, use_threads=False), is_wanted)
            elif "json" in suffix:
                with opener(self.name, "rt", encoding="utf-8-sig") as stream:
                    yield from json_rows(stream)
            else:  # .csv or .tsv
                with opener(self.name, "rt", encoding="utf-8-sig", newline="") as stream:
                    yield from csv_rows(stream, "\t,;" if suffix == ".tsv" else ",;\t", is_wanted)


@dataclass(frozen=True)
class Table:
    name: str
    dataset: datasets.Dataset | datasets.IterableDataset
    # False for a dataset given in Python. It may be a selection of its files' rows, or have no files.
    is_as_stored: bool = True

    def hashes(self) -> list[str]:
        if self.is_as_stored:
            return [hash_file(file["filename"]) for file in self.dataset.cache_files]
        digest = xxhash.xxh3_128()
        for _, row in self.rows(lambda _: True):
            digest.update(repr(row).encode())
        return [digest.hexdigest()]

    def rows(self, is_wanted: Wanted) -> Rows:
        with explaining(self.name):
            yield from _arrow_rows(self.dataset.with_format("arrow").iter(_ROWS_AT_ONCE), is_wanted)


@contextmanager
def explaining(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 40) : error.end + 20]
        raise UsageError(f"Cannot read {name}: it is not UTF-8, at {near!r}; save it as UTF-8.") from error
    except (DatasetsError, OSError, EOFError, ValueError, TypeError, zlib.error, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot read {name}: {error.__cause__ or error}") from error


def _arrow_rows(batches: Iterable[pyarrow.RecordBatch | pyarrow.Table], is_wanted: Wanted) -> Rows:
    """Images stay undecoded. The first batch includes unwanted texts and lists, as they may be prompts or scores."""
    for number, batch in enumerate(batches):
        names = batch.schema.names
        kinds = dict(zip(names, map(str, batch.schema.types), strict=True))
        with_bytes = [name for name in names if is_wanted(name) and ("binary" in kinds[name] or name in IMAGE_COLUMNS)]
        texts = [
            name
            for name, kind in kinds.items()
            if name not in with_bytes
            and (is_wanted(name) or (not number and re.search("string|list", kind) and "binary" not in kind))
        ]
        features = datasets.Features.from_arrow_schema(batch.select(texts).schema)
        for row in batch.select([*texts, *with_bytes]).to_pylist():
            row |= features.decode_example({column: row[column] for column in texts})
            yield None, {column: _without_nulls(row.get(column)) for column in names}


def _without_nulls(value: Any) -> Any:
    """Removes null keys. Arrow pads each object with the keys of all the other objects in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
