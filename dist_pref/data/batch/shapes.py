"""The size of the model's input for some rows, in each layout, and the work that attention does on them."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from dist_pref.data.lengths import Lengths

Layout = Literal["shared_prompt", "padded", "encoder_decoder"]


class Shapes(NamedTuple):
    """How many sequences each example adds to the model's input, and how wide. Both fields are [examples, tensors].

    Each tensor is padded to its widest sequence. An encoder-decoder has two tensors, and other models have one. Packed
    tokens count as sequences of one token, which need no padding.
    """

    heights: np.ndarray
    widths: np.ndarray

    @classmethod
    def of(cls, lengths: Lengths, layout: Layout) -> "Shapes":
        ones = np.ones_like(lengths.prompts)
        if layout == "shared_prompt":
            return cls(lengths.tokens[:, None], ones[:, None])
        if layout == "padded":
            return cls(lengths.answer_counts[:, None], lengths.longest_sequences[:, None])
        heights = np.column_stack([ones, lengths.answer_counts])
        return cls(heights, np.column_stack([lengths.prompts, lengths.longest_answers]))

    def take(self, examples: np.ndarray) -> "Shapes":
        return Shapes(self.heights[examples], self.widths[examples])

    @property
    def tokens(self) -> int:
        """The tokens that all the examples take as one batch, padding included."""
        return int(self.heights.sum(0) @ self.widths.max(0, initial=0))

    @property
    def sizes(self) -> np.ndarray:
        """The tokens that each example takes by itself."""
        return (self.heights * self.widths).sum(1)


def attended_keys(lengths: Lengths, windows: Iterable[float], layout: Layout) -> np.ndarray:
    """Returns each example's pairs of a query and a key, summed over attention layers with these `windows`."""
    prompts, answers, keys = lengths.prompts.astype(float), lengths.answers, np.zeros(len(lengths))
    copies = 1 if layout == "shared_prompt" else lengths.answer_counts
    for window, layers in Counter(windows).items():
        of_answers = answers.flat * np.minimum(prompts[answers.owners] + answers.flat / 2, window)
        keys += layers * (copies * prompts * np.minimum(prompts / 2, window) + answers.sums(of_answers))
    return keys
