"""Runs pairs through reference, policy and loss: with backward for a training step, without for evaluation."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.data.batch.device_batch import RankBatch
from dist_pref.data.batch.plan import Batching, MicroBatch
from dist_pref.data.dataset import PairDataset
from dist_pref.host import Pending, to_device
from dist_pref.losses.metrics import Metrics
from dist_pref.losses.objective import AnswerSums, pair_losses, sum_answers
from dist_pref.losses.options import LossOptions
from dist_pref.training.reference.cache import reference_logps
from dist_pref.training.setup.models import Models


class _Ready(NamedTuple):
    """A micro-batch that only waits for the policy."""

    batch: RankBatch
    ref_logps: Tensor | None


class Pass:
    """One pass over the pairs at `indices`, in micro-batches. Every rank makes and runs the same one.

    Making it uploads the first micro-batch and queues its reference. Neither needs the last update to have finished.
    """

    def __init__(
        self,
        data: PairDataset,
        indices: np.ndarray,
        batching: Batching,
        models: Models,
        backend: Backend,
        options: LossOptions,
        *,
        trains: bool,
    ) -> None:
        self._data, self._models, self._backend, self._options = data, models, backend, options
        self._pairs, self._trains, self._may_pad = len(indices), trains, batching.may_pad_rows
        self._chosen_tokens_per_pair = float(data.lengths[indices, 1].mean())
        layouts = [plan.layout_for(data.lengths[indices]) for plan in models.plans]
        self.micro_batches = batching.plan(indices, data.lengths, backend.world.data_size, layouts)
        self._first = [self._make_ready(self.micro_batches[0])]

    def run(self, after_micro_batch: Callable[[int], None] = lambda pairs: None) -> Pending[dict[str, float]]:
        """Returns the pairs' mean metrics over all ranks. If it `trains`, it also adds the gradient of their mean loss.

        `after_micro_batch` is told how many pairs all the ranks had in each.
        """
        metrics, backend = Metrics(self._options), self._backend
        for micro_batch in self.micro_batches:
            is_last = micro_batch is self.micro_batches[-1]
            with backend.micro_batch(is_last=is_last) if self._trains else nullcontext():
                self._run_policy(self._first.pop() if self._first else self._make_ready(micro_batch), metrics)
            after_micro_batch(sum(map(len, micro_batch)))
        return metrics.means(backend.world.sum)

    def _make_ready(self, micro_batch: MicroBatch) -> _Ready:
        """The reference runs first, so that its activations are gone before the policy's are kept."""
        models, world = self._models, self._backend.world
        batch = RankBatch(self._data, micro_batch, world, models.plans, may_pad=self._may_pad)
        if models.precomputed:
            stored = models.precomputed[self._data.digest].numpy()
            return _Ready(batch, to_device(stored[:, batch.indices], world.device))
        if models.reference:
            return _Ready(batch, reference_logps(models.reference, batch, self._options.ld_alpha))
        return _Ready(batch, None)

    def _run_policy(self, ready: _Ready, metrics: Metrics) -> None:
        (batch, ref_logps), options, world = ready, self._options, self._backend.world
        balancing_weight = self._models.balancing_weight
        tokens, lengths, routing = self._models.policy(
            batch, trains=self._trains, statistics=True, collision=options.use_weighting, routing=balancing_weight > 0
        )
        sums = sum_answers(tokens, ref_logps, lengths, options)
        if options.couples_pairs:
            # Every rank then has the loss of the whole micro-batch, and the gradient of its own pairs.
            sums = AnswerSums(*world.gather_parts(torch.stack(sums), batch.counts))
        losses, pair_logps = pair_losses(sums, self._chosen_tokens_per_pair, options)
        total = losses.sum()
        if routing:  # the micro-batch's term counts once for each of its pairs
            balancing = routing.balancing_loss(world.sum) * sum(batch.counts)
            total = total + balancing_weight * balancing
            metrics.add_balancing(balancing, len(batch.indices), balancing_weight)
        if self._trains:
            self._backend.backward(total * (world.data_size / self._pairs))  # backends average over the ranks
        metrics.add(losses, pair_logps, sums)
