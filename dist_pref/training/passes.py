"""Runs pairs through policy, reference and loss: with backward for a step, without for evaluation."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from dist_pref.backends.single import Single
from dist_pref.data.layout import lay_out
from dist_pref.data.preparation import PairDataset
from dist_pref.losses.metrics import Metrics
from dist_pref.losses.objective import discounted_sums, pair_losses, sum_answers
from dist_pref.losses.options import LossOptions
from dist_pref.training.models import Models


class Passed(NamedTuple):
    metrics: Metrics
    prompt_tokens: int
    answer_tokens: int


def run_pairs(
    data: PairDataset,
    indices: np.ndarray,
    micro_batches: Iterable[np.ndarray],
    models: Models,
    backend: Single,
    options: LossOptions,
) -> Passed:
    """Score `micro_batches`, which divide `indices`. With gradients on, add that of the mean loss over `indices`."""
    metrics = Metrics(options)
    chosen_tokens_per_pair = float(data.chosen_lengths[indices].mean())
    prompt_tokens = answer_tokens = 0
    for micro_batch in micro_batches:
        pairs = data.take(micro_batch.tolist())
        batch = lay_out(pairs, models.layout, backend.device)
        ref_logp = None
        with backend.autocast():
            # The reference goes first, so that its activations are gone before the policy's are kept.
            if models.reference:
                with torch.no_grad():
                    ref_logp = discounted_sums(models.reference(batch).logps, batch.lengths, options.ld_alpha)
            scores = models.policy(batch, statistics=True, collision=options.use_weighting)
        sums = sum_answers(scores, ref_logp, batch.lengths, options)
        losses, pair_logps = pair_losses(sums, chosen_tokens_per_pair, options)
        if torch.is_grad_enabled():
            backend.backward(losses.sum() / len(indices))
        metrics.add(losses, pair_logps, sums)
        prompt_tokens += sum(len(pair.prompt_ids) for pair in pairs)
        answer_tokens += len(batch.targets)
    return Passed(metrics, prompt_tokens, answer_tokens)
