"""Reads the rows of a CSV or TSV file. Every cell stays text.

The `csv` module parses it, and the header alone picks the separator. Sniffers (`csv`'s, CleverCSV) also guess the quote
character from the rows, and may then strip an answer's apostrophes.
"""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from dist_pref.common.limits import LARGEST_ROW, too_large
from dist_pref.data.read.columns import is_known
from dist_pref.errors import UsageError

# Excel may name the separator in a first line of this form.
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])"?\W*', re.IGNORECASE)
_LONGEST_TITLE = 20  # lines


def csv_rows(stream: TextIO, separators: str, is_wanted: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
    """Yields each row's first line and the row. The header shows which of `separators` the file uses."""
    csv.field_size_limit(LARGEST_ROW)
    lines = _lines(stream)
    filled = ((number, text) for number, text in enumerate(lines, 1) if text.strip())
    line, first = next(filled, (1, ""))
    if named_separator := _SEPARATOR_LINE.fullmatch(first):
        separators, (line, first) = named_separator[1], next(filled, (1, ""))

    def names_in(text: str, separators: str) -> int:
        cells = ({name.strip().strip('"') for name in text.split(each)} for each in separators)
        return max(sum(is_known(name) or is_wanted(name) for name in names) for names in cells)

    below = [] if names_in(first, separators) else list(itertools.islice(lines, _LONGEST_TITLE))
    for number, text in enumerate(below, line + 1):
        if names_in(text, separators) > 1:
            raise UsageError(
                f"line {line}, {first.strip()[:60]!r}, is a title or a note above the header on line {number}. "
                "The first line must name the columns; delete the lines above the header."
            )
    separator = max(separators, key=lambda each: (names_in(first, each), first.count(each)))
    is_spaced = 0 < first.count(separator) == first.count(f"{separator} ")
    lines = itertools.chain([first], below, lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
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
    return dict(zip(header, record, strict=False))
