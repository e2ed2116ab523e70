"""A pair, before and after tokenising."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

Message = dict[str, Any]


class TextPair(NamedTuple):
    prompt: str
    chosen: str
    rejected: str

    @property
    def has_empty_answer(self) -> bool:
        return not (self.chosen.strip() and self.rejected.strip())


@dataclass(frozen=True)
class ChatPair:
    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def has_empty_answer(self) -> bool:
        answers = (self.chosen, self.rejected)
        return not all(any(turn["content"].strip() or turn.get("tool_calls") for turn in turns) for turns in answers)


class Pair(NamedTuple):
    prompt_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]


class Note(Enum):
    """What can happen to a row, as the report words it."""

    CUT = "cut to max_length"
    EQUAL = "kept with equal answers, which teach no preference"
    EMPTY = "kept with an empty answer"
    TEXT_REMOVED = "lost part of an answer (such as its reasoning) to the chat template; see chat_template_kwargs"
    PROMPT_TOO_LONG = "dropped: the prompt leaves no room for an answer within max_length"
    ANSWER_TOO_LONG = "dropped: an answer leaves no room for a prompt within max_length"
    NO_PROMPT = "dropped: there is no prompt, or the two sides share none"
    NO_ANSWER = "dropped: an answer has no tokens"
    NOT_ASSISTANT = "dropped: the two sides part at a turn that is not the assistant's"
    IMAGE_CUT = "dropped: keep_end would cut a prompt that holds an image; raise max_length"


class UnusableRow(Exception):
    """A well-formed row that holds nothing to train on. It is dropped and counted."""

    def __init__(self, note: Note) -> None:
        super().__init__(note)
        self.note = note
