"""Finds what a chat template has left out, by looking for each piece of a turn in its text."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from dist_pref.data.example import Message
from dist_pref.data.read.messages import IMAGE_MARK, REASONING_KEYS

# Templates replace these with their own.
_SEPARATORS = re.compile(f"</?think>|{IMAGE_MARK}")


def pieces(turn: Message) -> list[str]:
    """The stretches of a turn that a template should write out, however it frames them."""
    texts = [turn.get(key) for key in ("content", *REASONING_KEYS)]
    for function in _functions(turn.get("tool_calls") or []):
        texts += [function["name"], *_texts_within(function.get("arguments"))]
    split = (piece.strip() for text in texts if isinstance(text, str) for piece in _SEPARATORS.split(text))
    return list(filter(None, split))


def tool_names(tools: list[Any]) -> list[str]:
    return [function["name"] for function in _functions(tools) if isinstance(function.get("name"), str)]


def is_written(piece: str, text: str) -> bool:
    """Perhaps escaped as JSON, or with other spacing."""
    if piece in text:
        return True
    forms = (piece, *(json.dumps(piece, ensure_ascii=each)[1:-1] for each in (False, True)))
    return any("".join(form.split()) in "".join(text.split()) for form in forms)


def writes_all(turns: list[Message], text: str) -> bool:
    calls = Counter(name for turn in turns for name in tool_names(turn.get("tool_calls") or []))
    has_every_call = all(text.count(name) >= count for name, count in calls.items())
    return has_every_call and all(is_written(piece, text) for turn in turns for piece in pieces(turn))


def _functions(entries: list[Any]) -> list[dict[str, Any]]:
    functions = (entry.get("function", entry) for entry in entries if isinstance(entry, dict))
    return [function for function in functions if isinstance(function, dict)]


def _texts_within(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_within(inner)
