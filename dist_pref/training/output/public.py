"""Keeps this machine's paths out of what may be published: the model card, and the files that are pushed."""

import os
import re
from typing import Any
from urllib.parse import urlsplit

from dist_pref.common.log import one_line

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form of a hub name. As in transformers, a local file or folder of that name wins."""
    return bool(_HUB_NAME.fullmatch(name)) and not os.path.exists(name)


def public_name(name: str) -> str:
    """Returns a hub name unchanged, and only the last part of a path or URL, as one line of printable text."""
    if not is_hub_name(name):
        path = urlsplit(name).path if re.match(r"\w+://", name) else name  # a query may hold a password
        name = os.path.basename(os.path.abspath(path or "/"))
    return one_line(name)


def without_paths(settings: Any) -> Any:
    """Returns a model's or tokenizer's config without the keys that say where it was loaded from."""
    if not isinstance(settings, dict):
        return settings
    return {key: without_paths(value) for key, value in settings.items() if not _is_note_of_a_path(key, value)}


def _is_note_of_a_path(key: str, value: Any) -> bool:
    is_noted = key in ("name_or_path", "_name_or_path") or (key.endswith("_file") and "/" in str(value))
    return is_noted and isinstance(value, str) and bool(value)
