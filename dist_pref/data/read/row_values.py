"""Reads the columns of numbers that a loss takes from a row, such as the row's weight."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dist_pref.data.read.values import as_number, describe, parse_if_json
from dist_pref.errors import UsageError

_LARGEST = float(np.finfo(np.float32).max)
# The columns that apply only when `dataset_columns` maps them. Each has one number for the whole row, and here its
# least and greatest value, and those in words.
MAPPED_VALUES = {
    "weight": (0, _LARGEST, "a number of 0 or more"),
    "margin": (-_LARGEST, _LARGEST, "a number"),
    "chosen_prob": (0, 1, "a number from 0 to 1"),
}


def read_value(row: Mapping[str, Any], column: str, theirs: str, answers: int) -> float | list[float]:
    """Returns the row's number in `column`, which the data calls `theirs`.

    A column of a user's own loss may hold one number for each answer instead.
    """
    own = -_LARGEST, _LARGEST, f"a number, or a list of {answers}, one for each answer"
    least, greatest, meaning = MAPPED_VALUES.get(column, own)
    given = parse_if_json(row.get(column))
    is_per_answer = column not in MAPPED_VALUES and isinstance(given, list) and len(given) == answers
    numbers = [math.nan if each is None else each for each in map(as_number, given if is_per_answer else [given])]
    if not all(least <= number <= greatest for number in numbers):
        raise UsageError(f"{theirs!r} is {describe(given)}; it must be {meaning}.")
    return numbers if is_per_answer else numbers[0]
