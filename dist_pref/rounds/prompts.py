"""Reads the prompts of a dataset in any of our formats, and writes a prompt with its answers as a ranked list."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dist_pref.data.example import ChatExample, Example, Note, TextExample, UnusableRow
from dist_pref.data.read.columns import Row, is_known
from dist_pref.data.read.formats import AnyExample, Format, guesses_prompt, recognise
from dist_pref.data.read.messages import as_messages
from dist_pref.data.read.sources import Place, Source
from dist_pref.data.report import Report
from dist_pref.data.tokenize.encoding import CausalEncoding
from dist_pref.errors import UsageError, as_usage_error, errors_about
from dist_pref.training.setup.inputs import Inputs

# Every format has answers, so a row that holds only a prompt is read with this placeholder for one.
_PLACEHOLDER = {"completion": "\0", "completion_ids": [0]}
# Some chat templates end the prompt with this tag. A reply's text must then start with it too.
_THINK = "<think>"
# Decoding an answer after this many of its prompt's tokens keeps a space at the answer's start.
_CONTEXT_TOKENS = 8


class Answer(NamedTuple):
    ids: list[int]  # with the stop token, unless the answer is unfinished
    text: str  # without it
    is_unfinished: bool


@dataclass(frozen=True)
class Prompt:
    place: Place
    ids: list[int]
    room: int  # the most tokens in an answer
    content: Any  # messages, or plain text
    template_kwargs: dict[str, Any]
    columns: Row  # the whole row that it was read from
    opening: str = ""  # the start of the reply, if the chat template has written that

    @property
    def is_chat(self) -> bool:
        return isinstance(self.content, list)

    @property
    def context(self) -> list[int]:
        """The prompt's last tokens if an answer continues their text, and none if it starts a turn."""
        return [] if self.is_chat and self.content[-1]["role"] != "assistant" else self.ids[-_CONTEXT_TOKENS:]

    def as_text_row(self, answers: Sequence[Answer]) -> Row:
        """A reply is written as a message, so that its text is never taken for JSON."""
        texts = [self.opening + answer.text for answer in answers]
        row = {"prompt": self.content}
        row["completions"] = [[{"role": "assistant", "content": text}] for text in texts] if self.is_chat else texts
        row["unfinished"] = [answer.is_unfinished for answer in answers]
        kwargs = dict(self.template_kwargs)
        template = {"tools": kwargs.pop("tools", None), "chat_template_kwargs": kwargs}
        return row | {column: value for column, value in template.items() if value}

    def as_row(self, answers: Sequence[Answer], scores: Sequence[float] | None) -> Row:
        """Without scores, the column is null. Training then refuses the row, and does not take its order as a rank."""
        row = self.as_text_row(answers) | {"scores": scores}
        if "prompt_ids" in self.columns:
            del row["prompt"], row["completions"]
            row = {"prompt_ids": self.ids, "completions_ids": [answer.ids for answer in answers]} | row
        others = [name for name in self.columns if not is_known(name) and not name.startswith("completions.")]
        return row | {name: self.columns[name] for name in others}


def read_prompts(
    sources: Sequence[Source], inputs: Inputs, max_new_tokens: int, only: Collection[tuple[str, int]] | None = None
) -> Iterator[Prompt]:
    """Yields the prompt of each row, or `only` of the rows at these files and numbers.

    A row that cannot be used is dropped and counted, as in training.
    """
    for source in sources:
        encoding, report = inputs.encoding(), Report(source.origin.label, "prompts", [], [])
        for place, row in source.whole_rows():
            if only is not None and (place.part, place.row) not in only:
                continue
            try:
                with errors_about(place):
                    example = _without_answers(row, source, encoding)
                    prompt = _as_prompt(example, place, row, inputs, encoding, max_new_tokens)
            except UnusableRow as unusable:
                report.count(place, {unusable.note}, is_kept=False)
            else:
                is_empty = not isinstance(example, Example) and example.has_empty_prompt
                if not report.kept:
                    report.skips_template = encoding.skips_template(example)
                report.count(place, [Note.EMPTY_PROMPT] if is_empty else [], is_kept=True)
                yield prompt
        if report.rows:
            report.refuse_if_unusable()
            report.log()


def _without_answers(row: Row, source: Source, encoding: CausalEncoding) -> AnyExample:
    row = dict.fromkeys(source.origin.columns) | row
    if not (row_format := _format_with_answers(row, source)):
        row = _PLACEHOLDER | row
        try:
            row_format = recognise(row, source.columns.of_format, takes_lone_answers=True)
        except UsageError:
            raise UsageError(
                f"none of the columns {source.origin.columns} is known to hold the prompt. Set dataset_columns: "
                "{question: NAME} to put a column through the chat template, or {prompt: NAME} for plain text."
            ) from None
    others = row_format.unused(source.origin.possible_prompts)
    if others and "prompt" not in source.columns.mapped and guesses_prompt(row_format, row):
        raise UsageError(f"{others[0]!r} may hold the prompt; if so, set dataset_columns: {{question: {others[0]}}}.")
    if row_format.answers.is_list:  # a list of fewer than two answers would drop its row
        (column,) = row_format.answers.columns
        row[column] = 2 * [_PLACEHOLDER[column.replace("completions", "completion")]]
    with as_usage_error("it holds half of a surrogate pair, as when an emoji is cut", UnicodeError, fix="Remove that."):
        json.dumps([row[column] for column in row if is_known(column)], ensure_ascii=False, default=str).encode()
    example = row_format.read(row, takes_lone_answers=True, render=encoding.render)
    if isinstance(example, ChatExample):
        encoding.check_template_kwargs(example.template_kwargs)
        return replace(example, answers=[[{"role": "assistant", "content": ""}]])
    if encoding.settings.template_kwargs:
        raise UsageError("chat_template_kwargs is set, but the row is not a conversation; remove the key.")
    return TextExample(example.prompt, [""]) if isinstance(example, TextExample) else example


def _format_with_answers(row: Row, source: Source) -> Format | None:
    """Returns None if the row holds only a prompt."""
    try:
        row_format = recognise(row, source.columns.of_format, takes_lone_answers=True)
    except UsageError:
        return None
    if row_format.answers.columns:
        return row_format
    column = row_format.prompt_columns[0]  # a whole conversation, which has an answer only if it ends with one
    turns = as_messages(row[column], column, "user")
    return row_format if turns and turns[-1]["role"] == "assistant" else None


def _as_prompt(
    example: AnyExample, place: Place, row: Row, inputs: Inputs, encoding: CausalEncoding, max_new_tokens: int
) -> Prompt:
    ids = example.prompt_ids if isinstance(example, Example) else encoding.prompt_ids(example)
    if not ids:
        raise UnusableRow(Note.NO_PROMPT)
    if max(ids) >= inputs.vocab_size:
        raise UsageError(f"token id {max(ids)} is outside the model's vocabulary of {inputs.vocab_size}.")
    limit = min(filter(None, [inputs.max_length, inputs.policy.max_positions]), default=len(ids) + max_new_tokens)
    if len(ids) >= limit:
        raise UnusableRow(Note.PROMPT_TOO_LONG)
    room = min(max_new_tokens, limit - (1 if inputs.policy.config.is_encoder_decoder else len(ids)))
    if not isinstance(example, ChatExample):
        text = inputs.tokenizer.decode(ids) if isinstance(example, Example) else example.prompt
        return Prompt(place, ids, room, text, {}, row)
    _, tag, space = inputs.tokenizer.decode(ids[-_CONTEXT_TOKENS:]).rpartition(_THINK)
    is_opened = tag and not space.strip() and example.prompt[-1]["role"] != "assistant"
    kwargs = inputs.config.chat_template_kwargs | example.template_kwargs
    return Prompt(place, ids, room, example.prompt, kwargs, row, tag + space if is_opened else "")
