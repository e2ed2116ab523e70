"""Holds part of a dataset out to evaluate on, so that no prompt is on both sides."""

import logging
import math
from typing import NamedTuple

import numpy as np

from dist_pref.data.dataset import ExampleDataset
from dist_pref.errors import UsageError

logger = logging.getLogger(__name__)


class Split(NamedTuple):
    size: float  # a fraction of the rows, or their number
    # The hashes of the prompts that a run has held out so far, if it is resumed or evaluated.
    earlier: np.ndarray | None = None
    # False for a run of an earlier release, which held out single rows instead of all the rows of a prompt.
    by_prompt: bool = True

    def apply(self, data: ExampleDataset) -> tuple[ExampleDataset, ExampleDataset]:
        """Returns the rows to train on, and the rows that are held out."""
        prompts = np.unique(data.prompt_hashes, return_inverse=True)[1]
        if not self.by_prompt or not prompts.any():  # data with one prompt can only be split by rows
            prompts = np.arange(len(data))
            is_held = None
        else:
            is_held = self._as_before(data)
        if is_held is None:
            is_held = np.isin(prompts, _pick(prompts, data.hashes, self._count(data)))
        return data.subset(~is_held), data.subset(is_held)

    def _count(self, data: ExampleDataset) -> int:
        count = int(self.size) if self.size >= 1 else math.ceil(round(self.size * len(data), 6))
        if count >= len(data):
            raise UsageError(f"test_split_size would hold out all {len(data)} rows of {data.label}; lower it.")
        return count

    def _as_before(self, data: ExampleDataset) -> np.ndarray | None:
        """Marks the rows that the run held out before. On changed data, a new pick would take rows it trained on."""
        if self.earlier is None:
            return None
        is_held = np.isin(data.prompt_hashes, self.earlier)
        if is_held.any() and not is_held.all():
            return is_held
        logger.warning(
            "%s no longer has the checkpoint's split. Other rows are held out, which the run may have trained on.",
            data.label,
        )
        return None


def _pick(prompts: np.ndarray, hashes: np.ndarray, count: int) -> list[int]:
    """Picks prompts that together have at most `count` rows. If no prompt fits, picks the one with the fewest rows.

    Prompts are taken in the order of their rows' hashes, so an edit to one row moves hardly any other prompt.
    """
    sizes = np.bincount(prompts)
    keys = np.zeros(len(sizes), np.int64)
    np.add.at(keys, prompts, hashes)
    order, picked = np.argsort(keys & np.iinfo(np.int64).max, kind="stable"), []
    for prompt, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if size <= count:
            picked.append(prompt)
            count -= size
    return picked or [int(order[sizes[order].argmin()])]
