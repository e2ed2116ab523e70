"""One rank's share of a micro-batch."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.data.layout import Layout, lay_out
from dist_pref.data.micro_batches import MicroBatch
from dist_pref.data.pairs import PairDataset
from dist_pref.data.records import Pair
from dist_pref.losses.objective import discounted_sums
from dist_pref.models.scoring import Scored, Scorer
from dist_pref.models.slicing import Slice

# cuBLAS holds up the host to plan each product of a new shape. Rows are filled up to a multiple of this, so that
# shapes recur. Long rows keep the GPU busy meanwhile.
_ROW_STEP, _LONGEST_FILLED_ROW = 64, 16384


class Share:
    def __init__(self, data: PairDataset, micro_batch: MicroBatch, backend: Backend, *, may_fill: bool = False) -> None:
        world = backend.world
        self.indices = micro_batch[world.data_rank]
        self.counts = [len(share) for share in micro_batch]
        self._backend = backend
        pairs, images = data.take(self.indices.tolist()), data.image_prompts(self.indices.tolist())
        # A rank with no pair, or no image, scores one and drops the result, to make the others' collective calls.
        if not pairs or (data.with_images and not any(images)):
            pair, image_prompt = data.stand_in
            pairs, images = [*pairs, pair], [*images, image_prompt]
        # The whole micro-batch's, so that all ranks choose one layout. ZeRO needs their gradients in one order.
        self._lengths = data.lengths[np.concatenate(micro_batch)]
        if data.with_images:
            self._lengths = np.vstack([self._lengths, list(map(len, data.stand_in[0]))])
        may_fill = may_fill and _plans_each_shape(world.device) and not data.with_images
        counted = len(self.indices)  # a closure over `self` would leave the batch to the garbage collector

        @cache
        def laid_out(layout: Layout) -> Slice:
            filler = _filler(pairs) if may_fill and layout == "shared_prompt" else []
            batch = lay_out(pairs + filler, layout, world.device, () if filler else images)
            return Slice(batch, world.device, world.sequence, counted)

        self._laid_out = laid_out

    def batch_for(self, scorer: Scorer) -> Slice:
        return self._laid_out(scorer.traits.layout_for(self._lengths))

    def score(self, scorer: Scorer, **wanted: bool) -> tuple[Scored, Tensor]:
        """Token scores shaped [2, pairs, longest answer], and the answers' lengths."""
        batch, count = self.batch_for(scorer), len(self.indices)
        scorer.guard.agree(self._backend.world)
        with self._backend.autocast():
            scored = scorer(batch, **wanted)
        return scored._replace(tokens=scored.tokens.map(lambda field: field[:, :count])), batch.lengths[:, :count]

    @torch.no_grad()
    def reference_logps(self, reference: Scorer, ld_alpha: float | None) -> Tensor:
        scored, lengths = self.score(reference)
        return discounted_sums(scored.tokens.logps, lengths, ld_alpha)


def _plans_each_shape(device: torch.device) -> bool:
    return device.type == "cuda"


def _filler(pairs: list[Pair]) -> list[Pair]:
    """A stand-in that evens the row out. It repeats the start of a real sequence, so it can fail only if that does."""
    tokens = sum(len(part) for pair in pairs for part in pair)
    model = max(pairs, key=lambda pair: len(pair.prompt_ids) + len(pair.chosen_ids))
    ids, prompt = model.prompt_ids + model.chosen_ids, -(tokens + 3) % _ROW_STEP + 1
    if tokens % _ROW_STEP == 0 or tokens > _LONGEST_FILLED_ROW or len(ids) < 2 * _ROW_STEP:
        return []
    return [Pair(ids[:prompt], [ids[prompt]], [ids[prompt]])]
