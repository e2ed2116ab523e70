"""What the rows of a tensor of stored reference scores stand for. A file names them, and is read by those names."""

import json

import numpy as np
from torch import Tensor

from dist_pref.data.batch.device_batch import RankBatch
from dist_pref.data.dataset import ExampleDataset


def most_answers(data: ExampleDataset) -> int:
    return int(data.scored_lengths.counts.max())


def cells(data: ExampleDataset, batch: RankBatch, ld_alpha: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The stored row and column of each value that `discounted_sums` gives for the batch."""
    own, other, counts = batch.pairing.sum_labels(ld_alpha)
    if other is not None:
        answers, better, worse = most_answers(data), np.minimum(own, other), np.maximum(own, other)
        own = better * (2 * answers - better - 3) // 2 + worse - 1 + (own > other) * answers * (answers - 1) // 2
    return own, batch.indices.repeat(counts)


def row_names(answers: int, ld_alpha: float | None) -> list[str]:
    """Of what `discounted_sums` gives for examples with that many answers."""
    if ld_alpha is None:
        return [f"answer {answer}" for answer in range(answers)]
    pairs = np.stack(np.triu_indices(answers, 1))
    return [f"answer {own} against {other}" for own, other in zip(pairs.ravel(), pairs[::-1].ravel(), strict=True)]


def select_rows(logps: Tensor, stored_names: str | None, answers: int, ld_alpha: float | None) -> Tensor | None:
    """A copy of the rows for `answers` answers, or None if the file lacks one. `stored_names` is its JSON list."""
    names = json.loads(stored_names) if stored_names else _released_names(len(logps), ld_alpha)
    places, wanted = {name: place for place, name in enumerate(names)}, row_names(answers, ld_alpha)
    if len(names) != len(logps) or not places.keys() >= set(wanted):
        return None
    return logps[[places[name] for name in wanted]]


def _released_names(rows: int, ld_alpha: float | None) -> list[str]:
    """Older files name no rows, and have some for every answer of the longest list in the whole data.

    They do record their `ld_alpha`. Given that, only one number of answers makes this many rows.
    """
    candidates = (row_names(answers, ld_alpha) for answers in range(2, rows + 3))
    return next(names for names in candidates if len(names) >= rows)
