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
from dist_pref.data.formats import TEXT_COLUMNS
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
                    features = datasets.Features.from_arrow_schema(table.schema_arrow)
                    yield from _arrow_rows(table.iter_batches(_ROWS_AT_ONCE, use_threads=False), features)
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
            yield from _arrow_rows(self.dataset.with_format("arrow").iter(_ROWS_AT_ONCE), self.dataset.features or {})


@contextmanager
def explaining(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UsageError(f"Cannot read {name}: it is not UTF-8 ({error}); save it as UTF-8.") from error
    except (DatasetsError, OSError, EOFError, ValueError, TypeError, zlib.error, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot read {name}: {error.__cause__ or error}") from error


def _arrow_rows(batches: Iterable[pyarrow.RecordBatch | pyarrow.Table], features: dict[str, Any]) -> Rows:
    """Images stay undecoded."""
    decoded = datasets.Features({column: kind for column, kind in features.items() if column in TEXT_COLUMNS})
    for batch in batches:
        for row in batch.to_pylist():
            row |= decoded.decode_example({column: row[column] for column in decoded})
            yield None, {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
