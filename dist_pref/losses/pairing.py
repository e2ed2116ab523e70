"""Which of an example's answers make pairs. Each example counts once, so its pairs share a weight of 1."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dist_pref.common.host import to_device
from dist_pref.common.ragged import Ragged, ranges


class Pairing:
    """The pairs of some examples: every two answers of an example whose scores differ.

    A lone answer makes one pair, whose other side is absent. A tensor with a value for each answer is flat: it holds
    the first example's answers, then the second's, and so on.
    """

    def __init__(self, values: Mapping[str, Ragged], device: torch.device) -> None:
        """`values` are those of `ExampleDataset.values`. Scores descend within an example; an absent answer has NaN."""
        self._values, self._device = values, device
        self._scores = scores = values["scores"]
        self._has_lists = len(scores.flat) > 2 * len(scores)
        # [2, pairs]: the flat index of each pair's chosen answer, and of its rejected one.
        self._answers = _untied_pairs(scores) if self._has_lists else np.arange(len(scores.flat)).reshape(-1, 2).T
        self._owners = scores.owners[self._answers[0]]
        self._pair_counts = np.bincount(self._owners, minlength=len(scores))
        self._weights = 1 / self._pair_counts[self._owners]

    @classmethod
    def of_pairs(cls, pairs: int, device: torch.device) -> "Pairing":
        return cls({"scores": Ragged(np.tile([1.0, 0.0], pairs), np.full(pairs, 2))}, device)

    def mean_of_chosen(self, per_answer: Ragged) -> float:
        """The weighted mean, over the pairs, of the chosen answer's value."""
        return float(self._weights @ per_answer.flat[self._answers[0]]) / len(self._scores)

    def sum_counts(self, ld_alpha: float | None) -> np.ndarray:
        """How many values `discounted_sums` gives for each example."""
        return self._scores.counts if ld_alpha is None else 2 * self._pair_counts

    def sum_labels(self, ld_alpha: float | None) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Describes each value that `discounted_sums` gives.

        Returns its answer's index within the example, the index of the other answer of its pair (None without
        `ld_alpha`), and `sum_counts`.
        """
        places, counts = self._scores.places, self.sum_counts(ld_alpha)
        if ld_alpha is None:
            return places, None, counts
        return places[self._answers].T.ravel(), places[self._answers[::-1]].T.ravel(), counts

    @property
    def weights(self) -> Tensor:
        return self._per_pair[0]

    @property
    def is_present(self) -> Tensor:
        """[2, pairs]: 0 for a side that the pair lacks, else 1."""
        return self._per_pair[1:3]

    @property
    def pair_values(self) -> dict[str, Tensor]:
        """The rows' further values, each as [2, pairs]."""
        return dict(zip(self._values, self._per_pair[3:].split(2), strict=True))

    @cached_property
    def answer_values(self) -> dict[str, Tensor]:
        """The rows' further values, each shaped as `by_example` shapes it, with NaN where there is no answer."""
        return {
            name: to_device((each.padded(np.nan) if self._has_lists else each.flat.reshape(-1, 2)).T, self._device)
            for name, each in self._values.items()
        }

    def sides(self, per_answer: Tensor) -> Tensor:
        """From [answers, ...] to [2, pairs, ...], with the chosen answers first."""
        return per_answer[self._indices[1:]] if self._has_lists else as_sides(per_answer)

    def by_example(self, per_answer: Tensor) -> Tensor:
        """From [answers] to [most answers of an example, examples], padded with zeros."""
        if not self._has_lists:
            return as_sides(per_answer)
        indices = Ragged(np.arange(len(per_answer)), self._scores.counts).padded(len(per_answer)).T
        return torch.nn.functional.pad(per_answer, (0, 1))[to_device(indices, self._device)]

    def mean_by_example(self, per_pair: Tensor) -> Tensor:
        if not self._has_lists:
            return per_pair
        return per_pair.new_zeros(len(self._scores)).index_add(0, self._indices[0], per_pair * self.weights)

    @cached_property
    def _per_pair(self) -> Tensor:
        """The weights, `is_present` and `pair_values`, stacked so that one upload serves them all."""
        is_present = ~np.isnan(self._scores.flat[self._answers])
        rows = np.vstack([self._weights, is_present, *(each.flat[self._answers] for each in self._values.values())])
        with np.errstate(over="ignore"):  # a score may be too large for float32
            return to_device(rows.astype(np.float32), self._device)

    @cached_property
    def _indices(self) -> Tensor:
        """[3, pairs]: each pair's example, chosen answer and rejected answer."""
        return to_device(np.vstack([self._owners, self._answers]), self._device)


def as_sides(alternating: Tensor) -> Tensor:
    """A [2, pairs, ...] view of a [2 * pairs, ...] tensor in which chosen and rejected answers alternate."""
    return alternating.unflatten(0, (-1, 2)).transpose(0, 1)


def _untied_pairs(scores: Ragged) -> np.ndarray:
    answers = np.arange(len(scores.flat))
    later = scores.starts[1:][scores.owners] - answers - 1  # how many answers of its example follow each answer
    candidates = np.stack([answers.repeat(later), ranges(answers + 1, later)])
    is_pair = Ragged(np.greater(*scores.flat[candidates]), scores.sums(later))
    is_pair.flat[is_pair.starts[:-1]] |= is_pair.sums() == 0  # a lone answer is paired with the absent one
    return candidates[:, is_pair.flat]
