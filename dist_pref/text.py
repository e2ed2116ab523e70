"""Keeps users' text, such as a file's name, from acting as markup where it is shown."""

import re

# Control characters but for tab and newline, line separators, bidirectional overrides, and undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """For a terminal: escape codes are spelt out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def code_span(text: str) -> str:
    """For Markdown: one line, between more backticks than it holds in a row."""
    text = printable(text).replace("\n", r"\n")
    ticks = "`" * max(map(len, re.findall("`+", text)), default=0)
    return f"`{ticks} {text} {ticks}`" if ticks else f"`{text}`"
