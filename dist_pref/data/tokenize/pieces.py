"""Finds what a chat template has left out, by looking for each piece of a turn in its text."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from dist_pref.data.example import Message
from dist_pref.data.read.messages import IMAGE_MARK, REASONING_KEYS

# Templates replace these tags with their own, so a text is split at them.
_SEPARATORS = re.compile(f"</?think>|{IMAGE_MARK}")


def pieces(turn: Message) -> list[str]:
    """The pieces of a turn's text that any template should write, whatever it puts around them."""
    texts = [turn.get(key) for key in ("content", "function_calls", *REASONING_KEYS)]
    for function in _functions(turn.get("tool_calls") or []):
        texts += [function["name"], *_texts_within(function.get("arguments"))]
    split = (piece.strip() for text in texts if isinstance(text, str) for piece in _SEPARATORS.split(text))
    return list(filter(None, split))


def tool_names(tools: list[Any]) -> list[str]:
    return [function["name"] for function in _functions(tools) if isinstance(function.get("name"), str)]


def are_written(turns: list[Message], text: str) -> Iterator[bool]:
    """For each piece of the turns, whether `text` has it, perhaps escaped as JSON, or with other spacing."""
    texts, places = cache(lambda is_bare: _without_space(text) if is_bare else text), [0, 0]

    def is_near(form: str, is_bare: bool, reach: int | None) -> bool:
        start, end = (max(places[is_bare] - reach, 0), places[is_bare] + reach) if reach else (0, None)
        at = texts(is_bare).find(_without_space(form) if is_bare else form, start, end)
        if at >= 0:
            places[is_bare] = max(at, places[is_bare]) if reach else at
        return at >= 0

    # A piece is first looked for near the previous piece. Searching the whole text for each would take quadratic time.
    before = 0
    for turn in turns:
        own = pieces(turn)
        size = sum(map(len, own))
        reach, before = 1024 + 6 * (before + size), size
        for piece in own:
            yield is_near(piece, False, reach) or any(
                is_near(form, is_bare, each)
                for each in (reach, None)
                for is_bare in (False, True)
                for form in _forms(piece)
            )


def writes_all(turns: list[Message], text: str) -> bool:
    calls = Counter(name for turn in turns if "tool_calls" in turn for name in tool_names(turn["tool_calls"]))
    return all(text.count(name) >= count for name, count in calls.items()) and all(are_written(turns, text))


def _forms(piece: str) -> Iterator[str]:
    yield piece
    yield from (json.dumps(piece, ensure_ascii=each)[1:-1] for each in (False, True))


def _without_space(text: str) -> str:
    """Works on a part at a time, since a list of a huge text's words takes ten times the text's memory."""
    return "".join("".join(text[start : start + 2**20].split()) for start in range(0, len(text), 2**20))


def _functions(entries: list[Any]) -> list[dict[str, Any]]:
    functions = (entry.get("function", entry) for entry in entries if isinstance(entry, dict))
    return [function for function in functions if isinstance(function, dict)]


def _texts_within(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_within(inner)
