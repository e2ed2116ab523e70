"""From token log-probs to each example's loss."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_pref.common.ragged import offsets
from dist_pref.errors import UsageError
from dist_pref.kernels.head.types import TokenScores
from dist_pref.losses.options import LossOptions
from dist_pref.losses.pairing import Pairing, as_sides
from dist_pref.losses.pairs import AnswerLogps, PairLogps


class AnswerSums(NamedTuple):
    """Token scores summed over each answer. Each field is [answers], or [2, pairs] in `Losses.sides`."""

    # These two are shaped as `discounted_sums` shapes them.
    discounted_logp: Tensor
    ref_logp: Tensor
    length: Tensor
    logp: Tensor
    # These have no gradient.
    entropy: Tensor
    mean_logit: Tensor
    top1_hits: Tensor
    log_collision: Tensor

    def joined(self, sum_over_ranks: Callable[[Tensor], Tensor], places: Tensor, answers: int) -> "AnswerSums":
        """The sums of all a micro-batch's `answers`, where a row's answers may have run on different ranks.

        `places` gives each of this rank's answers its index, or `answers` if it ran elsewhere. Only this rank's own
        answers have a gradient. It cannot serve `ld_alpha`.
        """
        fields = torch.stack(self)
        own = fields.new_zeros(len(fields), answers + 1).index_add(1, places, fields)[:, :answers]
        others = sum_over_ranks(own.detach().clone(memory_format=torch.contiguous_format)) - own.detach()
        return AnswerSums(*(own + others))

    def gathered(
        self, gather: Callable[[Tensor, list[int]], Tensor], whole: Pairing, counts: list[int], ld_alpha: float | None
    ) -> "AnswerSums":
        """The sums of all ranks. `whole` pairs the whole micro-batch, and `counts` has each rank's examples."""

        def gather_fields(fields: tuple[Tensor, ...], per_example: np.ndarray) -> Tensor:
            return gather(torch.stack(fields), np.diff(offsets(per_example)[offsets(np.array(counts))]).tolist())

        if ld_alpha is None:
            return AnswerSums(*gather_fields(self, whole.sum_counts(None)))
        discounted = gather_fields(self[:2], whole.sum_counts(ld_alpha))
        return AnswerSums(*discounted, *gather_fields(self[2:], whole.sum_counts(None)))


class Losses(NamedTuple):
    per_example: Tensor
    # What the losses were computed from, which the metrics need too.
    pairing: Pairing
    pairs: PairLogps
    sides: AnswerSums


def discounted_sums(logps: Tensor, lengths: Tensor, pairing: Pairing, ld_alpha: float | None) -> Tensor:
    """Sums [answers, longest answer] log-probs over tokens. Without `ld_alpha` there is one sum for each answer.

    `ld_alpha` discounts the tokens past the end of a pair's shorter answer (LD-DPO: Liu et al. 2024, arXiv:2409.06411).
    There are then two sums for each pair: the chosen answer's, then the rejected one's.
    """
    if ld_alpha is None:
        return logps.sum(1)
    sides, shorter = pairing.sides(logps), pairing.sides(lengths).amin(0)
    is_past_shorter = torch.arange(logps.shape[1], device=logps.device) >= shorter[:, None]
    return torch.where(is_past_shorter, ld_alpha * sides, sides).sum(2).T.flatten()


def sum_answers(
    policy: TokenScores, ref_logp: Tensor | None, lengths: Tensor, pairing: Pairing, options: LossOptions
) -> AnswerSums:
    """`policy` holds [answers, longest answer] tensors that are 0 past each answer's end."""
    zeros = torch.zeros_like(lengths, dtype=torch.float32)
    discounted = discounted_sums(policy.logps, lengths, pairing, options.ld_alpha)
    return AnswerSums(
        discounted,
        torch.zeros_like(discounted) if ref_logp is None else ref_logp,
        lengths.float(),
        *(zeros if field is None else field.sum(1) for field in policy),
    )


def example_losses(
    sums: AnswerSums, pairing: Pairing, chosen_tokens: float, options: LossOptions, kl: Tensor | None = None
) -> Losses:
    """`chosen_tokens` is the chosen answers' mean length over the whole step, however the step is split."""
    discounted = map(pairing.sides if options.ld_alpha is None else as_sides, sums[:2])
    sides = AnswerSums(*discounted, *map(pairing.sides, sums[2:]))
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
        values=pairing.pair_values,
    )
    has_partial_nll = options.use_weighting and not options.couples_pairs  # `nll` covers only this rank's pairs
    per_pair = mix_losses(pairs.without_nll() if has_partial_nll else pairs, options)
    if options.use_weighting:  # WPO: Zhou et al. 2024, arXiv:2406.11827
        per_pair = per_pair * ((sides.logp.detach() - sides.log_collision.detach()) / length).sum(0).exp()
    values = pairing.mean_by_example(per_pair)
    for loss, weight in options.weighted_losses:
        if not loss.is_pairwise:
            logratio = pairing.by_example(sums.logp - sums.ref_logp)
            answers = AnswerLogps(logratio=logratio, values=pairing.answer_values, kl=kl)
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
