"""One rank's share of a micro-batch."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.data.layout import lay_out
from dist_pref.data.preparation import PairDataset
from dist_pref.data.records import Pair
from dist_pref.kernels.records import TokenScores
from dist_pref.losses.objective import discounted_sums
from dist_pref.models.scoring import Scorer

# A rank with no pair scores this one and drops the result, so that it makes the same collective calls as the others.
_STAND_IN = Pair([0], [0], [0])


class Share:
    def __init__(self, data: PairDataset, micro_batch: np.ndarray, backend: Backend) -> None:
        world = backend.world
        shares = np.array_split(micro_batch, world.data_size)
        self.indices = shares[world.data_rank]
        self.counts = [len(share) for share in shares]
        self._backend = backend
        pairs = data.take(self.indices.tolist()) or [_STAND_IN]
        self._batch = cache(lambda layout: lay_out(pairs, layout, world.device))

    def score(self, scorer: Scorer, **wanted: bool) -> tuple[TokenScores, Tensor]:
        """Scores shaped [2, pairs, longest answer], and the answers' lengths."""
        batch, count = self._batch(scorer.layout), len(self.indices)
        with self._backend.autocast():
            scores = scorer(batch, **wanted)
        return scores.map(lambda field: field[:, :count]), batch.lengths[:, :count]

    @torch.no_grad()
    def reference_logps(self, reference: Scorer, ld_alpha: float | None) -> Tensor:
        scores, lengths = self.score(reference)
        return discounted_sums(scores.logps, lengths, ld_alpha)
