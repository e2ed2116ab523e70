"""From token log-probs to each pair's loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_pref.errors import UsageError
from dist_pref.kernels.head.types import TokenScores
from dist_pref.losses.options import LossOptions
from dist_pref.losses.pairs import NllWithheld, PairLogps
from dist_pref.losses.registry import Loss


class AnswerSums(NamedTuple):
    """Token scores summed over each answer. Every field is [2, pairs]: chosen, then rejected."""

    length: Tensor
    logp: Tensor
    # After `ld_alpha`:
    discounted_logp: Tensor
    ref_logp: Tensor
    # No gradient:
    entropy: Tensor
    mean_logit: Tensor
    top1_hits: Tensor
    log_collision: Tensor


def discounted_sums(logps: Tensor, lengths: Tensor, ld_alpha: float | None) -> Tensor:
    """Sum [2, pairs, longest answer] over tokens. LD-DPO: Liu et al. 2024, arXiv:2409.06411."""
    if ld_alpha is not None:
        is_past_shorter = torch.arange(logps.shape[2], device=logps.device) >= lengths.amin(0)[:, None]
        logps = torch.where(is_past_shorter, ld_alpha * logps, logps)
    return logps.sum(2)


def sum_answers(policy: TokenScores, ref_logp: Tensor | None, lengths: Tensor, options: LossOptions) -> AnswerSums:
    """`policy` holds [2, pairs, longest answer] tensors that are 0 past each answer's end."""
    zeros = torch.zeros_like(lengths, dtype=torch.float32)
    return AnswerSums(
        lengths.float(),
        policy.logps.sum(2),
        discounted_sums(policy.logps, lengths, options.ld_alpha),
        zeros if ref_logp is None else ref_logp,
        *(zeros if field is None else field.sum(2) for field in policy[1:]),
    )


def pair_losses(sums: AnswerSums, chosen_tokens_per_pair: float, options: LossOptions) -> tuple[Tensor, PairLogps]:
    """Each pair's loss, and the numbers it was made from.

    `chosen_tokens_per_pair` is a mean over the whole step, so the NLL term does not depend on how the step is split.
    """
    length = sums.length.clamp(min=1)
    nll = -sums.logp[0] / chosen_tokens_per_pair
    pairs = PairLogps(
        chosen=sums.discounted_logp[0],
        rejected=sums.discounted_logp[1],
        ref_chosen=sums.ref_logp[0],
        ref_rejected=sums.ref_logp[1],
        chosen_length=length[0],
        rejected_length=length[1],
        # As in TRL, WPO weights the micro-batch's NLL, not each pair's own.
        nll=nll.mean().expand_as(nll) if options.use_weighting else nll,
    )
    has_partial_nll = options.use_weighting and not options.couples_pairs  # it is of this rank's pairs alone
    losses = mix_losses(pairs.without_nll() if has_partial_nll else pairs, options)
    if options.use_weighting:  # WPO: Zhou et al. 2024, arXiv:2406.11827
        losses = losses * ((sums.logp.detach() - sums.log_collision.detach()) / length).sum(0).exp()
    return losses, pairs


def mix_losses(pairs: PairLogps, options: LossOptions) -> Tensor:
    total = torch.zeros_like(pairs.chosen)
    for loss, weight in zip(options.losses, options.loss_weights or [1.0] * len(options.losses), strict=True):
        values = loss.formula(pairs, options)
        if values.shape != total.shape:
            raise UsageError(
                f"The loss {loss.name!r} returned shape {tuple(values.shape)}; "
                f"it must return one value per pair, {tuple(total.shape)}, and leave the mean to the trainer."
            )
        total = total + weight * values
    return total


def reads_nll(loss: Loss, options: LossOptions) -> bool:
    """Found by trying the formula, since a user's loss does not declare it."""
    ones = torch.ones(2)
    pairs = PairLogps(
        chosen=-ones, rejected=-2 * ones, ref_chosen=-ones, ref_rejected=-ones,
        chosen_length=ones, rejected_length=ones, nll=ones,
    )  # fmt: skip
    try:
        loss.formula(pairs.without_nll(), options)
    except NllWithheld:
        return True
    return False
