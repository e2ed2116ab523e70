"""Reads a YAML config as the keys that it sets."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from dist_pref.errors import UsageError
from dist_pref.limits import LARGEST_CONFIG, TOO_DEEP, check_limits, too_large


def read_config_file(path: str | Path, text_keys: Collection[str]) -> dict[str, Any]:
    """The values of `text_keys` stay as they are written, so that `007` is no number."""
    try:
        return _read(path, text_keys)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the config {path}: {error}") from error
    except RecursionError:
        raise UsageError(f"Cannot read the config {path}: {TOO_DEEP}") from None


def _read(path: str | Path, text_keys: Collection[str]) -> dict[str, Any]:
    with open(path, "rb") as file:
        text = file.read(LARGEST_CONFIG + 1)
    if len(text) > LARGEST_CONFIG:
        raise UsageError(too_large(LARGEST_CONFIG))
    values = yaml.safe_load(text) or {}
    if not isinstance(values, dict):
        raise UsageError("it must hold lines of the form `key: value`.")
    check_limits(values, LARGEST_CONFIG)
    document = yaml.compose(text, yaml.SafeLoader)
    entries = document.value if document and values else []
    for name, count in Counter(key.value for key, _ in entries).items():
        if count > 1:
            raise UsageError(f"it sets {name} twice; keep one.")
    for key, node in entries:
        if not isinstance(node, yaml.ScalarNode) or values.get(key.value) is None:
            continue
        if key.value in text_keys:
            values[key.value] = node.value
        elif type(values[key.value]) is int and node.value.isdecimal():  # YAML 1.1 reads 0100 as octal
            values[key.value] = int(node.value)
    return {str(key): value for key, value in values.items()}
