"""Runs examples through reference, policy and loss: with backward for a training step, without for evaluation."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.common.host import Pending, to_device
from dist_pref.data.batch.device_batch import RankBatch
from dist_pref.data.batch.micro_batch import MicroBatch, busy_share
from dist_pref.data.dataset import ExampleDataset
from dist_pref.losses.metrics import Metrics
from dist_pref.losses.objective import example_losses, sum_answers
from dist_pref.losses.options import LossOptions
from dist_pref.models.score.moe import Routing
from dist_pref.training.balancing import BalancingLoss
from dist_pref.training.setup.data import BatchedData
from dist_pref.training.setup.models import Models


class _Ready(NamedTuple):
    """A micro-batch that is on the device and has its reference scores, so only the policy has yet to run."""

    batch: RankBatch
    ref_logps: Tensor | None


class Pass:
    """One pass over the examples at `indices`, in micro-batches. Every rank makes and runs the same one."""

    def __init__(
        self,
        batched: BatchedData,
        indices: np.ndarray,
        models: Models,
        backend: Backend,
        options: LossOptions,
        *,
        trains: bool,
        by_example: bool = False,
    ) -> None:
        self._metrics, self._scored = Metrics(options, with_moments=True, by_example=by_example), list[np.ndarray]()
        self._batched, self._indices, self._trains = batched, indices, trains
        self._models, self._backend, self._options = models, backend, options
        data = batched.data
        self._chosen_tokens = data.pairing(indices, backend.world.device).mean_of_chosen(data.scored_lengths[indices])
        self._by_index = np.argsort(indices)
        self.micro_batches = models.planning.plan(batched, indices, models.plans)
        self._balancing = None
        if models.balancing_weight:
            group_size = batched.planner.per_device * backend.world.data_size
            self._balancing = BalancingLoss(indices, group_size, self.micro_batches, backend.world)
        self._prefetched: list[_Ready] = []
        self.kl: Tensor | None = None  # after `run`, KTO's KL estimate for each of `indices`

    def prefetch(self) -> None:
        """Uploads the first micro-batch and queues its reference forward. Neither waits for the previous update."""
        with self._whole_pass(continues=True):
            self._prefetched = [self._make_ready(self._batched.data, self.micro_batches[0])]

    def run(self, after_micro_batch: Callable[[int], None] = lambda examples: None) -> Pending[dict[str, float]]:
        """Returns the mean metrics over all ranks. A training pass also adds the mean loss's gradient to the weights'.

        `after_micro_batch` gets the number of examples that all the ranks together had in that micro-batch.
        """
        metrics, backend, data = self._metrics, self._backend, self._batched.data
        with self._whole_pass():
            if mismatched := self._batched.mismatched:
                self.kl = self._estimate_kl(mismatched, after_micro_batch)
            if self._balancing:
                self._balancing.count_divided_groups(self._route)
            for micro_batch in self.micro_batches:
                is_last = micro_batch is self.micro_batches[-1]
                with backend.micro_batch(is_last=is_last) if self._trains else nullcontext():
                    ready = self._prefetched.pop() if self._prefetched else self._make_ready(data, micro_batch)
                    self._run_policy(ready, micro_batch, metrics)
                after_micro_batch(len(micro_batch.rows))
        means, busy = metrics.means(backend.world.sum), busy_share(self.micro_batches) if self._trains else None
        return means if busy is None else lambda: means() | {"busy_share": busy}

    def metrics_by_example(self) -> list[dict[str, float]]:
        """Returns the metrics of each of `indices`. Every rank calls it, after a run with `by_example`."""
        places = self._places_on_device(np.concatenate(self._scored))
        return self._metrics.of_each_example(places, len(self._indices), self._backend.world.sum)

    def _whole_pass(self, *, continues: bool = False) -> AbstractContextManager[None]:
        wrappers = [scorer.wrapper for scorer in self._models.scorers]
        needed, accumulates = self._needed_bytes(self._batched.data), self._trains and len(self.micro_batches) > 1
        return self._backend.whole_pass(wrappers, needed, accumulates=accumulates, continues=continues)

    def _needed_bytes(self, data: ExampleDataset) -> float:
        """Returns the most memory that any rank's micro-batch needs. Returns inf unless it is fused layers on text."""
        budget, lengths = self._models.policy.budget, data.lengths[self._indices]
        if not budget or data.with_images or any(plan.why_padded(lengths) for plan in self._models.plans):
            return math.inf
        tokens = max(batch.most_tokens(data.lengths) for batch in self.micro_batches)
        return budget.most_bytes(tokens // self._backend.world.sequence.size)

    def _make_ready(self, data: ExampleDataset, micro_batch: MicroBatch) -> _Ready:
        """The reference runs first, so that its activations are gone before the policy's are kept."""
        batch, reference = self._upload(data, micro_batch), self._models.reference
        return _Ready(batch, reference.scores(data, micro_batch, batch) if reference else None)

    def _upload(self, data: ExampleDataset, micro_batch: MicroBatch) -> RankBatch:
        groups = self._balancing.groups_in(micro_batch) if self._balancing else None
        max_tokens = self._batched.planner.max_tokens
        return RankBatch(data, micro_batch, self._backend.world, self._models.plans, max_tokens, groups)

    def _route(self, micro_batch: MicroBatch) -> Routing | None:
        return self._models.policy(self._upload(self._batched.data, micro_batch), trains=False, routing=True).routing

    def _run_policy(self, ready: _Ready, micro_batch: MicroBatch, metrics: Metrics) -> None:
        (batch, ref_logps), options, world = ready, self._options, self._backend.world
        balancing_weight = self._models.balancing_weight
        tokens, lengths, routing = self._models.policy(
            batch, trains=self._trains, statistics=True, collision=options.use_weighting, routing=balancing_weight > 0
        )
        indices, pairing = batch.indices, batch.pairing
        sums = sum_answers(tokens, ref_logps, lengths, pairing, options)
        if options.couples_pairs or micro_batch.sides:
            # Every rank then has the loss of the whole micro-batch, and the gradient of the answers that it ran.
            indices, pairing = micro_batch.rows, self._batched.data.pairing(micro_batch.rows, world.device)
        if micro_batch.sides:
            places = to_device(micro_batch.answer_places(world.data_rank), world.device)
            sums = sums.joined(world.sum, places, 2 * len(indices))
        elif options.couples_pairs:
            sums = sums.gathered(world.gather_parts, pairing, batch.counts, options.ld_alpha)
        kl = None if self.kl is None else self.kl[self._places_on_device(indices)]
        losses = example_losses(sums, pairing, self._chosen_tokens, options, kl)
        total = losses.per_example.sum()
        if routing and self._balancing:
            balancing = self._balancing.part_of(micro_batch, routing)
            total = total + balancing_weight * balancing
            metrics.add_balancing(balancing, len(batch.indices), balancing_weight)
        if self._trains:
            self._backend.backward(total * (world.data_size / len(self._indices)))  # backends average over the ranks
        metrics.add(losses, kl, share=1 / world.data_size if micro_batch.sides else 1.0)
        self._scored.append(indices)

    def _estimate_kl(self, mismatched: ExampleDataset, after_micro_batch: Callable[[int], None]) -> Tensor:
        """Returns KTO's reference point for each row: its group's mean log-ratio of mismatched answers, at least 0.

        The batch size defines the groups, wherever the planner runs their rows.
        """
        world = self._backend.world
        logratios = torch.zeros(len(self._indices), device=world.device)
        batched = self._batched._replace(data=mismatched)
        for micro_batch in self._models.planning.plan(batched, self._indices, self._models.plans):
            batch, ref_logps = self._make_ready(mismatched, micro_batch)
            assert ref_logps is not None
            logps = self._models.policy(batch, trains=False).tokens.logps.sum(1)
            logratios[self._places_on_device(batch.indices)] = batch.pairing.by_example(logps - ref_logps).sum(0)
            after_micro_batch(0)
        answers = mismatched.lengths.answer_counts[self._indices]
        size = self._batched.kl_group or self._batched.planner.per_device * world.data_size
        groups = np.arange(len(answers)) // size
        counts, groups_here = (to_device(each, world.device) for each in (np.bincount(groups, answers), groups))
        totals = torch.zeros_like(counts).index_add(0, groups_here, world.sum(logratios).double())
        return (totals / counts).float().clamp(min=0)[groups_here]

    def _places(self, indices: np.ndarray) -> np.ndarray:
        """Returns the position of each of `indices` among the indices of the whole pass."""
        return self._by_index[np.searchsorted(self._indices, indices, sorter=self._by_index)]

    def _places_on_device(self, indices: np.ndarray) -> Tensor:
        return to_device(self._places(indices), self._backend.world.device)
