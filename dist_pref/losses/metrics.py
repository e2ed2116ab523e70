"""TRL's metrics, kept as sums and counts so that they are divided once per step."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from dist_pref.host import Pending, read_later
from dist_pref.losses.formulas import log_odds_ratio, mean_logps
from dist_pref.losses.objective import AnswerSums
from dist_pref.losses.options import LossOptions
from dist_pref.losses.pairs import PairLogps


class Metrics:
    """Means over all the micro-batches added. Adding never waits for the device."""

    def __init__(self, options: LossOptions) -> None:
        self._options = options
        self._names: list[str] = []
        self._totals = torch.zeros((), dtype=torch.float64)
        self._balancing: list[Tensor] = []
        self._balancing_weight = 0.0

    @torch.no_grad()
    def add(self, losses: Tensor, pairs: PairLogps, sums: AnswerSums) -> None:
        chosen, rejected = self._rewards(pairs)
        per_pair = {
            "loss": losses,
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/accuracies": (chosen > rejected).float(),
            "rewards/margins": chosen - rejected,
            "logps/chosen": pairs.chosen,
            "logps/rejected": pairs.rejected,
        }
        per_token = {
            "logits/chosen": (sums.mean_logit[0], sums.length[0]),
            "logits/rejected": (sums.mean_logit[1], sums.length[1]),
            "entropy": (sums.entropy.sum(0), sums.length.sum(0)),
            "mean_token_accuracy": (sums.top1_hits[0], sums.length[0]),
        }
        names = {loss.name for loss in self._options.losses}
        if names & {"simpo", "cpo", "orpo"}:
            per_token["nll_loss"] = (-sums.logp[0], sums.length[0])
        if "orpo" in names:
            log_odds = log_odds_ratio(pairs)
            per_pair |= {"log_odds_chosen": log_odds, "log_odds_ratio": logsigmoid(log_odds)}

        ones = torch.ones_like(losses)
        fractions = {name: (values, ones) for name, values in per_pair.items()} | per_token
        self._names = list(fractions)
        parts = torch.stack([part for fraction in fractions.values() for part in fraction])
        self._totals = self._totals + parts.sum(1, dtype=torch.float64)

    def add_balancing(self, part: Tensor, pairs: int, weight: float) -> None:
        """This rank's part of the balancing loss, summed over the micro-batch's pairs, of which it has `pairs`."""
        self._balancing.append(torch.stack([part.detach(), part.new_full((), pairs)]))
        self._balancing_weight = weight

    def means(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> Pending[dict[str, float]]:
        sums, counts = sum_over_ranks(self._totals.clone()).view(-1, 2).T
        read_means = read_later(sums / counts)
        read_balancing = read_later(sum_over_ranks(torch.stack(self._balancing).sum(0))) if self._balancing else None

        def read() -> dict[str, float]:
            means = dict(zip(self._names, read_means(), strict=True))
            if read_balancing:
                total, pairs = read_balancing()
                means |= {"aux_loss": total / pairs, "loss": means["loss"] + self._balancing_weight * total / pairs}
            return means

        return read

    def _rewards(self, pairs: PairLogps) -> tuple[Tensor, Tensor]:
        """The implicit rewards of the first loss."""
        first = self._options.preference_losses[0]
        if first.name in ("simpo", "orpo"):
            chosen, rejected = mean_logps(pairs)
        elif first.needs_reference:
            chosen, rejected = pairs.chosen_logratio, pairs.rejected_logratio
        else:
            chosen, rejected = pairs.chosen, pairs.rejected
        return self._options.beta * chosen, self._options.beta * rejected
