"""Recognises a dataset's format from its columns, and reads each row as a prompt and its answers.

Most formats combine one way to give the prompt with one way to give the answers.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dist_pref.data.example import ChatExample, Example, Message, Note, TextExample, UnusableRow
from dist_pref.data.read.columns import CHAT_COLUMNS, Row
from dist_pref.data.read.conversation import Render, shared_length, with_whole_prompt
from dist_pref.data.read.images import IMAGE_COLUMNS
from dist_pref.data.read.messages import as_messages, as_tools, is_turn, parse_if_messages
from dist_pref.data.read.row_values import read_value
from dist_pref.data.read.scores import ORDER_COLUMNS, read_scores
from dist_pref.data.read.values import as_list, as_number, describe, parse_if_json, parse_json
from dist_pref.errors import UsageError

AnyExample = TextExample | ChatExample | Example
# Each answer's column and value, in file order.
Answers = list[tuple[str, Any]]

HH_QUESTION, HH_ANSWER = "\n\nHuman:", "\n\nAssistant:"
_MEDIA_COLUMNS = {"video", "videos", "audio", "audios", "rejected_images"}


def _as_pair(row: Row, example: Example) -> Example:
    return example if len(example.answers) == 2 else example.rearranged([0, None])


def _by_label(row: Row, example: Example) -> Example:
    if (is_desirable := as_number(row["label"])) not in (0, 1):
        raise UsageError(f"'label' is {describe(row['label'])}; it must be true or false, or 1 or 0.")
    return example.rearranged([0, None] if is_desirable else [None, 0])


def _by_score(row: Row, example: Example) -> Example:
    scores = read_scores(row, len(example.answers))
    if len(set(scores)) < 2:
        raise UnusableRow(Note.ALL_TIED)
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    return example._replace(values={**example.values, "scores": list(map(float, scores))}).rearranged(order)


class AnswerColumns(NamedTuple):
    """One way to give a row's answers."""

    name: str
    columns: tuple[str, ...]
    # Sorts the tokenised answers from file order to best first. It may read the `required` and `optional` columns.
    arrange: Callable[[Row, Example], Example] = _as_pair
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    is_list: bool = False  # one column holds all the answers
    has_preference: bool = True


class Format(NamedTuple):
    prompt_name: str
    prompt_columns: tuple[str, ...]
    read_with: Callable[[Row, Answers], AnyExample]
    answers: AnswerColumns
    prompt_optional: tuple[str, ...] = CHAT_COLUMNS

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.prompt_name, self.answers.name]))

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.prompt_columns, *self.answers.columns, *self.answers.required

    @property
    def optional(self) -> tuple[str, ...]:
        return *self.prompt_optional, *self.answers.optional, "unfinished"

    def unused(self, columns: Collection[str]) -> list[str]:
        return [column for column in columns if column not in (*self.columns, *self.optional, *IMAGE_COLUMNS)]

    def read(self, row: Row, *, takes_lone_answers: bool, render: Render) -> AnyExample:
        row = row | {column: parse_if_messages(row[column], column) for column in self.columns}
        answers = [(column, row[column]) for column in self.answers.columns]
        if self.answers.is_list:
            ((column, values),) = answers
            if not isinstance(values := parse_json(values, column), list):
                raise UsageError(f"{column!r} is {describe(values)}; it must be a list of answers.")
            if len(values) < 2:
                raise UnusableRow(Note.ALL_TIED)
            answers = [(column, parse_if_messages(value, column)) for value in values]
        elif takes_lone_answers and len(answers) == 2 and answers[1][1] in (None, []):
            del answers[1]
        if not isinstance(example := self.read_with(row, answers), ChatExample):
            return example
        system = as_messages(row.get("system") or [], "system", "system")
        return with_whole_prompt(example, system, _history(row), render)

    def arrange(self, row: Row, example: Example, columns: Mapping[str, str], *, keeps_best_only: bool) -> Example:
        """Sorts the tokenised answers, and reads the row's numbers in `columns` into `Example.values`."""
        count = len(example.answers)
        numbers = {ours: read_value(row, ours, theirs, count) for ours, theirs in columns.items() if ours != "scores"}
        per_answer = {column: each for column, each in numbers.items() if isinstance(each, list)}
        example = self.answers.arrange(row, example._replace(values={**example.values, **per_answer}))
        if keeps_best_only and self.answers.is_list:
            example = example.rearranged([0, None]).cut_to(None)
        elif "scores" in columns and "scores" not in example.values:  # a list of two has become a pair
            example = example._replace(values={**example.values, "scores": sorted(read_scores(row, 2), reverse=True)})
        of_row = {column: [each] * len(example.answers) for column, each in numbers.items() if isinstance(each, float)}
        return example._replace(values={**example.values, **of_row})


def read_unfinished(row: Row, count: int) -> list[bool]:
    """Returns, for each of the row's `count` answers, whether generation was cut off before that answer's end."""
    if (given := parse_if_json(row.get("unfinished"))) in (None, ""):
        return [False] * count
    marks = list(map(as_number, as_list(given)))
    if len(marks) != count or not set(marks) <= {0, 1}:
        raise UsageError(
            f"'unfinished' is {describe(given)}; it must hold true or false for each of the {count} answers. "
            "If the column means something else, set dataset_columns: {unfinished: null}."
        )
    return list(map(bool, marks))


def refuse_media(columns: Collection[str]) -> None:
    if media := _MEDIA_COLUMNS.intersection(columns):
        raise UsageError(
            f"the column {media.pop()!r} holds media, but only text and a prompt's images are supported; remove it."
        )


def recognise(columns: Collection[str], mapped: Mapping[str, str | None], *, takes_lone_answers: bool) -> Format:
    """The first format that the columns fit, and that reads all those which the user has `mapped`."""
    refuse_media(columns)
    wanted, is_implicit = list(filter(mapped.get, mapped)), mapped.get("prompt", "") is None and len(mapped) == 1
    for each in _FORMATS:
        fits = (
            set(each.columns) <= set(columns) and not each.unused(wanted) and not (is_implicit and each.prompt_columns)
        )
        if fits and (each.answers.has_preference or takes_lone_answers):
            return each
    raise UsageError(
        f"the columns {list(columns)} fit no known format. Map them with dataset_columns, as in "
        "{question: problem, chosen: good, rejected: bad}, to one of:"
        "\n  pairs: prompt, chosen, rejected\n  ranked lists: prompt, completions, and perhaps scores"
        "\n  unpaired data, for loss_type kto: prompt, completion, label"
        "\n  one answer a row, for loss_type sft: prompt, completion"
        "\nA prompt of plain text is taken as it is. Call it question to put it through the chat template."
    )


def guesses_prompt(row_format: Format, row: Row) -> bool:
    """Whether the prompt's end has to be guessed. Whole conversations and Anthropic HH transcripts show it."""
    if row_format.prompt_columns:
        return False
    if isinstance(chosen := parse_if_messages(row["chosen"], "chosen"), str):
        return HH_ANSWER not in chosen
    return all(turn["role"] == "assistant" for turn in as_messages(chosen, "chosen", "assistant")[:1])


def _text(value: Any, column: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{column!r} is {describe(value)}; it must be text.")
    return value


def _turns(answers: Answers) -> list[list[Message]]:
    return [as_messages(value, column, "assistant") for column, value in answers]


def _chat(row: Row, prompt: list[Message], answers: list[list[Message]]) -> ChatExample:
    template_kwargs = parse_json(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(template_kwargs, dict):
        raise UsageError(f"'chat_template_kwargs' is {describe(template_kwargs)}; it must be a mapping.")
    template_kwargs = {key: value for key, value in template_kwargs.items() if value is not None}
    if tools := as_tools(row.get("tools")):
        template_kwargs["tools"] = tools
    return ChatExample(prompt, answers, template_kwargs)


def _read_token_ids(row: Row, answers: Answers) -> Example:
    def numbers(value: Any, column: str, limit: float, meaning: str) -> list[int]:
        value = parse_json(value, column)
        if not isinstance(value, list) or not all(isinstance(each, int) and 0 <= each < limit for each in value):
            raise UsageError(f"{column!r} is {describe(value)}; it must be a list of {meaning}.")
        return list(map(int, value))

    prompt = numbers(row["prompt_ids"], "prompt_ids", math.inf, "token ids")
    ids, masks = [numbers(value, column, math.inf, "token ids") for column, value in answers], []
    for index, (answer, (column, _)) in enumerate(zip(ids, answers, strict=True)):
        mask = parse_json(row.get(column := column.replace("_ids", "_mask")), column)
        if mask is not None and column == "completions_mask":
            mask = mask[index] if isinstance(mask, list) and len(mask) == len(ids) else []
        masks.append([1] * len(answer) if mask is None else numbers(mask, column, 2, "0s and 1s"))
        if len(masks[-1]) != len(answer):
            raise UsageError(f"{column!r} has {len(masks[-1])} entries for {len(answer)} tokens; give one for each.")
    return Example(prompt, ids, masks).cut_to(None)


def _read_openai(row: Row, answers: Answers) -> ChatExample:
    request = row["input"]
    if not isinstance(request, dict):
        raise UsageError(f"'input' is {describe(request)}; it must hold 'messages'.")
    prompt = as_messages(request.get("messages"), "input.messages", "user")
    return _chat(row | {"tools": request.get("tools") or row.get("tools")}, prompt, _turns(answers))


def _history(row: Row) -> list[Message]:
    """Earlier turns, as messages or as pairs of a question and its answer."""
    turns = []
    for entry in as_list(parse_if_json(row.get("history")) or []):
        if isinstance(entry := parse_if_messages(entry, "history"), dict) or any(map(is_turn, as_list(entry))):
            turns += as_messages(entry, "history", "user")
        elif _is_plain_exchange(entry):
            turns += [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
        elif isinstance(entry, list | tuple) and len(entry) == 2:
            turns += as_messages(entry[0], "history", "user") + as_messages(entry[1], "history", "assistant")
        else:
            raise UsageError(
                f"an entry of 'history' is {describe(entry)}; it must be a message, or [question, answer]. "
                "If the column holds no earlier turns, set dataset_columns: {history: null}."
            )
    return turns


def _is_plain_exchange(entry: Any) -> bool:
    """Whether the entry is a question in plain text and its answer, which is then text too, whatever it resembles."""
    is_two_texts = isinstance(entry, list | tuple) and len(entry) == 2 and all(isinstance(each, str) for each in entry)
    return is_two_texts and isinstance(parse_if_messages(entry[0], "history"), str)


def _read_alpaca(row: Row, answers: Answers) -> ChatExample:
    request = [
        _text(row["instruction"], "instruction"),
        "" if row.get("input") is None else _text(row["input"], "input"),
    ]
    return _chat(row, [{"role": "user", "content": "\n".join(filter(None, request))}], _turns(answers))


def _question_reader(column: str) -> Callable[[Row, Answers], ChatExample]:
    return lambda row, answers: _chat(row, as_messages(row[column], column, "user"), _turns(answers))


def _read_query(row: Row, answers: Answers) -> TextExample | ChatExample:
    """A query is the question, unless the answers hold their own prompt."""
    query, turns = row["query"], _turns(answers)
    is_repeated = isinstance(query, str) and all(
        isinstance(text, str) and (text.startswith(query) or HH_ANSWER in text) for _, text in answers
    )
    if is_repeated and [column for column, _ in answers] == ["chosen", "rejected"]:
        return _read_implicit(row, answers)
    return _chat(row, [] if _is_label(query, turns) else as_messages(query, "query", "user"), turns)


def _is_label(prompt: Any, answers: list[list[Message]]) -> bool:
    """Whether a text prompt is only a title, because the answers are whole conversations."""
    roles = [turn["role"] for turn in answers[0][:2]]
    return isinstance(prompt, str) and "user" in roles and roles[0] != "assistant"


def _read_explicit(row: Row, answers: Answers) -> TextExample | ChatExample:
    prompt, values = row["prompt"], [value for _, value in answers]
    if prompt is None and isinstance(values[0], list | dict):
        return _chat(row, [], _turns(answers))
    if not any(column in row for column in CHAT_COLUMNS) and all(isinstance(each, str) for each in (prompt, *values)):
        return TextExample(prompt, values)
    turns = _turns(answers)
    return _chat(row, [] if _is_label(prompt, turns) else as_messages(prompt, "prompt", "user"), turns)


def _read_implicit(row: Row, answers: Answers) -> TextExample | ChatExample:
    if not isinstance(row["chosen"], str):
        return _chat(row, [], _turns(answers))
    if given := [column for column in CHAT_COLUMNS if row.get(column)]:
        raise UsageError(f"{given[0]!r} needs a conversation, but the row is plain text; add a 'prompt' column.")
    chosen, rejected = row["chosen"], _text(row["rejected"], "rejected")
    prompt = chosen[: shared_length(chosen, rejected)]
    if HH_ANSWER in prompt:
        prompt = prompt[: prompt.rindex(HH_ANSWER) + len(HH_ANSWER)]
    else:
        if any(re.match(r"\w", side[len(prompt) :]) for side in (chosen, rejected)):
            # Drop the unfinished word. In a script without spaces it may be the whole prompt, which is then kept.
            prompt = re.sub(r"\b\w+\Z", "", prompt) or ("" if prompt.isascii() else prompt)
        prompt = prompt.rstrip(" ")
    if not prompt:
        raise UnusableRow(Note.NO_PROMPT)
    return TextExample(prompt, [chosen[len(prompt) :], rejected[len(prompt) :]])


def _conversation_reader(column: str, scores_every_reply: bool) -> Callable[[Row, Answers], ChatExample]:
    """Makes the reader of a conversation that holds its own answer. Another column may hold a rejected answer."""

    def read(row: Row, answers: Answers) -> ChatExample:
        whole, others = as_messages(row[column], column, "user"), _turns(answers)
        roles, start = [turn["role"] for turn in whole], len(whole) - 1
        if roles[-1:] != ["assistant"] and not (scores_every_reply and "assistant" in roles):
            raise UsageError(f"{column!r} must end with the assistant's answer, or the row needs a 'chosen' column.")
        if others and others[0] and others[0][0]["role"] != "assistant":
            return _chat(row, [], [whole, *others])
        if scores_every_reply:
            # A greeting before the first question answers nothing.
            start = next((at for at in range(start) if roles[at] == "assistant" and "user" in roles[:at]), start)
        elif answers and isinstance(answers[0][1], list):  # it replaces every turn since the last question
            with suppress(ValueError):
                start = len(roles) - roles[::-1].index("user")
        return _chat(row, whole[:start], [whole[start:], *others])

    return read


_PAIR = AnswerColumns("", ("chosen", "rejected"))
_RANKED = AnswerColumns("ranked", ("completions",), _by_score, optional=ORDER_COLUMNS, is_list=True)
_LABELLED = AnswerColumns("unpaired", (), _by_label, required=("label",))
_LONE = AnswerColumns("one answer", (), has_preference=False)
# The ways to give a prompt: a name, the column, the reader, and the other columns that it reads.
_PROMPTS: list[tuple[str, str, Callable[[Row, Answers], AnyExample], tuple[str, ...]]] = [
    ("ShareGPT", "conversations", _question_reader("conversations"), ()),
    ("explicit prompt", "prompt", _read_explicit, ()),
    ("Alpaca", "instruction", _read_alpaca, ("input",)),
    *(("question", column, _question_reader(column), ()) for column in ("messages", "question", "input")),
    ("question", "query", _read_query, ()),
]


def _as_token_ids(answers: AnswerColumns) -> Format:
    ids, masks = (tuple(f"{column}_{part}" for column in answers.columns) for part in ("ids", "mask"))
    return Format("token ids", ("prompt_ids",), _read_token_ids, answers._replace(columns=ids), masks)


def _after_a_prompt(answers: AnswerColumns, *columns: str) -> list[Format]:
    """A format for each way to give the prompt. If `columns` are given, any one of them holds the single answer."""
    return [
        Format(name, (prompt,), read, each, (*others, *CHAT_COLUMNS))
        for each in [answers._replace(columns=(column,)) for column in columns] or [answers]
        for name, prompt, read, others in _PROMPTS
    ]


def _within_a_conversation(answers: AnswerColumns) -> list[Format]:
    return [
        Format("conversation", (column,), _conversation_reader(column, not answers.has_preference), answers)
        for column in ("messages", "conversations")
    ]


# The first format that fits the columns is used.
_FORMATS = (
    _as_token_ids(_PAIR),
    Format("OpenAI", ("input",), _read_openai, AnswerColumns("", ("preferred_output", "non_preferred_output"))),
    *_after_a_prompt(_PAIR),
    Format("implicit prompt", (), _read_implicit, _PAIR),
    *_within_a_conversation(AnswerColumns("with a rejected answer", ("rejected",))),
    _as_token_ids(_RANKED),
    *_after_a_prompt(_RANKED),
    Format("NeMo-RL", ("context",), _question_reader("context"), _RANKED),
    _as_token_ids(_LABELLED._replace(columns=("completion",))),
    *_after_a_prompt(_LABELLED, "completion", "output", "response"),
    *_within_a_conversation(_LABELLED),
    *(_as_token_ids(_LONE._replace(columns=(column,))) for column in ("completion", "chosen")),
    *_after_a_prompt(_LONE, "completion", "chosen", "output", "response"),
    *_within_a_conversation(_LONE),
)
