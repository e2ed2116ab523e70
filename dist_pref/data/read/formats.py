"""Recognises a dataset's format from its columns, and reads each row as a prompt and two answers."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from dist_pref.data.example import ChatPair, Message, Note, Pair, TextPair, UnusableRow
from dist_pref.data.read.images import IMAGE_COLUMNS
from dist_pref.data.read.messages import as_messages, describe, parse_json
from dist_pref.errors import UsageError

Row = dict[str, Any]

_HH_ANSWER = "\n\nAssistant:"
_CHAT_COLUMNS = ("system", "tools", "chat_template_kwargs")
_MEDIA_COLUMNS = {"video", "videos", "audio", "audios"}


class Format(NamedTuple):
    name: str
    columns: tuple[str, ...]
    read: Callable[[Row], TextPair | ChatPair | Pair]
    optional: tuple[str, ...] = _CHAT_COLUMNS

    def unused(self, columns: Collection[str]) -> list[str]:
        return [column for column in columns if column not in (*self.columns, *self.optional, *IMAGE_COLUMNS)]


def refuse_media(columns: Collection[str]) -> None:
    if media := _MEDIA_COLUMNS.intersection(columns):
        raise UsageError(
            f"the column {media.pop()!r} holds media, but only text and images are supported; remove the column."
        )


def known_name(column: str, columns: Collection[str]) -> str:
    """A text column's name may differ from ours by case or spaces."""
    plain = column.strip().lower()
    return plain if plain in TEXT_COLUMNS and plain not in columns else column


def with_known_names(row: Any) -> Row:
    """Columns that no format reads lose their values."""
    if not isinstance(row, dict):
        raise UsageError(f"it is {describe(row)}, but a row must be an object with named columns.")
    named = {}
    for column, value in row.items():
        name = known_name(column, row)
        if name in named:
            raise UsageError(f"two columns stand for {name!r}; keep one.")
        named[name] = value if name in KNOWN_COLUMNS else None
    return named


def recognise(columns: Collection[str]) -> Format:
    refuse_media(columns)
    for candidate in _FORMATS:
        if set(candidate.columns) <= set(columns):
            return candidate
    known = "".join(f"\n  {known.name}: {', '.join(known.columns)}" for known in _FORMATS)
    raise UsageError(f"the columns {list(columns)} fit no known format. Rename them to one of:{known}")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _text(row: Row, column: str) -> str:
    if not isinstance(row[column], str):
        raise UsageError(f"{column!r} is {describe(row[column])}; it must be text.")
    return row[column]


def _answers(row: Row, columns: Sequence[str] = ("chosen", "rejected")) -> list[list[Message]]:
    return [as_messages(row[column], column, "assistant") for column in columns]


def _chat(row: Row, prompt: list[Message], chosen: list[Message], rejected: list[Message]) -> ChatPair:
    if not chosen or not rejected:
        raise UnusableRow(Note.NO_ANSWER)
    # Turns that open both answers belong to the prompt. Often they repeat it, and go on with more turns.
    shared = shared_length(chosen[:-1], rejected[:-1])
    if shared and chosen[0]["role"] != "assistant" and (not prompt or prompt[-1] in chosen[:shared]):
        system = prompt[:1] if prompt and prompt[0]["role"] == "system" and chosen[0]["role"] != "system" else []
        prompt, chosen, rejected = system + chosen[:shared], chosen[shared:], rejected[shared:]
    if not prompt:
        raise UnusableRow(Note.NO_PROMPT)
    if chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        raise UnusableRow(Note.NOT_ASSISTANT)
    if row.get("system") and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": _text(row, "system")}, *prompt]

    template_kwargs = parse_json(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(template_kwargs, dict):
        raise UsageError(f"'chat_template_kwargs' is {describe(template_kwargs)}; it must be a mapping.")
    template_kwargs = {key: value for key, value in template_kwargs.items() if value is not None}
    if tools := parse_json(row.get("tools"), "tools"):
        template_kwargs["tools"] = tools
    return ChatPair(prompt, chosen, rejected, template_kwargs)


def _read_token_ids(row: Row) -> Pair:
    for column in Pair._fields:
        if not isinstance(row[column], list) or not all(type(token) is int and token >= 0 for token in row[column]):
            raise UsageError(f"{column!r} is {describe(row[column])}; it must be a list of token ids.")
    return Pair(*(row[column] for column in Pair._fields))


def _read_openai(row: Row) -> ChatPair:
    request = row["input"]
    if not isinstance(request, dict):
        raise UsageError(f"'input' is {describe(request)}; it must hold 'messages'.")
    prompt = as_messages(request.get("messages"), "input.messages", "user")
    answers = _answers(row, ("preferred_output", "non_preferred_output"))
    return _chat(row | {"tools": request.get("tools") or row.get("tools")}, prompt, *answers)


def _read_sharegpt(row: Row) -> ChatPair:
    return _chat(row, as_messages(row["conversations"], "conversations", "user"), *_answers(row))


def _read_alpaca(row: Row) -> ChatPair:
    prompt = []
    history = parse_json(row.get("history"), "history") or []
    for exchange in history if isinstance(history, list) else [history]:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise UsageError(f"an entry of 'history' is {describe(exchange)}; it must be [instruction, answer].")
        prompt += as_messages(exchange[0], "history", "user") + as_messages(exchange[1], "history", "assistant")
    request = [_text(row, "instruction"), "" if row.get("input") is None else _text(row, "input")]
    return _chat(row, [*prompt, {"role": "user", "content": "\n".join(filter(None, request))}], *_answers(row))


def _read_question(row: Row) -> ChatPair:
    column = next(column for column in ("messages", "question", "input") if column in row)
    return _chat(row, as_messages(row[column], column, "user"), *_answers(row))


def _read_explicit(row: Row) -> TextPair | ChatPair:
    if row["prompt"] is None and isinstance(row["chosen"], list):
        return _read_implicit(row)
    has_chat_columns = any(column in row for column in _CHAT_COLUMNS)
    if not has_chat_columns and all(isinstance(row[column], str) for column in TextPair._fields):
        return TextPair(row["prompt"], row["chosen"], row["rejected"])
    chosen, rejected = _answers(row)
    # Beside whole conversations, a text prompt is only a label for them.
    is_label = isinstance(row["prompt"], str) and any(turn["role"] == "user" for turn in chosen[:2])
    is_label = is_label and chosen[0]["role"] != "assistant"
    return _chat(row, [] if is_label else as_messages(row["prompt"], "prompt", "user"), chosen, rejected)


def _read_implicit(row: Row) -> TextPair | ChatPair:
    if not isinstance(row["chosen"], str):
        return _chat(row, [], *_answers(row))
    if given := [column for column in _CHAT_COLUMNS if row.get(column)]:
        raise UsageError(f"{given[0]!r} needs a conversation, but the row is plain text; add a 'prompt' column.")
    chosen, rejected = row["chosen"], _text(row, "rejected")
    prompt = chosen[: shared_length(chosen, rejected)]
    if _HH_ANSWER in prompt:
        prompt = prompt[: prompt.rindex(_HH_ANSWER) + len(_HH_ANSWER)]
    else:
        if any(re.match(r"\w", side[len(prompt) :]) for side in (chosen, rejected)):
            # Step back out of the word, unless that is all there is, as in scripts without spaces.
            prompt = re.sub(r"\b\w+\Z", "", prompt) or prompt
        prompt = prompt.rstrip(" ")
    if not prompt:
        raise UnusableRow(Note.NO_PROMPT)
    return TextPair(prompt, chosen[len(prompt) :], rejected[len(prompt) :])


_FORMATS = (
    Format("token ids", Pair._fields, _read_token_ids, ()),
    Format("OpenAI", ("input", "preferred_output", "non_preferred_output"), _read_openai),
    Format("ShareGPT", ("conversations", "chosen", "rejected"), _read_sharegpt),
    Format("explicit prompt", ("prompt", "chosen", "rejected"), _read_explicit),
    Format("Alpaca", ("instruction", "chosen", "rejected"), _read_alpaca, ("input", "history", *_CHAT_COLUMNS)),
    *(
        Format("question", (column, "chosen", "rejected"), _read_question)
        for column in ("messages", "question", "input")
    ),
    Format("implicit prompt", ("chosen", "rejected"), _read_implicit),
)
TEXT_COLUMNS = {column for known in _FORMATS for column in (*known.columns, *known.optional)}
KNOWN_COLUMNS = {*TEXT_COLUMNS, *IMAGE_COLUMNS}
