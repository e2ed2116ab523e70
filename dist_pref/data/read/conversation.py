"""Finds where a conversation's prompt ends and its answers start, and what its chat template ignores."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dist_pref.data.example import ChatExample, Message, Note, UnusableRow
from dist_pref.data.read.messages import OLMO_KEYS, REASONING_KEYS, TURN_KEYS
from dist_pref.errors import UsageError

# Returns the chat template's text for some turns of an example.
Render = Callable[[ChatExample, list[Message]], str]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def with_whole_prompt(
    example: ChatExample, system: list[Message], history: list[Message], render: Render
) -> ChatExample:
    """Moves the turns that open every answer to the prompt, and adds `system` and `history` if it lacks them."""
    if not all(answers := example.answers):
        raise UnusableRow(Note.NO_ANSWER)
    prompt, first = _without_an_answer(example.prompt, answers), answers[0]
    shared = min(_shared_turns(example, answer, render) for answer in answers)
    # The answers often start by repeating the prompt, and then add more turns.
    opening = [] if first[0]["role"] == "assistant" else _gist(first[:shared])
    if opening and (not (asked := _gist(prompt)) or asked[-1] in opening):
        counts = range(min(shared, len(prompt)), 0, -1)
        repeated = next((count for count in counts if opening[:count] == asked[-count:]), 0)
        has_own_system = prompt and prompt[0]["role"] == "system" and first[0]["role"] != "system"
        before = prompt[:-repeated] if repeated else prompt[: 1 if has_own_system else 0]
        prompt, answers = before + first[:shared], [answer[shared:] for answer in answers]
    if not prompt:
        raise UnusableRow(Note.NO_PROMPT)
    if any(answer[0]["role"] != "assistant" for answer in answers):
        raise UnusableRow(Note.NOT_ASSISTANT)
    if any(all(turn.get("weight") == 0 for turn in answer if turn["role"] == "assistant") for answer in answers):
        raise UnusableRow(Note.NOT_SCORED)

    (own_system, prompt), (earlier_system, history) = _split_system(prompt), _split_system(history)
    if history and _gist(history[-len(prompt) :]) == _gist(prompt):  # the history repeats the prompt
        history = history[: -len(prompt)]
    if _gist(prompt[: len(history)]) != _gist(history):
        prompt = history + prompt
    # No turn of the prompt is scored. If the last turn starts a reply, the answers must not inherit its weight.
    prompt = [_without(turn, "weight") for turn in (own_system or earlier_system or system) + prompt]
    example = replace(example, prompt=prompt, answers=answers)
    _check_olmo_turns(example, render)
    return example


def unused_keys(examples: Iterable[ChatExample], render: Render) -> list[str]:
    """The keys of turns that neither we nor the chat template read, found by rendering without each key."""
    is_used: dict[tuple[str, str], bool] = {}
    for example in examples:
        for turns in (example.prompt + answer for answer in example.answers):
            for role, key in [(turn["role"], key) for turn in turns for key in turn if key not in TURN_KEYS]:
                if (role, key) not in is_used:
                    bare = [_without(turn, key) if turn["role"] == role else turn for turn in turns]
                    is_used[role, key] = not _render_alike(example, turns, bare, render)
    used = {key for (_, key), is_written in is_used.items() if is_written}
    return list(dict.fromkeys(key for _, key in is_used if key not in used))


def _shared_turns(example: ChatExample, answer: list[Message], render: Render) -> int:
    """How many opening turns `answer` shares with the first answer, ignoring what the template does not write."""
    one, other = example.answers[0][:-1], answer[:-1]
    equal = shared_length(one, other)
    similar = equal + shared_length(_gist(one[equal:]), _gist(other[equal:]))

    def differ(count: int) -> bool:
        return not _render_alike(example, one[:count], other[:count], render)

    if equal == similar or not differ(similar):
        return similar
    return equal + bisect.bisect_left(range(equal + 1, similar), True, key=differ)


def _render_alike(example: ChatExample, one: list[Message], other: list[Message], render: Render) -> bool:
    with suppress(UsageError):
        return render(example, one) == render(example, other)
    return False


def _gist(turns: list[Message]) -> list[Any]:
    """What each turn says, without its metadata or the ids of its calls."""
    said = ("role", "content", *REASONING_KEYS, *OLMO_KEYS)
    return [([turn.get(key) or "" for key in said], _calls(turn)) for turn in turns]


def _calls(turn: Message) -> list[Any]:
    functions = [call.get("function", call) for call in turn.get("tool_calls", [])]
    return [(function["name"], function.get("arguments")) for function in functions]


def _without_an_answer(prompt: list[Message], answers: list[list[Message]]) -> list[Message]:
    """Removes an answer from the prompt's end. A column of messages often holds the whole chosen conversation."""

    def outline(turns: list[Message]) -> list[Any]:
        return [(turn["role"], turn["content"].strip(), _calls(turn), turn.get("function_calls")) for turn in turns]

    if not prompt or prompt[-1]["role"] != "assistant":
        return prompt
    for answer in answers:
        if outline(prompt[-len(answer) :]) == outline(answer):
            return prompt[: -len(answer)]
    return prompt


def _split_system(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    count = 1 if turns and turns[0]["role"] == "system" else 0
    return turns[:count], turns[count:]


def _without(turn: Message, key: str) -> Message:
    return {other: value for other, value in turn.items() if other != key}


def _check_olmo_turns(example: ChatExample, render: Render) -> None:
    """Refuses OLMo's calls and tool results if the chat template, being another model's, would leave them out."""
    for turns in (example.prompt + answer for answer in example.answers):
        variants = {}
        if any(turn.get("function_calls") for turn in turns):
            variants["'function_calls'"] = [
                _without(turn, "function_calls") if turn.get("function_calls") else turn for turn in turns
            ]
        if any(turn["role"] == "environment" for turn in turns):
            variants["the role 'environment'"] = [turn for turn in turns if turn["role"] != "environment"]
        for what, bare in variants.items():
            if _render_alike(example, turns, bare, render):
                raise UsageError(
                    f"a turn has {what}, which the chat template does not write. Use 'tool_calls' and the role "
                    "'tool', or set chat_template_path to OLMo 3's template."
                )
