"""From token log-probs to each example's loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dist_pref.common.host import to_device
from dist_pref.errors import UsageError
from dist_pref.kernels.head.types import TokenScores
from dist_pref.losses.options import LossOptions
from dist_pref.losses.pairing import Pairing, possible_pairs
from dist_pref.losses.pairs import AnswerLogps, NllWithheld, PairLogps
from dist_pref.losses.registry import Loss


class AnswerSums(NamedTuple):
    """Token scores summed over each answer. Each field is [answers, examples], or [2, pairs] with the chosen first."""

    length: Tensor
    logp: Tensor
    # As `discounted_sums` gives them:
    discounted_logp: Tensor
    ref_logp: Tensor
    # No gradient:
    entropy: Tensor
    mean_logit: Tensor
    top1_hits: Tensor
    log_collision: Tensor

    def through(self, function: Callable[[Tensor], Tensor]) -> "AnswerSums":
        """Calls `function` once, on all the rows."""
        return AnswerSums(*function(torch.cat(self)).split(list(map(len, self))))


class Losses(NamedTuple):
    values: Tensor  # [examples]
    # What they were made from, for the metrics:
    pairing: Pairing
    pairs: PairLogps
    sides: AnswerSums


def discounted_sums(logps: Tensor, lengths: Tensor, ld_alpha: float | None) -> Tensor:
    """Sums [answers, examples, longest answer] over tokens. LD-DPO: Liu et al. 2024, arXiv:2409.06411.

    The discount depends on the other answer. So with `ld_alpha` there is a row for each side of each possible pair.
    """
    if ld_alpha is None:
        return logps.sum(2)
    sides = to_device(possible_pairs(len(logps)), logps.device)
    is_past_shorter = torch.arange(logps.shape[2], device=logps.device) >= lengths[sides].amin(0)[..., None]
    return torch.where(is_past_shorter, ld_alpha * logps[sides], logps[sides]).sum(3).flatten(0, 1)


def sum_answers(policy: TokenScores, ref_logp: Tensor | None, lengths: Tensor, options: LossOptions) -> AnswerSums:
    """`policy` holds [answers, examples, longest answer] tensors that are 0 past each answer's end."""
    zeros, discounted = (
        torch.zeros_like(lengths, dtype=torch.float32),
        discounted_sums(policy.logps, lengths, options.ld_alpha),
    )
    return AnswerSums(
        lengths.float(),
        policy.logps.sum(2),
        discounted,
        torch.zeros_like(discounted) if ref_logp is None else ref_logp,
        *(zeros if field is None else field.sum(2) for field in policy[1:]),
    )


def example_losses(
    sums: AnswerSums, pairing: Pairing, chosen_tokens: float, options: LossOptions, kl: Tensor | None = None
) -> Losses:
    """`chosen_tokens` is a mean over the step's pairs, so the NLL term does not depend on how the step is split."""
    by_pair = () if options.ld_alpha is None else ("discounted_logp", "ref_logp")
    sides = AnswerSums(*(pairing.sides(values, by_pair=name in by_pair) for name, values in sums._asdict().items()))
    length, nll = sides.length.clamp(min=1), -sides.logp[0] / (chosen_tokens or 1)
    pairs = PairLogps(
        chosen=sides.discounted_logp[0],
        rejected=sides.discounted_logp[1],
        ref_chosen=sides.ref_logp[0],
        ref_rejected=sides.ref_logp[1],
        chosen_length=length[0],
        rejected_length=length[1],
        # As in TRL, WPO weights the micro-batch's NLL, not each pair's own.
        nll=pairing.mean_by_example(nll).mean().expand_as(nll) if options.use_weighting else nll,
    )
    has_partial_nll = options.use_weighting and not options.couples_pairs  # it is of this rank's pairs alone
    per_pair = mix_losses(pairs.without_nll() if has_partial_nll else pairs, options)
    if options.use_weighting:  # WPO: Zhou et al. 2024, arXiv:2406.11827
        per_pair = per_pair * ((sides.logp.detach() - sides.log_collision.detach()) / length).sum(0).exp()
    values = pairing.mean_by_example(per_pair)
    for loss, weight in options.weighted_losses:
        if not loss.is_pairwise:
            answers = AnswerLogps(logratio=sums.logp - sums.ref_logp, scores=pairing.scores, kl=kl)
            values = values + weight * loss.formula(answers, options)
    return Losses(values, pairing, pairs, sides)


def mix_losses(pairs: PairLogps, options: LossOptions) -> Tensor:
    """The weighted sum of the pairwise losses."""
    total = torch.zeros_like(pairs.chosen)
    for loss, weight in options.weighted_losses:
        if not loss.is_pairwise:
            continue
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
