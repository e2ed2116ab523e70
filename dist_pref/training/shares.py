"""One rank's share of a micro-batch."""

from functools import cache

import torch
from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.data.micro_batches import MicroBatch
from dist_pref.data.preparation import PairDataset
from dist_pref.data.records import Pair
from dist_pref.kernels.records import TokenScores
from dist_pref.losses.objective import discounted_sums
from dist_pref.models.scoring import Scorer
from dist_pref.models.slicing import Slice

# A rank with no pair scores this one and drops the result, so that it makes the same collective calls as the others.
_STAND_IN = Pair([0], [0], [0])


class Share:
    def __init__(self, data: PairDataset, micro_batch: MicroBatch, backend: Backend) -> None:
        world = backend.world
        self.indices = micro_batch[world.data_rank]
        self.counts = [len(share) for share in micro_batch]
        self._backend = backend
        pairs = data.take(self.indices.tolist()) or [_STAND_IN]
        self._batch = cache(lambda layout: Slice(pairs, layout, world.sequence, world.device))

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
