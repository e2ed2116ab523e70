"""The config as command-line flags, and as the table in docs/config.md."""

import json
import types
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import SecretStr
from pydantic.fields import FieldInfo

from dist_pref.common.options import Options
from dist_pref.errors import UsageError
from dist_pref.training.config import Config
from dist_pref.training.recipes.translate import OTHER_KEYS


def parse_flags(words: Sequence[str], own: type[Options] = Options) -> dict[str, Any]:
    """Reads `--key value`, `--key=value`, `--key one two` and a bare `--switch`. The config converts the values.

    `own` has the flags of a command, beside the config's.
    """
    given: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word.startswith("--"):
            key, has_value, value = word[2:].partition("=")
            values = given[key.replace("-", "_")] = [value] if has_value else []
        elif values is None:
            raise UsageError(f"Unexpected argument {word!r}; after the config file come flags, as in --beta 0.1.")
        else:
            values.append(word)
    fields = Config.model_fields | own.model_fields
    return {key: _value(key, values, fields.get(key)) for key, values in given.items()}


def _alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [kind for member in get_args(annotation) for kind in _alternatives(member)]
    return [annotation]


def _value(key: str, words: list[str], field: FieldInfo | None) -> Any:
    if key in OTHER_KEYS:
        return _parsed(key, " ".join(words) or "true") if len(words) < 2 else words
    if field is None:
        return words
    kinds = {get_origin(kind) or kind for kind in _alternatives(field.annotation)}
    text = " ".join(words)
    if not words:
        if bool not in kinds:
            raise UsageError(f"--{key} needs a value.")
        return True
    if text.lower() == "null" or (types.NoneType in kinds and text.lower() == "none"):
        return None
    if kinds & {list, dict} and (str not in kinds or text.startswith("{")):
        return _parsed(key, text) if text.startswith(("[", "{")) else text.replace(",", " ").split()
    if len(words) > 1:
        shown = len(words) if SecretStr in kinds else words
        raise UsageError(f"--{key} takes one value, but got {shown}. A config file goes before the flags.")
    return text


def _parsed(key: str, text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UsageError(f"--{key} is neither JSON nor YAML: {error}") from error


def describe_keys() -> Iterator[tuple[str, list[tuple[str, str, str]]]]:
    """Yields the title and the keys of each of the config's groups."""
    for group in Config.__mro__:
        if issubclass(group, Options) and group.__bases__ == (Options,):
            yield str(group.__doc__), keys_of(group)


def keys_of(group: type[Options]) -> list[tuple[str, str, str]]:
    """Returns the name, the default and the meaning of each key."""
    return [(key, _default(field), _meaning(field)) for key, field in group.model_fields.items()]


def _default(field: FieldInfo) -> str:
    return "required" if field.is_required() or field.default == "" else json.dumps(field.default).replace('"', "")


def _meaning(field: FieldInfo) -> str:
    choices = [
        choice for kind in _alternatives(field.annotation) if get_origin(kind) is Literal for choice in get_args(kind)
    ]
    if any(kind in (int, str) for kind in _alternatives(field.annotation)):
        choices = []
    listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
    return " ".join(str(field.description).split()) + listed
