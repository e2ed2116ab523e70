"""Bounds on what is read from a file, far above real use, so that a runaway row or config is refused quickly."""

from typing import Any

from dist_pref.errors import UsageError

LARGEST_ROW = 64_000_000
LARGEST_CONFIG = 1_000_000
DEEPEST = 100
TOO_DEEP = f"it is nested more than {DEEPEST} levels deep; flatten it."


def too_large(limit: int) -> str:
    return f"it has more than {limit:,} characters; shorten it, or look for a missing quote or bracket."


def check_limits(value: Any, limit: int) -> None:
    """Raises `UsageError` if `value` has more than `limit` characters, or is nested too deeply.

    Each entry of a list or mapping counts as a character, since YAML's aliases can multiply entries.
    """
    size, level = 0, [value]
    for _ in range(DEEPEST + 1):
        size += sum(len(each) for each in level if isinstance(each, str | bytes | list | dict))
        if size > limit:
            raise UsageError(too_large(limit))
        containers = [each.values() if isinstance(each, dict) else each for each in level if type(each) in (list, dict)]
        if not containers:
            return
        level = [inner for container in containers for inner in container if type(inner) is not int]
    raise UsageError(TOO_DEEP)
