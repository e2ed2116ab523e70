"""Reads JSON and CSV files into a dataset whose one column holds each row as JSON text.

The readers of `datasets` infer a type for each column, which changes what would be trained on: "2025-03-01" becomes a
timestamp, 1 becomes 1.0 beside a float, and a CSV row with a field too many shifts every column.
"""

import csv
import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import datasets

from dist_pref.errors import UsageError

ROW_AS_JSON = "row_as_json"
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv")

_MESSAGES_IN_A_CELL = re.compile(r"""\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SPACE = re.compile(r"\s*")


def suffix_of(file: str) -> str:
    return Path(file.lower().removesuffix(".gz")).suffix


def read_text_files(files: list[str]) -> datasets.Dataset:
    # The cache goes by these arguments, so they say which version of each file it holds.
    versions = [(str(path.resolve()), path.stat().st_mtime_ns, path.stat().st_size) for path in map(Path, files)]
    features = datasets.Features({ROW_AS_JSON: datasets.Value("large_string")})
    return datasets.Dataset.from_generator(
        _rows, features, gen_kwargs={"files": tuple(files), "versions": tuple(versions)}
    )


def _rows(files: tuple[str, ...], versions: object) -> Iterator[dict[str, str]]:
    is_empty = True
    for file in files:
        opener: Any = gzip.open if file.lower().endswith(".gz") else open
        suffix = suffix_of(file)
        with opener(file, "rt", encoding="utf-8-sig", newline="") as stream:
            for line, row in _json_rows(stream, suffix) if "json" in suffix else _csv_rows(stream, suffix):
                if not isinstance(row, dict):
                    raise UsageError(f"line {line} holds {row!r:.40}, but a row must be an object with named columns.")
                is_empty = False
                yield {ROW_AS_JSON: json.dumps(row)}
    if is_empty:
        raise UsageError("it holds no rows.")


def _json_rows(stream: TextIO, suffix: str) -> Iterator[tuple[int, Any]]:
    """A .json file may hold an array, or objects one after another."""
    decoder = json.JSONDecoder()
    for line, text in enumerate(stream if suffix == ".jsonl" else [stream.read()], start=1):
        end = 0
        while (start := next(_SPACE.finditer(text, end)).end()) < len(text):
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                at = line if suffix == ".jsonl" else error.lineno
                raise UsageError(f"line {at} is not valid JSON: {error.msg}.") from None
            yield from ((line, row) for row in (value if isinstance(value, list) else [value]))


def _csv_rows(stream: TextIO, suffix: str) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(stream, delimiter="\t" if suffix == ".tsv" else ",", strict=True)
    try:
        records = (record for record in reader if any(record))
        header = next(records, [])
        if len(set(named := list(filter(None, header)))) < len(named):
            raise UsageError(f"its header names a column twice: {header}.")
        for record in records:
            if len(record) < len(header) or any(record[len(header) :]):
                raise UsageError(
                    f"line {reader.line_num} has {len(record)} fields, but the header has {len(header)}; "
                    "put quotes around text that holds the separator."
                )
            cells = (json.loads(cell) if _MESSAGES_IN_A_CELL.match(cell) else cell for cell in record)
            yield reader.line_num, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UsageError(f"line {reader.line_num}: {error}.") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"line {reader.line_num} holds messages that are not valid JSON: {error.msg}.") from None
