"""Checks chat turns and tools, and brings them into the form that chat templates take."""

import re
from collections.abc import Iterator
from typing import Any

from dist_pref.common.options import nearest
from dist_pref.data.example import Message
from dist_pref.data.read.values import as_list, as_number, describe, parse_json
from dist_pref.errors import UsageError

# The placeholder for an image within a turn's text. No real text contains it.
IMAGE_MARK = "\0image\0"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "tool_response": "tool"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "environment")
}
# LLaMA-Factory's and ms-swift's roles for a turn whose text is a call.
_CALL_ROLES = ("function_call", "tool_call")
# OLMo 3 gives a reply's calls, and the system turn's tools, as text that its template writes as it is.
OLMO_KEYS = ("function_calls", "functions")
# Other trainers' ways to say whether a turn is scored. The first three can also ask that a question be scored.
_TRAIN_KEYS = ("train", "training", "trainable")
_WEIGHT_KEYS = (*_TRAIN_KEYS, "weight", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask", "masked")
# axolotl's way to score a part of a turn.
_DETAIL_KEYS = ("train_detail", "training_detail")
_MARK_KEYS = {*_WEIGHT_KEYS, *_DETAIL_KEYS}
# The keys of a turn that are read here. Any other goes to the chat template as it is.
TURN_KEYS = {
    "role", "content", "from", "value", "tool_calls", "tool_call_id", "function_call", "function_calls",
    *REASONING_KEYS, *_MARK_KEYS,
}  # fmt: skip
_SAID_KEYS = {"content", "value", "text", "parts", "tool_calls", "function_call", "function_calls"}
_ROLE_KEY = r"""["'](role|from)\\*["']\s*:"""
_MAY_BE_TURNS = re.compile(r"""[\s"'\\(\[]*+\{.*?""" + _ROLE_KEY, re.DOTALL)
_USUAL_ROLE = re.compile(_ROLE_KEY + r"""\s*\\*["'](system|user|human|assistant|gpt)\\*["']""")
_CONTENT_KEY = re.compile(r"""["'](content|parts|tool_calls|function_calls?)\\*["']\s*:|["']from\\*["']\s*:""")
_OPENS_A_LIST = re.compile(r"""\s*(\{\s*["']\w+["']\s*:\s*)?\[""")
_LIST_OF_TEXTS = re.compile(r"""\[\s*\{[^{}]*["'](text|value)\\*["']\s*:""")
_AS_IT_IS = "To train on such a text as it is, make it a message's content."


def parse_if_messages(value: Any, column: str) -> Any:
    """Parses messages that are stored as text. Text that holds other JSON, as an answer may, stays text."""
    if not isinstance(value, str) or not _MAY_BE_TURNS.match(value):
        return value
    # A record such as {"role": "developer", "text": ...} is a message only as one of a list.
    if not (value.lstrip().startswith("[") or _CONTENT_KEY.search(value) or _LIST_OF_TEXTS.search(value)):
        return value
    try:
        parsed = parse_json(value, column)
    except UsageError as error:
        is_only_json = _OPENS_A_LIST.match(value) or (value.rstrip().endswith("}") and "content" in value)
        if is_only_json and _USUAL_ROLE.search(value):
            raise UsageError(f"it holds messages that cannot be read: {error} {_AS_IT_IS}") from None
        return value
    if isinstance(parsed, str):  # it was encoded twice
        return value if isinstance(parsed := parse_if_messages(parsed, column), str) else parsed
    return parsed if all(map(is_turn, as_list(parsed))) or _holds_turns(parsed, column) else value


def is_turn(value: Any) -> bool:
    """Whether the value looks like a chat turn. Its role may still be refused later."""
    if not isinstance(value, dict):
        return False
    if "role" in value and value.keys() & {"content", "tool_calls"}:
        return True
    return _has_known_role(value) and bool(value.keys() & _SAID_KEYS)


def _has_known_role(turn: dict[str, Any]) -> bool:
    return turn.get("role", turn.get("from")) in (*_ROLES, *_CALL_ROLES, "model")


def _holds_turns(value: Any, column: str) -> bool:
    """Whether the value holds a turn at any depth. Other JSON often has a `role`, so only chat roles count."""
    if isinstance(value, str):
        return parse_if_messages(value, column) is not value
    if is_turn(value):
        return _has_known_role(value)
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return any(_holds_turns(each, column) for each in inner)


def _unwrapped(value: Any, column: str) -> Iterator[Any]:
    """Yields the turns within any lists, JSON text and objects such as {"messages": [...]}."""
    if isinstance(value := parse_if_messages(value, column), list):
        for each in value:
            yield from _unwrapped(each, column)
    elif isinstance(value, dict) and "role" not in value and "from" not in value and _holds_turns(value, column):
        key = next(key for key, inner in value.items() if _holds_turns(inner, column))
        if others := [other for other, inner in value.items() if other != key and inner not in (None, "", [], {})]:
            raise UsageError(
                f"{column!r} holds messages under {key!r}, beside {', '.join(map(repr, others))}, which would be "
                f"left out. Give the messages alone, and the rest as columns of the row. {_AS_IT_IS}"
            )
        yield from _unwrapped(value[key], column)
    else:
        yield value


def as_tools(value: Any) -> list[Any]:
    """Returns the tools' schemas as templates expect them. LLaMA-Factory stores them without the wrapping."""
    tools = [parse_json(tool, "tools") for tool in as_list(parse_json(value, "tools") or [])]
    if wrong := [tool for tool in tools if not isinstance(tool, dict)]:
        raise UsageError(f"an entry of 'tools' is {describe(wrong[0])}; it must be a function's schema.")
    return [
        {"type": "function", "function": {key: part for key, part in tool.items() if key != "type"}}
        if "name" in tool and "function" not in tool
        else tool
        for tool in tools
    ]


def as_messages(value: Any, column: str, role: str) -> list[Message]:
    """Reads a list of turns, a single turn, or plain text, which becomes one turn by `role`."""
    if isinstance(value := parse_if_messages(value, column), str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list | dict):
        raise UsageError(f"{column!r} is {describe(value)}; it must be text or messages.")
    messages: list[Message] = []
    for turn in _unwrapped(value, column):
        message = _as_message(turn, column)
        # ms-swift gives each call a turn of its own, after any text of the same reply.
        if turn.get("role") == "tool_call" and messages and messages[-1]["role"] == "assistant":
            if message.get("weight") != messages[-1].get("weight"):
                raise UsageError(f"a reply in {column!r} and its tool call are one turn; score both, or neither.")
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _as_message(turn: Any, column: str) -> Message:
    if not isinstance(turn, dict):
        raise UsageError(f"a turn in {column!r} is {describe(turn)}; it must have 'role' and 'content'.")
    # Templates ask whether a key is there, not whether it is null.
    message = {key: value for key, value in turn.items() if value is not None and (value or key != "tool_calls")}
    if "from" in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value", None)
    if "function_call" in message:  # OpenAI's earlier form
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    role, content = message.get("role"), message.get("content")
    if role in _CALL_ROLES:
        content, functions = _text_and_calls(content, column)
        message["tool_calls"], role = [{"type": "function", "function": each} for each in functions], "assistant"
    if not isinstance(role, str) or role not in _ROLES:
        raise UsageError(f"unknown role {role!r} in {column!r}.{nearest(role, _ROLES)} Roles: {', '.join(_ROLES)}.")
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_as_call(call, column) for call in as_list(calls)]
        content = content or ""
    if content is None and any(map(message.get, (*REASONING_KEYS, "function_calls"))):
        content = ""
    if isinstance(content, list):
        parts, content = content, "".join(_text_of_part(part, column) for part in content)
        if role in ("assistant", "gpt") and any(set(_weights(part).values()) - {1} for part in parts):
            raise UsageError(f"a content part in {column!r} has a weight of its own; mark the whole reply instead.")
    if not isinstance(content, str):
        raise UsageError(f"the content of a {role} turn in {column!r} is {describe(content)}; it must be text.")
    return _with_weight(message | {"role": _ROLES[role], "content": content}, column)


def _with_weight(message: Message, column: str) -> Message:
    """A reply that any trainer's key marks as not scored gets `weight: 0`. Other turns get no weight."""
    if _MARK_KEYS.isdisjoint(message):
        return message
    if detail := next(filter(message.get, _DETAIL_KEYS), None):
        raise UsageError(f"a turn in {column!r} has {detail!r}, but only whole replies can be scored; remove it.")
    weights = _weights(message)
    bare = {key: value for key, value in message.items() if key not in weights}
    if message["role"] != "assistant":
        if key := next(filter(weights.get, _TRAIN_KEYS), None):
            raise UsageError(
                f"a {message['role']} turn in {column!r} has {key!r} set, but only the assistant's turns can be "
                "scored; remove it."
            )
        return bare
    if set(weights.values()) not in (set(), {0}, {1}):
        given = " and ".join(f"{key}: {message[key]!r:.60}" for key in weights)
        raise UsageError(
            f"a reply in {column!r} has {given}, but a reply is either scored or not; mark it once, with 1 or 0."
        )
    return bare | {"weight": 0} if 0 in weights.values() else bare


def _weights(marked: dict[str, Any]) -> dict[str, float | None]:
    """The weight that each key gives to a turn or a content part, or None where its value is not a number."""
    weights = {key: as_number(marked[key]) for key in _WEIGHT_KEYS if marked.get(key) not in (None, "")}
    if (masked := weights.get("masked")) is not None:  # torchtune's key has the opposite meaning
        weights["masked"] = 1 - masked
    return weights


def _text_and_calls(value: Any, column: str) -> tuple[str, list[Any]]:
    """Splits a call turn into its text and its calls. In LLaMA-Factory, calls may follow reasoning, or be in tags."""
    if not isinstance(value, str):
        return "", as_list(value)
    thought = re.match(r"\s*(<think>.*?</think>)", value, re.DOTALL)
    rest = value[thought.end() :] if thought else value
    words, *calls = re.split(r"<tool_call>(.*?)</tool_call>", rest, flags=re.DOTALL)
    if calls:
        words, calls = "".join([words, *calls[1::2]]).strip(), calls[::2]
    else:
        words, calls = "", [rest]
    text = "\n\n".join(filter(None, [thought and thought[1], words]))
    return text, [call for each in calls for call in as_list(parse_json(each, column))]


def _as_call(call: Any, column: str) -> dict[str, Any]:
    """Checks a tool call and parses its arguments. OpenAI writes them as JSON text, but templates take a mapping."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f"a tool call in {column!r} is {describe(call)}; it must have a name and arguments.")
    if isinstance(function.get("arguments"), str):
        function = function | {"arguments": parse_json(function["arguments"], f"{column}.arguments") or {}}
    return call | {"function": function} if "function" in call else function


def _text_of_part(part: Any, column: str) -> str:
    given = {key: value for key, value in part.items() if value and key != "index"} if isinstance(part, dict) else {}
    if given == {"type": "image"}:
        return IMAGE_MARK
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        raise UsageError(
            f"a content part in {column!r} is {describe(part)}; it must be text, "
            "or {'type': 'image'} with the image in the 'images' column."
        )
    return part["text"]
