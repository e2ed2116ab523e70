"""Finds the markers in a chat template, such as `<|im_start|>` and `[INST]`, which should each be one token."""

import re
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from dist_pref.data.example import Message
from dist_pref.data.tokenize.chat import ChatTemplate
from dist_pref.errors import UsageError

# DeepSeek writes its markers with a full-width bar, and with SentencePiece's sign for a space.
_BAR, _NAME = "[|\uff5c]", r"/?[^\W\d][\w\u2581]*"
_BARRED = re.compile(f"<{_BAR}{_NAME}{_BAR}?>|<{_NAME}{_BAR}>")
_ANY = re.compile(rf"{_BARRED.pattern}|<<{_NAME}>>|<{_NAME}>|\[/?g?[A-Z][A-Z_]{{2,}}\]")

_QUESTION: Message = {"role": "user", "content": "a"}
_REPLY: Message = {"role": "assistant", "content": "a"}
_CALL_ID = "abcdefghi"  # Mistral's templates take no other length
_CALL = {"type": "function", "id": _CALL_ID, "function": {"name": "a", "arguments": {"a": "a"}}}
# No conversation lists tools, because templates explain tools in prose, where `<name>` is not a marker.
_CONVERSATIONS: list[list[Message]] = [
    [_QUESTION],
    [_QUESTION, _REPLY],
    [{"role": "system", "content": "a"}, _QUESTION, _REPLY, _QUESTION],
    [_QUESTION, _REPLY | {"reasoning_content": "a"}],
    [_QUESTION, _REPLY | {"tool_calls": [_CALL]}, {"role": "tool", "content": "a", "tool_call_id": _CALL_ID}],
]


def template_markers(tokenizer: PreTrainedTokenizerBase, template_kwargs: dict[str, Any]) -> list[str]:
    """The tags that the template writes around turns, and those in its source that have a bar, as only markers do."""
    template, found = ChatTemplate(tokenizer, template_kwargs, (), ()), list[str]()
    for turns in _CONVERSATIONS:
        with suppress(UsageError):  # a template need not take every kind of turn
            found += _ANY.findall(template.render(turns, for_generation=turns[-1]["role"] != "assistant"))
    return list(dict.fromkeys(found + _BARRED.findall(str(tokenizer.chat_template))))
