"""Reads the rows of a CSV or TSV file. A cell stays text, unless it holds messages.

The `csv` module parses it, and the header alone picks the separator. Sniffers (`csv`'s, CleverCSV) also guess the quote
character from the rows, and may then strip an answer's apostrophes.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any, TextIO

from dist_pref.data.read.formats import TEXT_COLUMNS, known_name
from dist_pref.data.read.messages import parse_json
from dist_pref.errors import UsageError
from dist_pref.limits import LARGEST_ROW, too_large

_MESSAGES_IN_A_CELL = re.compile(r"""\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")


def csv_rows(stream: TextIO, separators: str) -> Iterator[tuple[int, Any]]:
    """Each row, with the line that it starts on. The header shows the separator, and any space after it."""
    csv.field_size_limit(LARGEST_ROW)
    lines = _lines(stream)
    line, first = next(((number, text) for number, text in enumerate(lines, 1) if text.strip()), (1, ""))
    separator = max(separators, key=lambda each: sum(map(_is_known, first.split(each))))
    is_spaced = 0 < first.count(separator) == first.count(f"{separator} ")
    reader = csv.reader(itertools.chain([first], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    first_line = line
    try:
        for record in reader:
            if any(map(str.strip, record)):
                # Files that were joined repeat the header, perhaps in another order or with a byte-order mark.
                names = [record[0].strip('\ufeff"'), *record[1:]]
                if header and sorted(names) != sorted(header):
                    yield line, _named(record, header, line)
                elif len(set(named := list(filter(None, names)))) < len(named):
                    raise UsageError(f"its header names a column twice: {names}.")
                else:
                    header = names
            line = first_line + reader.line_num
    except csv.Error as error:
        fault = too_large(LARGEST_ROW) if "field limit" in str(error) else f"{error}; check its quotes."
        raise UsageError(f"the row on line {line}: {fault}") from None


def _is_known(name: str) -> bool:
    return known_name(name.strip().strip('"'), ()) in TEXT_COLUMNS


def _lines(stream: TextIO) -> Iterator[str]:
    for number, text in enumerate(iter(lambda: stream.readline(LARGEST_ROW + 1), ""), 1):
        if len(text) > LARGEST_ROW:
            raise UsageError(f"line {number}: {too_large(LARGEST_ROW)}")
        yield text


def _named(record: list[str], header: list[str], line: int) -> dict[str, Any]:
    if any(header[len(record) :]) or any(record[len(header) :]):
        raise UsageError(
            f"line {line} has {len(record)} fields, but the header has {len(header)}; the first line must name "
            "the columns, and text that holds the separator needs quotes around it."
        )
    try:
        cells = zip(header, record, strict=False)
        return {
            name: parse_json(cell, name) if _MESSAGES_IN_A_CELL.match(cell) and _is_known(name) else cell
            for name, cell in cells
        }
    except UsageError as error:
        raise UsageError(f"line {line} holds messages that cannot be read: {error}") from None
