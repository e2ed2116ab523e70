"""The kinds of rule by which another trainer's key is read."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from dist_pref.errors import UsageError

Keys = Mapping[str, Any]
# A rule gets a key's value and the whole recipe, and returns our keys. It returns none if the key has no effect here.
Rule = Callable[[Any, Keys], Keys]


class IfUnset(NamedTuple):
    """The other trainer's default for one of our keys. It applies only if nothing in the recipe sets that key."""

    value: Any


class Trainer(NamedTuple):
    # These keys only tune that trainer's speed, memory or logging, or belong to a feature that we refuse.
    without_effect: list[str]
    translated: dict[str, Rule]
    # These keys are refused, unless their value asks for what we do anyway.
    refused: dict[str, Rule]


def passed_over(value: Any, recipe: Keys) -> Keys:
    return {}


def synonym(key: str) -> Rule:
    return lambda value, _: {key: value}


def synonyms(**ours_by_theirs: str) -> dict[str, Rule]:
    return {theirs: synonym(ours) for theirs, ours in ours_by_theirs.items()}


def switch(**keys: Any) -> Rule:
    return lambda value, _: keys if is_on(value) else {}


def choice(meanings: Mapping[Any, Keys], instead: str = "") -> Rule:
    def rule(value: Any, _: Keys) -> Keys:
        if value not in meanings:
            raise UsageError(f"dist_pref has only {', '.join(map(str, meanings))}. {instead}".strip())
        return meanings[value]

    return rule


def only(*values: Any, instead: str) -> Rule:
    """Returns a rule that accepts only `values`, which ask for what we do anyway. `instead` is the error message."""

    def rule(value: Any, _: Keys) -> Keys:
        if value not in values:
            raise UsageError(instead)
        return {}

    return rule


def lacking(instead: str = "Remove it.") -> Rule:
    return only(False, "", [], {}, instead=f"dist_pref does not have this. {instead}")


def is_on(value: Any) -> bool:
    """Reads a boolean, which is text if it comes from the command line."""
    return TypeAdapter(bool).validate_python(value or False)
