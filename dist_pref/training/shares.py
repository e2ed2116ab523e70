"""One rank's share of a micro-batch."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.data.layout import lay_out
from dist_pref.data.micro_batches import MicroBatch
from dist_pref.data.pairs import PairDataset
from dist_pref.losses.objective import discounted_sums
from dist_pref.models.scoring import Scored, Scorer
from dist_pref.models.slicing import Slice


class Share:
    def __init__(self, data: PairDataset, micro_batch: MicroBatch, backend: Backend) -> None:
        world = backend.world
        self.indices = micro_batch[world.data_rank]
        self.counts = [len(share) for share in micro_batch]
        self._backend = backend
        pairs, images = data.take(self.indices.tolist()), data.image_prompts(self.indices.tolist())
        # A rank with no pair, or no image, scores one and drops the result, to make the others' collective calls.
        if not pairs or (data.with_images and not any(images)):
            pair, image_prompt = data.stand_in
            pairs, images = [*pairs, pair], [*images, image_prompt]
        self._lengths = np.array([list(map(len, pair)) for pair in pairs])
        self._batch = cache(
            lambda layout: Slice(
                lay_out(pairs, layout, world.device, images), world.device, world.sequence, len(self.indices)
            )
        )

    def score(self, scorer: Scorer, **wanted: bool) -> tuple[Scored, Tensor]:
        """Token scores shaped [2, pairs, longest answer], and the answers' lengths."""
        batch, count = self._batch(scorer.traits.layout_for(self._lengths)), len(self.indices)
        with self._backend.autocast():
            scored = scorer(batch, **wanted)
        return scored._replace(tokens=scored.tokens.map(lambda field: field[:, :count])), batch.lengths[:, :count]

    @torch.no_grad()
    def reference_logps(self, reference: Scorer, ld_alpha: float | None) -> Tensor:
        scored, lengths = self.score(reference)
        return discounted_sums(scored.tokens.logps, lengths, ld_alpha)
