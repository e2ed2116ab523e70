"""Reads lists, mappings and numbers that a file may have stored as text."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

from dist_pref.common.limits import LARGEST_ROW, TOO_DEEP, check_limits
from dist_pref.errors import UsageError

# Matches where NumPy prints an array differently from a list: entries without commas, and `array(...)`.
_NUMPY_REPR = re.compile(
    r"""("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|[\]}\d.]|True|False)(\s+(?=[-"'\d{\[]|array|True|False))?"""
    r"|array|,\s*dtype=\w+"
)
_TRUTHS = {"true": 1, "false": 0, "yes": 1, "no": 0}


def describe(value: Any) -> str:
    return "missing" if value is None else f"{value!r:.60} ({type(value).__name__})"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_nan(value: Any) -> bool:
    """pandas fills an empty cell with NaN."""
    return isinstance(value, float) and math.isnan(value)


def as_number(value: Any) -> float | None:
    """True is 1 and false is 0. Returns None for anything but a finite number, and for "1,5", which is ambiguous."""
    if isinstance(value, str):
        value = _TRUTHS.get(value.strip().lower(), value)
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return None


def parse_json(value: Any, column: str) -> Any:
    """Parses a list or mapping that is stored as text: as JSON, or as Python prints it, which pandas does."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value or "null")
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    except ValueError as error:
        try:
            with warnings.catch_warnings(action="ignore"):  # about invalid escapes
                parsed = ast.literal_eval(_NUMPY_REPR.sub(_as_in_a_list, value.strip()))
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise UsageError(f"{column!r} is not valid JSON: {error}.") from error
        parsed = list(parsed) if isinstance(parsed, tuple) else parsed
    check_limits(parsed, LARGEST_ROW)
    return parsed


def parse_if_json(value: Any) -> Any:
    """Like `parse_json`, but returns invalid text as it is. An unused column must not stop the run."""
    if isinstance(value, str) and re.match(r"\s*[\[({]", value):
        with suppress(UsageError):
            return parse_json(value, "")
    return value


def _as_in_a_list(match: re.Match[str]) -> str:
    return (match[1] or "") + ("," if match[2] else "")
