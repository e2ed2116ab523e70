"""Checks chat turns, and brings ShareGPT's into the form that chat templates take."""

import json
from typing import Any

from dist_pref.data.example import Message
from dist_pref.errors import UsageError
from dist_pref.limits import LARGEST_ROW, TOO_DEEP, check_limits
from dist_pref.options import nearest

# Stands in a turn's text for an image part. No text holds it.
IMAGE_MARK = "\0image\0"
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")
}


def describe(value: Any) -> str:
    return "missing" if value is None else f"{value!r:.60} ({type(value).__name__})"


def parse_json(value: Any, column: str) -> Any:
    """Columns with no fixed shape, such as `tools`, are often stored as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value or "null")
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    except ValueError as error:
        raise UsageError(f"{column!r} is not valid JSON: {error}.") from error
    check_limits(parsed, LARGEST_ROW)
    return parsed


def as_messages(value: Any, column: str, role: str) -> list[Message]:
    """A list of turns, one turn, or the bare text of one turn by `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list | dict):
        raise UsageError(f"{column!r} is {describe(value)}; it must be text or messages.")
    return [_as_message(turn, column) for turn in (value if isinstance(value, list) else [value])]


def _as_message(turn: Any, column: str) -> Message:
    if not isinstance(turn, dict):
        raise UsageError(f"a turn in {column!r} is {describe(turn)}; it must have 'role' and 'content'.")
    # Templates ask whether a key is there, not whether it is null.
    message = {key: value for key, value in turn.items() if value is not None}
    if "from" in message:
        message = {"role": message["from"], "content": message.get("value")}
    role, content = message.get("role"), message.get("content")
    if role == "function_call":
        calls = parse_json(content, column)
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        message, role, content = {"tool_calls": calls}, "assistant", ""
    if not isinstance(role, str) or role not in _ROLES:
        raise UsageError(f"unknown role {role!r} in {column!r}.{nearest(role, _ROLES)} Roles: {', '.join(_ROLES)}.")
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_as_call(call, column) for call in (calls if isinstance(calls, list) else [calls])]
        content = content or ""
    if isinstance(content, list):
        content = "".join(_text_of_part(part, column) for part in content)
    if not isinstance(content, str):
        raise UsageError(f"the content of a {role} turn in {column!r} is {describe(content)}; it must be text.")
    return message | {"role": _ROLES[role], "content": content}


def _as_call(call: Any, column: str) -> dict[str, Any]:
    """OpenAI writes a call's arguments as JSON text, but templates take a mapping."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f"a tool call in {column!r} is {describe(call)}; it must have a name and arguments.")
    if isinstance(function.get("arguments"), str):
        function = function | {"arguments": parse_json(function["arguments"], f"{column}.arguments") or {}}
    return call | {"function": function} if "function" in call else function


def _text_of_part(part: Any, column: str) -> str:
    if isinstance(part, dict) and {key: value for key, value in part.items() if value and key != "index"} == {
        "type": "image"
    }:
        return IMAGE_MARK
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        raise UsageError(
            f"a content part in {column!r} is {describe(part)}; it must be text, "
            "or {'type': 'image'} with the image in the 'images' column."
        )
    return part["text"]
