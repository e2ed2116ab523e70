"""Shortens a very long text before it is tokenised, by removing a part that `max_length` would cut anyway.

A tokenizer takes some hundred bytes of memory for each byte of text, and aborts the process when it runs out.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from dist_pref.data.tokenize.chat import Span
from dist_pref.errors import UsageError

# The limit on a prompt plus one answer, after shortening: about two million tokens of English.
LARGEST_TEXT_BYTES = 8_000_000
_ALWAYS_WHOLE = 2**17
# The tokens next to a cut may differ from the whole text's, so this many more are kept than `max_length` leaves.
_SPARE_TOKENS = 1024
_WORD_START = re.compile(r"(?<=\w) \w")


@dataclass(frozen=True)
class Shortener:
    """A shortened text is still longer than `max_length`, so its row is cut or dropped just as the whole would be."""

    count_tokens: Callable[[str], int]
    max_length: int | None
    keeps_prompts_end: bool

    def prompt(self, text: str) -> str:
        return self._shorten(text, self.keeps_prompts_end)

    def answer(self, text: str) -> str:
        return self._shorten(text, keeps_end=False)

    def spans(self, spans: list[Span]) -> list[Span]:
        whole = "".join([span.text for span in spans])
        if (room := len(self.answer(whole))) == len(whole):
            return spans
        kept, loses_scored = [], False
        for text, is_scored in spans:
            if room > 0:
                kept.append(Span(text[:room], is_scored))
            room -= len(text)
            loses_scored |= is_scored and room < 0
        # An answer ends at its last scored token, so some scored text must replace the scored text that was removed.
        return [*kept, Span(" and so on", True)] if loses_scored else kept

    def _shorten(self, text: str, keeps_end: bool) -> str:
        if self.max_length is None:
            return text
        wanted = self.max_length + _SPARE_TOKENS
        size = max(_ALWAYS_WHOLE, 5 * wanted)
        while size < len(text):
            start = len(text) - size if keeps_end else 0
            if keeps_end and (word := _WORD_START.search(text, start, start + size // 2)):
                start = word.start()
            part = text[start:] if keeps_end else text[:size]
            if self.count_tokens(part) > wanted:
                return part
            size *= 2
        return text


def checked_size(text: str) -> str:
    if len(text) > LARGEST_TEXT_BYTES // 4 and len(text[: LARGEST_TEXT_BYTES + 1].encode()) > LARGEST_TEXT_BYTES:
        raise UsageError(
            f"more than {LARGEST_TEXT_BYTES:,} bytes of its text would have to be tokenised at once; "
            "shorten the row, or set a max_length that cuts it."
        )
    return text
