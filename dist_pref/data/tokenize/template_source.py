"""What a chat template's source shows: the variables that it reads, and the words that it looks for in a turn."""

import re
from collections.abc import Collection
from functools import cache
from typing import Any

from jinja2 import TemplateError, meta, nodes

from dist_pref import private
from dist_pref.common.options import nearest
from dist_pref.errors import UsageError

# transformers passes these variables to every template, so errors do not suggest them as settings.
_ALWAYS_GIVEN = re.compile(r"messages?|tools|add_generation_prompt|\w+_token")
# `chat_template` picks one of several templates, and `tools` may do so.
_READ_BY_TRANSFORMERS = ("chat_template", "tools")


def check_kwargs(kwargs: dict[str, Any], chat_template: str | dict[str, str] | None) -> None:
    """Refuses a key that the template never reads. Jinja would silently ignore a misspelt key."""
    if not (keys := [key for key in kwargs if key not in _READ_BY_TRANSFORMERS]):
        return
    if not (sources := sources_of(chat_template, kwargs)):
        return  # rendering gives the error
    read = set[str]().union(*map(_variables, sources))
    if unread := [key for key in keys if key not in read]:
        settings = sorted(name for name in read if not _ALWAYS_GIVEN.fullmatch(name))
        advice = f"{nearest(unread[0], settings)} It reads: {', '.join(settings)}." if settings else ""
        raise UsageError(
            f"chat_template_kwargs has {unread[0]!r}, which the chat template never reads; rename or remove it.{advice}"
        )


def sources_of(chat_template: str | dict[str, str] | None, kwargs: dict[str, Any]) -> Collection[str]:
    """The text of each template that a row may get."""
    named = chat_template if isinstance(chat_template, dict) else {"default": chat_template}
    if isinstance(picked := kwargs.get("chat_template"), str):
        return [named.get(picked) or picked]
    return [source for source in named.values() if source]


@cache
def words_looked_for(source: str) -> frozenset[str]:
    """The texts that the template compares with, splits at or replaces, such as `</think>` and `/no_think`."""
    tree = _parsed(source)
    operands: list[nodes.Node] = [*tree.find_all(nodes.Compare)]
    operands += (arg for node in tree.find_all(nodes.Filter) if node.name == "replace" for arg in node.args[:1])
    operands += (
        arg
        for node in tree.find_all(nodes.Call)
        if isinstance(node.node, nodes.Getattr) and not node.node.attr.endswith(("strip", "join", "get", "append"))
        for arg in node.args[:1]
    )
    parts = (part for operand in operands for part in (operand, *operand.find_all(nodes.Const)))
    texts = (part.value for part in parts if isinstance(part, nodes.Const))
    # A plain name is a role or a key.
    return frozenset(text for text in texts if isinstance(text, str) and re.search(r"\W", text))


@cache
def _variables(source: str) -> set[str]:
    return meta.find_undeclared_variables(_parsed(source))


def _parsed(source: str) -> nodes.Template:
    try:
        return private.parse_chat_template(source)
    except TemplateError as error:
        raise UsageError(f"the chat template cannot be read: {error}") from error
