"""Rows of different lengths, stored end to end so that a long row does not widen the others."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# Selects rows, as it would those of an array.
Rows = np.ndarray | slice


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each of several consecutive runs starts, and then where the last run ends."""
    return np.concatenate([[0], lengths.cumsum()])


def ranges(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(first, first + length)` for each first and length."""
    ends = lengths.cumsum()
    return np.arange(lengths.sum()) + (firsts + lengths - ends).repeat(lengths)


@dataclass(frozen=True, eq=False)
class Ragged:
    flat: np.ndarray  # the entries of all rows, row after row
    counts: np.ndarray  # the number of entries in each row, at least 1

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]]) -> "Ragged":
        return cls(np.array([*itertools.chain(*rows)]), np.array(list(map(len, rows))))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: Rows) -> "Ragged":
        return Ragged(self.flat[self.positions(rows)], self.counts[rows])

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each row starts in `flat`, and then where the last row ends."""
        return offsets(self.counts)

    @cached_property
    def owners(self) -> np.ndarray:
        """The row of each entry."""
        return np.arange(len(self)).repeat(self.counts)

    @cached_property
    def places(self) -> np.ndarray:
        """The index of each entry within its row."""
        return np.arange(len(self.flat)) - self.starts[self.owners]

    def positions(self, rows: Rows) -> np.ndarray:
        """The indices in `flat` of these rows' entries."""
        return ranges(self.starts[:-1][rows], self.counts[rows])

    def row(self, index: int) -> np.ndarray:
        return self.flat[self.starts[index] : self.starts[index + 1]]

    def at(self, place: int) -> np.ndarray:
        """Each row's entry at index `place`, which every row must have."""
        return self.flat[self.starts[:-1] + place]

    def sums(self, entries: np.ndarray | None = None) -> np.ndarray:
        """Each row's sum: of its own entries, or of `entries`, which is shaped like `flat`."""
        return np.add.reduceat(self.flat if entries is None else entries, self.starts[:-1])

    def maxima(self) -> np.ndarray:
        return np.maximum.reduceat(self.flat, self.starts[:-1])

    def padded(self, filler: float) -> np.ndarray:
        """A [rows, longest row] table. Use it for one micro-batch, never for a whole dataset."""
        table = np.full((len(self), self.counts.max(initial=0)), filler, self.flat.dtype)
        table[np.arange(table.shape[1]) < self.counts[:, None]] = self.flat
        return table
