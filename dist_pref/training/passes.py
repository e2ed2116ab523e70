"""Runs pairs through policy, reference and loss: with backward for a step, without for evaluation."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.data.micro_batches import Batching, MicroBatch
from dist_pref.data.pairs import PairDataset
from dist_pref.losses.metrics import Metrics
from dist_pref.losses.objective import AnswerSums, pair_losses, sum_answers
from dist_pref.losses.options import LossOptions
from dist_pref.models.experts import Routing
from dist_pref.training.models import Models
from dist_pref.training.shares import Share


def run_pairs(
    data: PairDataset,
    indices: np.ndarray,
    batching: Batching,
    models: Models,
    backend: Backend,
    options: LossOptions,
    after_micro_batch: Callable[[int], None] | None = None,
) -> dict[str, float]:
    """The metrics of the pairs at `indices`, over all ranks. With gradients on, also adds that of their mean loss.

    `after_micro_batch` is called on every rank, with the number of pairs that all ranks had in it.
    """
    return queue_pairs(data, indices, batching, models, backend, options, after_micro_batch)()


class Begun(NamedTuple):
    micro_batches: list[MicroBatch]
    # The first one's share, and its live reference's log-probs.
    first: tuple[Share, Tensor | None]


def begin_pairs(
    data: PairDataset, indices: np.ndarray, batching: Batching, models: Models, backend: Backend, options: LossOptions
) -> Begun:
    """Lays out the first micro-batch and queues its reference, for `queue_pairs` to go on from."""
    micro_batches = batching.plan(indices, data.lengths, backend.world.data_size, models.layouts(data.lengths[indices]))
    return Begun(micro_batches, _begin_share(data, micro_batches[0], batching, models, backend, options))


def queue_pairs(
    data: PairDataset,
    indices: np.ndarray,
    batching: Batching,
    models: Models,
    backend: Backend,
    options: LossOptions,
    after_micro_batch: Callable[[int], None] | None = None,
    begun: Begun | None = None,
) -> Callable[[], dict[str, float]]:
    """Like `run_pairs`, but only the returned call waits for the device, so the update can be queued first."""
    world, metrics, is_training = backend.world, Metrics(options), torch.is_grad_enabled()
    chosen_tokens_per_pair = float(data.lengths[indices, 1].mean())
    micro_batches, first = begun or begin_pairs(data, indices, batching, models, backend, options)
    for micro_batch in micro_batches:
        with backend.micro_batch(is_last=micro_batch is micro_batches[-1]) if is_training else nullcontext():
            is_first = micro_batch is micro_batches[0]
            share, ref_logps = (
                first if is_first else _begin_share(data, micro_batch, batching, models, backend, options)
            )
            sums, routing = _sum_answers(share, ref_logps, data, models, options)
            if options.couples_pairs:
                # Every rank then has the whole micro-batch's loss, and the gradient of its own pairs.
                sums = AnswerSums(*world.join_shares(torch.stack(sums), share.counts))
            losses, pair_logps = pair_losses(sums, chosen_tokens_per_pair, options)
            total = losses.sum()
            if routing:  # the micro-batch's term counts once for each of its pairs
                balancing = routing.balancing_loss(world.sum) * sum(share.counts)
                total = total + models.balancing_weight * balancing
                metrics.add_balancing(balancing, len(share.indices), models.balancing_weight)
            if is_training:
                backend.backward(total * (world.data_size / len(indices)))  # backends average over the ranks
        metrics.add(losses, pair_logps, sums)
        if after_micro_batch:
            after_micro_batch(sum(share.counts))
    return metrics.means_later(world.sum)


def _begin_share(
    data: PairDataset,
    micro_batch: MicroBatch,
    batching: Batching,
    models: Models,
    backend: Backend,
    options: LossOptions,
) -> tuple[Share, Tensor | None]:
    share = Share(data, micro_batch, backend, may_fill=batching.may_fill_rows)
    # The reference goes first, so that its activations are gone before the policy's are kept.
    ref_logps = share.reference_logps(models.reference, options.ld_alpha) if models.reference else None
    share.batch_for(models.policy)
    return share, ref_logps


def _sum_answers(
    share: Share, ref_logps: Tensor | None, data: PairDataset, models: Models, options: LossOptions
) -> tuple[AnswerSums, Routing | None]:
    wanted = {"statistics": True, "collision": options.use_weighting, "routing": models.balancing_weight > 0}
    (scores, routing), lengths = share.score(models.policy, **wanted)
    if models.precomputed:
        ref_logps = models.precomputed[data.digest][:, share.indices].to(lengths.device, non_blocking=True)
    return sum_answers(scores, ref_logps, lengths, options), routing
