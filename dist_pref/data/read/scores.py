"""Finds what a row says about the order of its answers: in a column, or inside each answer."""

import re
from contextlib import suppress
from typing import Any

from dist_pref.data.read.messages import TURN_KEYS, is_turn, parse_if_messages
from dist_pref.data.read.values import as_list, as_number, describe, parse_if_json, parse_json
from dist_pref.errors import UsageError

# A list's order is given by one of these. A higher score is better, and so is a lower rank.
ORDER_COLUMNS = ("scores", "ranks")
# The keys under which an object that is not a message may hold its answer. NeMo-RL uses the first.
_ANSWER_KEYS = ("completion", "response", "answer", "output", "text", "content", "message", "messages")
_JUDGEMENT = re.compile(r"score|reward|rating|grade|rank|label|correct|prefer|best|winner|chosen|vote", re.IGNORECASE)
# Columns with such names, like `reward_model`, identify an answer or its judge. They do not rate the answer.
_IDENTIFIER = re.compile(r"(\b|_)(u?u?id|model|name|source)s?\Z|\bindex\Z", re.IGNORECASE)


def read_scores(row: dict[str, Any], count: int) -> list[float]:
    """A score for each of the row's `count` answers. If the row gives none, the best answer is the first."""
    if not (column := next((column for column in ORDER_COLUMNS if column in row), None)):
        return list(range(count, 0, -1))
    if (given := parse_json(row[column], column)) is None:
        raise UsageError(
            f"{column!r} is missing; give the row one number for each answer. "
            "`dist-pref sample` writes scores only if it has a reward."
        )
    numbers = [number for number in map(as_number, as_list(given)) if number is not None]
    if not len(as_list(given)) == len(numbers) == count:
        raise UsageError(
            f"{column!r} is {describe(given)}; it must be a list of {count} numbers, one for each answer, "
            "written as in [1500, 0.5]."
        )
    worst_rank = max(numbers)
    return numbers if column == "scores" else [worst_rank + 1 - rank for rank in numbers]


def may_be_scores(column: str, value: Any, count: int) -> bool:
    """Whether its name or its values suggest that a column judges the row's `count` answers."""
    if value in (None, "", []) or _IDENTIFIER.search(column):
        return False
    if _JUDGEMENT.search(column):
        return True
    if isinstance(value := parse_if_json(value), dict):
        return any(may_be_scores(str(key), inner, count) for key, inner in value.items())
    if not isinstance(value, list) or len(value) != count:
        return False
    if all(isinstance(each, dict) for each in value):
        return any(_JUDGEMENT.search(str(key)) for each in value for key in each)
    given = [each for each in value if each is not None]
    return bool(given) and None not in map(as_number, given)


def unread_order(column: str) -> str:
    """What to tell the user about a column that may hold a list's order."""
    advice = (
        f"has no column 'scores', but {column!r} may hold them. Set dataset_columns: {{scores: {column}}} if higher is "
        f"better, {{ranks: {column}}} if lower is, or {{scores: null}} if each row's best answer comes first."
    )
    if column in ("label", "labels"):
        advice += (
            " But if 'completions' are the steps of one answer, as in stepwise data, no loss here can learn from "
            "them; join them into one 'completion' with one 'label', for loss_type kto."
        )
    return advice


def unpack_answers(value: Any) -> tuple[Any, dict[str, list[Any]]]:
    """Returns a list's bare answers, and their other fields as columns such as `completions.score`."""
    if not isinstance(entries := parse_if_json(value), list):
        return value, {}
    parts = list(map(_answer_and_fields, entries))
    keys = dict.fromkeys(key for _, fields in parts for key in fields)
    columns = {f"completions.{key}": [fields.get(key) for _, fields in parts] for key in keys}
    return [answer for answer, _ in parts], columns


def _answer_and_fields(entry: Any) -> tuple[Any, dict[str, Any]]:
    with suppress(UsageError):  # if the column is used, reading the row raises the error again
        entry = parse_if_messages(entry, "completions")
    if isinstance(entry, dict) and not is_turn(entry) and (key := next(filter(entry.__contains__, _ANSWER_KEYS), "")):
        answer, fields = _answer_and_fields(entry[key])
        return answer, fields | {other: value for other, value in entry.items() if other != key}
    turns, fields = [], {}
    for turn in as_list(entry):
        if is_turn(turn):  # of several turns with a score, the last counts
            own = {key: value for key, value in turn.items() if key not in TURN_KEYS and value is not None}
            fields |= {key: value for key, value in own.items() if may_be_scores(key, [value], 1)}
            turn = {key: value for key, value in turn.items() if not _JUDGEMENT.search(key) or key not in fields}
        turns.append(turn)
    return turns if isinstance(entry, list) else turns[0], fields
