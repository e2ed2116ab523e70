"""Which of an example's answers make pairs. Each example counts once, so its pairs share a weight of 1."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_pref.common.host import to_device


def possible_pairs(answers: int) -> np.ndarray:
    """[2, possible pairs]: the places of the better and of the worse answer."""
    return np.stack(np.triu_indices(answers, 1))


class Pairing:
    """The pairs of a batch: every two answers of an example whose scores differ.

    A lone answer makes one pair, whose other side is absent.
    """

    def __init__(self, scores: np.ndarray, device: torch.device) -> None:
        """`scores` is [examples, answers], with the best first, and NaN for an answer that is absent."""
        self._scores, self._device = scores, device
        self._is_ranked, possible = scores.shape[1] > 2, possible_pairs(scores.shape[1])
        is_pair = scores[:, possible[0]] > scores[:, possible[1]]
        is_pair[:, 0] |= ~is_pair.any(1)
        self._owners, self._kinds = is_pair.nonzero()
        self._answers, self._possible = possible[:, self._kinds], possible.shape[1]
        self._weights = 1 / is_pair.sum(1)[self._owners]

    @classmethod
    def of_pairs(cls, pairs: int, device: torch.device) -> "Pairing":
        return cls(np.tile([1.0, 0.0], (pairs, 1)), device)

    def mean_of_chosen(self, values: np.ndarray) -> float:
        """The weighted mean, over the pairs, of [examples, answers] `values`."""
        return float(self._weights @ values[self._owners, self._answers[0]]) / len(self._scores)

    @cached_property
    def scores(self) -> Tensor:
        """[answers, examples]"""
        return to_device(self._scores.T, self._device)

    @cached_property
    def _pair_facts(self) -> Tensor:
        is_present = ~np.isnan(self._scores[self._owners, self._answers])
        return to_device(np.vstack([self._weights, is_present]).astype(np.float32), self._device)

    @property
    def weights(self) -> Tensor:
        return self._pair_facts[0]

    @property
    def is_present(self) -> Tensor:
        """[2, pairs], as 0 or 1."""
        return self._pair_facts[1:]

    @cached_property
    def _indices(self) -> "_Indices":
        sides = self._kinds + self._possible * np.arange(2)[:, None]
        uploaded = to_device(np.vstack([self._owners, self._answers, sides]), self._device)
        return _Indices(uploaded[0], *uploaded[1:].split(2))

    def sides(self, values: Tensor, *, by_pair: bool) -> Tensor:
        """[2, pairs], from a row for each answer, or if `by_pair`, for each side of each of the `possible_pairs`."""
        if not self._is_ranked:
            return values
        examples, answers, sides = self._indices
        return values[sides if by_pair else answers, examples]

    def mean_by_example(self, per_pair: Tensor) -> Tensor:
        if not self._is_ranked:
            return per_pair
        return per_pair.new_zeros(len(self._scores)).index_add(0, self._indices.examples, per_pair * self.weights)


class _Indices(NamedTuple):
    examples: Tensor  # [pairs]
    answers: Tensor  # [2, pairs]
    sides: Tensor  # [2, pairs], among the sides of all the possible pairs
