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
from dist_pref.data.batch.ahead import Ahead
from dist_pref.data.batch.device_batch import RankBatch
from dist_pref.data.batch.micro_batch import MicroBatch, busy_share
from dist_pref.data.dataset import ExampleDataset
from dist_pref.losses.metrics import Metrics
from dist_pref.losses.objective import AnswerSums, RowSums, SumsTable, example_losses, sum_answers
from dist_pref.losses.options import LossOptions
from dist_pref.models.score.moe import Routing
from dist_pref.training.groups import Groups
from dist_pref.training.setup.data import BatchedData
from dist_pref.training.setup.models import Models


class _Ready(NamedTuple):
    """A micro-batch that is on the device and has its reference scores, so only the policy has yet to run."""

    batch: RankBatch
    ref_logps: Tensor | None


class _Preview(NamedTuple):
    """What a micro-batch needs to know if it holds only a part of its group. A forward without gradients finds it."""

    seed: int  # with which dropout drew its masks
    ref_logps: Tensor | None
    parts: int  # the number of the group's micro-batches
    # These two are of the whole group, on all ranks.
    sums: Tensor | None  # as `SumsTable` has them, if the loss couples pairs
    picks: Tensor | None  # as `Routing.counts` has them, if there is a balancing loss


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
        self._ahead = self._lay_out(data, self.micro_batches)
        self._groups = None
        if models.balancing_weight or options.couples_pairs:
            self._groups = Groups(indices, batched.planner.per_device * backend.world.data_size, self.micro_batches)
        self._prefetched: dict[MicroBatch, _Ready] = {}
        self.kl: Tensor | None = None  # after `run`, KTO's KL estimate for each of `indices`

    def prefetch(self) -> None:
        """Uploads the first micro-batch and queues its reference forward. Neither waits for the previous update."""
        with self._whole_pass(continues=True):
            self._prefetched = {self.micro_batches[0]: self._make_ready(self._ahead, self.micro_batches[0])}

    def run(self, after_micro_batch: Callable[[int], None] = lambda examples: None) -> Pending[dict[str, float]]:
        """Returns the mean metrics over all ranks. A training pass also adds the mean loss's gradient to the weights'.

        `after_micro_batch` gets the number of examples that all the ranks together had in that micro-batch.
        """
        metrics, backend = self._metrics, self._backend
        with self._whole_pass():
            if mismatched := self._batched.mismatched:
                self.kl = self._estimate_kl(mismatched, after_micro_batch)
            previews: dict[MicroBatch, _Preview] = {}
            for micro_batches in self._groups.divided if self._groups else ():
                previews |= self._preview(micro_batches, after_micro_batch)
            for micro_batch in self.micro_batches:
                is_last = micro_batch is self.micro_batches[-1]
                with backend.micro_batch(is_last=is_last) if self._trains else nullcontext():
                    self._run_policy(micro_batch, previews.get(micro_batch))
                after_micro_batch(len(micro_batch.rows))
        means, busy = (
            metrics.means(backend.world.sum, backend.world.max),
            busy_share(self.micro_batches) if self._trains else None,
        )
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

    def _lay_out(self, data: ExampleDataset, micro_batches: list[MicroBatch]) -> Ahead:
        return Ahead(data, micro_batches, self._backend.world, self._models.plans, self._batched.planner.max_tokens)

    def _make_ready(self, ahead: Ahead, micro_batch: MicroBatch) -> _Ready:
        """The reference runs first, so that its activations are gone before the policy's are kept."""
        batch, reference = self._upload(ahead, micro_batch), self._models.reference
        return _Ready(batch, reference.scores(ahead.data, micro_batch, batch) if reference else None)

    def _upload(self, ahead: Ahead, micro_batch: MicroBatch) -> RankBatch:
        world, is_routed = self._backend.world, self._models.balancing_weight and ahead is self._ahead
        groups = self._groups.on_rank(micro_batch, world.data_rank) if self._groups and is_routed else None
        return RankBatch(ahead.data, micro_batch, world, self._models.plans, ahead.take(micro_batch), groups)

    def _take_ready(self, micro_batch: MicroBatch) -> _Ready:
        return self._prefetched.pop(micro_batch, None) or self._make_ready(self._ahead, micro_batch)

    def _score(self, ready: _Ready, *, trains: bool) -> tuple[AnswerSums, Routing | None]:
        options, routes = self._options, self._models.balancing_weight > 0
        tokens, lengths, routing = self._models.policy(
            ready.batch, trains=trains, statistics=True, collision=options.use_weighting, routing=routes
        )
        return sum_answers(tokens, ready.ref_logps, lengths, ready.batch.pairing, options), routing

    def _preview(self, parts: list[MicroBatch], after_micro_batch: Callable[[int], None]) -> dict[MicroBatch, _Preview]:
        """Runs the `parts` of a divided group, since the gradient of each depends on the answers in all the others."""
        own, tables, picks = {}, [], []
        for micro_batch in parts:
            ready, seed = self._take_ready(micro_batch), int(torch.randint(2**62, ()))
            torch.manual_seed(seed)
            sums, routing = self._score(ready, trains=False)
            own[micro_batch] = seed, ready.ref_logps
            if self._options.couples_pairs:
                tables.append(self._table(micro_batch).filled(ready.batch.indices, sums))
            if routing:
                picks.append(routing.counts())
            after_micro_batch(0)
        totals = [self._backend.world.sum(torch.stack(each).sum(0)) if each else None for each in (tables, picks)]
        return {micro_batch: _Preview(*own[micro_batch], len(parts), *totals) for micro_batch in parts}

    def _run_policy(self, micro_batch: MicroBatch, preview: _Preview | None) -> None:
        options, world = self._options, self._backend.world
        if preview:
            ready = _Ready(self._upload(self._ahead, micro_batch), preview.ref_logps)
            torch.manual_seed(preview.seed)
        else:
            ready = self._take_ready(micro_batch)
        sums, routing = self._score(ready, trains=self._trains)
        together, copies = [RowSums(ready.batch.indices, ready.batch.pairing, sums)], 1
        if options.couples_pairs or micro_batch.is_run:
            # Every rank then has the losses of all the rows, and the gradient of the answers that it has just run.
            table, copies = self._table(micro_batch), world.data_size
            own = table.filled(ready.batch.indices, sums)
            if preview and preview.sums is not None:
                totals, copies = preview.sums, copies * preview.parts
            else:
                totals = world.sum(own.detach().clone())
            together = table.by_group(totals + (own - own.detach()))
        terms = []
        for indices, pairing, sums in together:
            kl = None if self.kl is None else self.kl[self._places_on_device(indices)]
            losses = example_losses(sums, pairing, self._chosen_tokens, options, kl)
            terms.append((losses, kl))
            self._scored.append(indices)
        total = torch.cat([losses.per_example for losses, _ in terms]).sum()
        if routing:
            total = total + self._balancing_term(micro_batch, routing, preview.picks if preview else None)
        if self._trains:
            with self._models.policy.choosing_sdpa(ready.batch):
                self._backend.backward(total * (world.data_size / len(self._indices)))  # backends average over ranks
        for losses, kl in terms:
            self._metrics.add(losses, kl, share=1 / copies)

    def _table(self, micro_batch: MicroBatch) -> SumsTable:
        options, device = self._options, self._backend.world.device
        groups = self._groups.rows_in(micro_batch) if self._groups and options.couples_pairs else [micro_batch.rows]
        return SumsTable(groups, [self._batched.data.pairing(rows, device) for rows in groups], options.ld_alpha)

    def _balancing_term(self, micro_batch: MicroBatch, routing: Routing, picks: Tensor | None) -> Tensor:
        """Returns this rank's part of the weighted balancing loss. A group's loss counts once for each of its rows."""
        assert self._groups
        world, weight = self._backend.world, self._models.balancing_weight
        sizes = to_device(np.array(list(map(len, self._groups.rows_in(micro_batch)))), world.device)
        part = (routing.balancing_losses(world.sum(routing.counts()) if picks is None else picks) * sizes).sum()
        self._metrics.add_balancing(part, 0 if world.data_rank else len(micro_batch.rows), weight)
        return weight * part

    def _estimate_kl(self, mismatched: ExampleDataset, after_micro_batch: Callable[[int], None]) -> Tensor:
        """Returns KTO's reference point for each row: its group's mean log-ratio of mismatched answers, at least 0.

        The batch size defines the groups, wherever the planner runs their rows.
        """
        world = self._backend.world
        logratios = torch.zeros(len(self._indices), device=world.device)
        batched = self._batched._replace(data=mismatched)
        micro_batches = self._models.planning.plan(batched, self._indices, self._models.plans)
        ahead = self._lay_out(mismatched, micro_batches)
        for micro_batch in micro_batches:
            batch, ref_logps = self._make_ready(ahead, micro_batch)
            assert ref_logps is not None
            logps = self._models.policy(batch, trains=False).tokens.logps.sum(1)
            own = batch.pairing.by_example(logps - ref_logps).sum(0)
            logratios.index_add_(0, self._places_on_device(batch.indices), own)  # a split row may be here twice
            after_micro_batch(0)
        answers = mismatched.lengths.answer_counts[self._indices]
        size = self._batched.kl_group or self._batched.planner.per_device * world.data_size
        groups = np.arange(len(answers)) // size
        counts, groups_here = (to_device(each, world.device) for each in (np.bincount(groups, answers), groups))
        totals = torch.zeros_like(counts).index_add(0, groups_here, world.sum(logratios).double())
        return (totals / counts).float().clamp(min=0)[groups_here]

    def _places_on_device(self, indices: np.ndarray) -> Tensor:
        """Returns the position of each of `indices` among the indices of the whole pass."""
        places = self._by_index[np.searchsorted(self._indices, indices, sorter=self._by_index)]
        return to_device(places, self._backend.world.device)
