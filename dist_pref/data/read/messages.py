"""Checks chat turns and tools, and brings them into the form that chat templates take."""

import ast
import json
import re
import warnings
from typing import Any

from dist_pref.data.example import Message
from dist_pref.errors import UsageError
from dist_pref.limits import LARGEST_ROW, TOO_DEEP, check_limits
from dist_pref.options import nearest

# Stands in a turn's text for an image part. No text holds it.
IMAGE_MARK = "\0image\0"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "tool_response": "tool"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")
}
# LLaMA-Factory's and ms-swift's roles for a turn whose text is a call.
_CALL_ROLES = ("function_call", "tool_call")
_TURNS_AS_TEXT = re.compile(r"""\s*(\[)?\s*\{(.*?)["'](role|from)["']\s*:""", re.DOTALL)
# Outside quotes, what NumPy prints differently from a list: no commas between entries, and `array(...)`.
_NUMPY_REPR = re.compile(
    r"""("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|[\]}\d.])(\s+(?=[-"'\d{\[]|array))?|array|,\s*dtype=\w+"""
)


def describe(value: Any) -> str:
    return "missing" if value is None else f"{value!r:.60} ({type(value).__name__})"


def parse_json(value: Any, column: str) -> Any:
    """Lists and mappings are often stored as text: as JSON, or by pandas as Python prints them."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value or "null")
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    except ValueError as error:
        try:
            with warnings.catch_warnings(action="ignore"):  # of invalid escapes
                parsed = ast.literal_eval(_NUMPY_REPR.sub(_as_in_a_list, value.strip()))
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise UsageError(f"{column!r} is not valid JSON: {error}.") from error
    check_limits(parsed, LARGEST_ROW)
    return parsed


def _as_in_a_list(match: re.Match[str]) -> str:
    return (match[1] or "") + ("," if match[2] else "")


def parse_if_messages(value: Any, column: str) -> Any:
    """Text that holds other JSON, as an answer well may, stays text."""
    if not isinstance(value, str) or not (opening := _TURNS_AS_TEXT.match(value)):
        return value
    try:
        parsed = parse_json(value, column)
    except UsageError as error:
        if opening[1] and re.search(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", value):
            raise UsageError(f"it holds messages that cannot be read: {error}") from None
        return value
    is_request = column == "input" and isinstance(parsed, dict) and "messages" in parsed
    return parsed if is_request or all(map(_is_turn, _as_list(parsed))) else value


def _is_turn(value: Any) -> bool:
    """Its role may still be one that is refused."""
    if not isinstance(value, dict):
        return False
    if "role" in value:
        return bool(value.keys() & {"content", "tool_calls"})
    return "value" in value and value.get("from") in (*_ROLES, *_CALL_ROLES)


def as_tools(value: Any) -> list[Any]:
    """LLaMA-Factory stores a function's schema bare, and templates expect it wrapped."""
    tools = [parse_json(tool, "tools") for tool in _as_list(parse_json(value, "tools") or [])]
    if wrong := [tool for tool in tools if not isinstance(tool, dict)]:
        raise UsageError(f"an entry of 'tools' is {describe(wrong[0])}; it must be a function's schema.")
    return [
        {"type": "function", "function": {key: part for key, part in tool.items() if key != "type"}}
        if "name" in tool and "function" not in tool
        else tool
        for tool in tools
    ]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_messages(value: Any, column: str, role: str) -> list[Message]:
    """A list of turns, one turn, or the bare text of one turn by `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list | dict):
        raise UsageError(f"{column!r} is {describe(value)}; it must be text or messages.")
    messages: list[Message] = []
    for turn in _as_list(value):
        message = _as_message(turn, column)
        # ms-swift gives each call a turn of its own, after any text of the same reply.
        if turn.get("role") == "tool_call" and messages and messages[-1]["role"] == "assistant":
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
        message["tool_calls"] = [_as_call(call, column) for call in _as_list(calls)]
        content = content or ""
    if content is None and any(map(message.get, REASONING_KEYS)):
        content = ""
    if isinstance(content, list):
        content = "".join(_text_of_part(part, column) for part in content)
    if not isinstance(content, str):
        raise UsageError(f"the content of a {role} turn in {column!r} is {describe(content)}; it must be text.")
    return message | {"role": _ROLES[role], "content": content}


def _text_and_calls(value: Any, column: str) -> tuple[str, list[Any]]:
    """LLaMA-Factory's calls may follow reasoning, and may be in tags."""
    if not isinstance(value, str):
        return "", _as_list(value)
    thought = re.match(r"\s*(<think>.*?</think>)", value, re.DOTALL)
    rest = value[thought.end() :] if thought else value
    words, *calls = re.split(r"<tool_call>(.*?)</tool_call>", rest, flags=re.DOTALL)
    if calls:
        words, calls = "".join([words, *calls[1::2]]).strip(), calls[::2]
    else:
        words, calls = "", [rest]
    text = "\n\n".join(filter(None, [thought and thought[1], words]))
    return text, [call for each in calls for call in _as_list(parse_json(each, column))]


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
