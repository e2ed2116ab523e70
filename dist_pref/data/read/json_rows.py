"""Reads the rows of a JSON file one at a time, whether they lie in an array or follow one another.

The `json` module parses each row. ijson, the usual streaming parser, would refuse NaN and large integers even in
columns that are not used, and cannot name a row's line.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from dist_pref.common.limits import LARGEST_ROW, TOO_DEEP, too_large
from dist_pref.data.read.columns import is_known
from dist_pref.errors import UsageError

_NOT_SPACE = re.compile(r"\S|\Z")
_SMALLEST_READ = 1 << 20
# If a read ends in the middle of a value other than a string, the parse error is at most this far from the end.
_LONGEST_WORD = len(r"\ud83d\ude00")


def json_rows(stream: TextIO) -> Iterator[tuple[int, Any]]:
    """Yields each row's first line and the row."""
    text = _Text(stream)
    while text.peek():
        if not text.skip("["):
            yield text.line, text.value()
            continue
        is_closed = text.skip("]")
        while not is_closed:
            text.peek()
            yield text.line, text.value()
            if not text.skip(",") and not (is_closed := text.skip("]")):
                raise UsageError(f"line {text.line} is not valid JSON: a row must be followed by ',' or ']'.")


class _Text:
    """The part of a stream that has been read but not yet parsed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._at, self.line = stream, "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def peek(self) -> str:
        """Moves to the next character that is not space, and returns it. Returns "" at the stream's end."""
        while True:
            self._move_to(next(_NOT_SPACE.finditer(self._text, self._at)).start())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, min(error.pos, len(self._text.rstrip())))
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= _LONGEST_WORD
                if not (is_cut and self._read_more()):
                    row = "" if line == self.line else f", in the row that starts on line {self.line}"
                    raise UsageError(f"line {line} is not valid JSON: {error.msg.removesuffix(' at')}{row}.") from None
            except (RecursionError, ValueError) as error:
                fault = TOO_DEEP if isinstance(error, RecursionError) else error
                raise UsageError(f"the row on line {self.line}: {fault}") from None
            else:
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        pending = self._text[self._at :]
        if len(pending) > LARGEST_ROW:
            raise UsageError(f"the row on line {self.line}: {too_large(LARGEST_ROW)}")
        # Doubling keeps the time of all the tries linear in the row's size.
        more = self._stream.read(min(max(_SMALLEST_READ, len(pending)), LARGEST_ROW + 1 - len(pending)))
        self._text, self._at = pending + more, 0
        return bool(more)


def _without_repeats(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(entries)
    if len(mapping) == len(entries):
        return mapping
    for key, value in entries:
        is_read = is_known(key) or "role" in mapping or "from" in mapping
        if is_read and value is not mapping[key] and value != mapping[key]:
            raise UsageError(f"it gives {key!r} two values; keep one.")
    return mapping
