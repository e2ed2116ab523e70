"""Gives a row's columns the names that the formats know them by."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from dist_pref.common.options import nearest
from dist_pref.data.read.images import IMAGE_COLUMNS
from dist_pref.data.read.row_values import MAPPED_VALUES
from dist_pref.data.read.scores import ORDER_COLUMNS, unpack_answers
from dist_pref.data.read.values import is_nan
from dist_pref.errors import UsageError

Row = dict[str, Any]

# These may hold messages, perhaps stored as text.
MESSAGE_COLUMNS = {
    "prompt", "conversations", "messages", "question", "input", "query", "chosen", "rejected", "completion", "output",
    "response", "preferred_output", "non_preferred_output", "context",
}  # fmt: skip
CHAT_COLUMNS = ("system", "history", "tools", "chat_template_kwargs")
NON_IMAGE_COLUMNS = {
    *MESSAGE_COLUMNS, *CHAT_COLUMNS, *ORDER_COLUMNS, "instruction", "completions", "label", "unfinished", "prompt_ids",
    *(f"{answer}_{part}" for answer in ("chosen", "rejected", "completion", "completions") for part in ("ids", "mask")),
}  # fmt: skip
KNOWN_COLUMNS = {*NON_IMAGE_COLUMNS, *IMAGE_COLUMNS}
# No format reads this column. It is carried to the file of scores, to identify the row there.
ID_COLUMN = "id"
# The first column of each row that `sample` writes. It is a hash of the prompt, the model and the settings.
SAMPLE_ID_COLUMN = "sample_id"
# The names of ms-swift, argilla and LLaMA-Factory. Each is used only if the row lacks our name.
_SYNONYMS = {
    "chosen_response": "chosen", "rejected_response": "rejected", "rejected_messages": "rejected", "kto_tag": "label",
}  # fmt: skip
# Fields within a list's answers that give their order. A column of scores or ranks takes precedence.
_ORDER_KEYS = {"completions.score": "scores", "completions.reward": "scores", "completions.rank": "ranks"}
# Words in the name of a column that only describes a row.
_METADATA = re.compile(
    r"(\b|_)(u?u?id|key|source|origin|model|split|lang|language|license|date|time|url|type|category)s?(\b|_)"
)
# Matches an id, a number or a time.
_CODE = re.compile(r"[!-~]*\d[!-~]*|[\d\s:.T+-]*")


def is_known(column: str) -> bool:
    return column.strip().lower() in NON_IMAGE_COLUMNS or column.strip().lower() in _SYNONYMS or column in IMAGE_COLUMNS


def is_sampled(columns: Collection[str]) -> bool:
    """Whether `sample` wrote the data with these columns."""
    return SAMPLE_ID_COLUMN in columns and "unfinished" in columns


def may_be_prompt(column: str, value: Any, depth: int = 3) -> bool:
    if isinstance(value, list | dict) and depth:
        return any(
            may_be_prompt(column, inner, depth - 1) for inner in (value.values() if isinstance(value, dict) else value)
        )
    return isinstance(value, str) and not _METADATA.search(column.lower()) and not _CODE.fullmatch(value[:100])


@dataclass(frozen=True)
class Columns:
    # For each of our names, the data's own. None says that the data has no such column.
    mapped: Mapping[str, str | None]
    # The columns to keep, by their own names; None for all.
    only: Collection[str] | None = None
    # Whether the mapping was written for this source. A shared mapping may name columns that a source lacks.
    is_own: bool = True
    # The columns that the run's losses list. Every row must have them, except those of `MAPPED_VALUES`.
    of_losses: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        keys = {*KNOWN_COLUMNS, *MAPPED_VALUES, *self.of_losses, ID_COLUMN}
        for ours, theirs in self.mapped.items():
            if ours not in keys:
                fix = f" Write it as {{{theirs}: {ours}}}." if theirs in keys else nearest(ours, keys)
                raise UsageError(f"dataset_columns has the key {ours!r}, but its keys are the formats' names.{fix}")

    @cached_property
    def values(self) -> dict[str, str]:
        """The columns whose numbers go to the loss: for each of our names, the data's own."""
        required = [name for name in self.of_losses if name not in MAPPED_VALUES]
        return {name: self.mapped.get(name) or name for name in (*filter(self.mapped.get, MAPPED_VALUES), *required)}

    @cached_property
    def kept(self) -> set[str]:
        """The columns whose values are not dropped on reading, by our names."""
        return {*KNOWN_COLUMNS, *self.values, ID_COLUMN}

    @property
    def of_format(self) -> dict[str, str | None]:
        """The part of the mapping that names a format's columns."""
        return {ours: theirs for ours, theirs in self.mapped.items() if ours in KNOWN_COLUMNS}

    def is_read(self, column: str) -> bool:
        return is_known(column) or column in self.mapped.values() or column in self.values

    def fitted_to(self, columns: Collection[str]) -> "Columns":
        """Returns the mapping for data with these columns. Refuses a column that the data should have but lacks."""
        for column in self.only or ():
            if column not in columns:
                raise UsageError(f"columns names {column!r}, but the data has only {list(columns)}.")
        # A recipe's mapping for its prompts and its evaluation data does not fit its samples, which have our names.
        optional = KNOWN_COLUMNS - set(ORDER_COLUMNS) if is_sampled(columns) else ()
        unread = [column for column in columns if not (self.is_read(column) or _METADATA.search(column.lower()))]
        mapped = {}
        for ours, theirs in self.mapped.items():
            if theirs is None or theirs in columns:
                mapped[ours] = theirs
            elif self.is_own and ((meant := nearest(theirs, unread, cutoff=0.8)) or ours not in optional):
                raise UsageError(f"dataset_columns names {theirs!r}, but the data has only {list(columns)}.{meant}")
        return replace(self, mapped=mapped)

    def unpacked(self, row: Row) -> Row:
        """The row with a further column for each field of its list's answers."""
        lists = (column for column in row if column.strip().lower() == "completions")
        if (column := self.mapped.get("completions", next(lists, None))) not in row:
            return row
        answers, fields = unpack_answers(row[column])
        return row | {column: answers} | fields

    def rename(self, row: Row) -> Row:
        if self.only is not None:
            row = {column: value for column, value in row.items() if column in self.only}
        row, is_order_mapped = self.unpacked(row), any(column in self.mapped for column in ORDER_COLUMNS)
        named = {ours: row[theirs] for ours, theirs in self.mapped.items() if theirs is not None and theirs in row}
        for column, value in row.items():
            plain = column.strip().lower()  # a text column's name may differ from ours by case or spaces
            name = plain if is_known(plain) and plain not in (*row, *IMAGE_COLUMNS) else column
            if column in self.mapped.values():
                continue
            if name in self.mapped or (is_order_mapped and name in ORDER_COLUMNS):
                name = f"{column} (replaced by dataset_columns)"
            if name in named:
                raise UsageError(f"two columns stand for {name!r}; keep one.")
            named[name] = value
        # An empty history must not make a conversation of plain text.
        if named.get("history") in (None, "", "[]", []) or is_nan(named["history"]):
            named.pop("history", None)
        return _without_synonyms(named if is_order_mapped else _with_one_order(named))


def _with_one_order(row: Row) -> Row:
    if "scores" in row and "ranks" in row:
        row["ranks (replaced by scores)"] = row.pop("ranks")
    for theirs, ours in _ORDER_KEYS.items():
        if theirs in row and not any(column in row for column in ORDER_COLUMNS):
            row[ours] = row.pop(theirs)
    return row


def _without_synonyms(row: Row) -> Row:
    synonyms = _SYNONYMS | ({"response": "chosen"} if "rejected_response" in row else {})
    for theirs, ours in [(theirs, ours) for theirs, ours in synonyms.items() if theirs in row and ours not in row]:
        if (value := row.pop(theirs)) is not None and row.get(ours) is not None:
            raise UsageError(f"two columns stand for {ours!r}; keep one, or choose with dataset_columns.")
        row[ours] = row.get(ours) if value is None else value
    return row
