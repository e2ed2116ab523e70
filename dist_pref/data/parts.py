"""The things that hold rows: a local file, and a table of the `datasets` library.

Local files do not go through `datasets`, which infers a type for each column and so changes what would be trained on:
"2025-03-01" becomes a timestamp, 1 becomes 1.0 beside a float, and a CSV row with a field too many shifts every column.
"""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet
from datasets.exceptions import DatasetsError

from dist_pref.data.csv_files import csv_rows
from dist_pref.data.formats import TEXT_COLUMNS, known_name
from dist_pref.data.images import IMAGE_COLUMNS
from dist_pref.data.json_files import json_rows
from dist_pref.errors import UsageError

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_ROWS_AT_ONCE = 64

# Each row, with its first line if it has one.
Rows = Iterator[tuple[int | None, Any]]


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
