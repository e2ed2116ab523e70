"""TRL's metrics, kept as sums and counts so that they are divided once per step."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_pref.host import Pending, read_later
from dist_pref.losses.formulas import mean_logps
from dist_pref.losses.objective import Losses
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
    def add(self, losses: Losses, kl: Tensor | None = None) -> None:
        """A side that a pair lacks is 0 in every sum, and is left out of the count."""
        values, pairing, pairs, sums = losses
        (chosen, rejected), (has_chosen, has_rejected) = self._rewards(pairs), pairing.is_present
        has_both = has_chosen * has_rejected
        fractions = {
            "rewards/chosen": (chosen, has_chosen),
            "rewards/rejected": (rejected, has_rejected),
            "rewards/accuracies": ((chosen > rejected) * has_both, has_both),
            "rewards/margins": ((chosen - rejected) * has_both, has_both),
            "logps/chosen": (pairs.chosen, has_chosen),
            "logps/rejected": (pairs.rejected, has_rejected),
            "logits/chosen": (sums.mean_logit[0], sums.length[0]),
            "logits/rejected": (sums.mean_logit[1], sums.length[1]),
            "entropy": (sums.entropy.sum(0), sums.length.sum(0)),
            "mean_token_accuracy": (sums.top1_hits[0], sums.length[0]),
        }
        for loss in self._options.losses:
            if loss.logs_nll:
                fractions["nll_loss"] = (-sums.logp[0], sums.length[0])
            if loss.more_metrics:
                fractions |= {name: (each, has_both) for name, each in loss.more_metrics(pairs).items()}

        per_example = {"loss": values} | ({} if kl is None else {"kl": kl})
        self._names = [*per_example, *fractions]
        by_example = torch.stack([part for each in per_example.values() for part in (each, torch.ones_like(values))])
        by_pair = torch.stack([part for fraction in fractions.values() for part in fraction]) * pairing.weights
        self._totals = self._totals + torch.cat([each.sum(1, dtype=torch.float64) for each in (by_example, by_pair)])

    def add_balancing(self, part: Tensor, examples: int, weight: float) -> None:
        """This rank's part of the balancing loss, summed over the micro-batch's examples. It has `examples` itself."""
        self._balancing.append(torch.stack([part.detach(), part.new_full((), examples)]))
        self._balancing_weight = weight

    def means(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> Pending[dict[str, float]]:
        read_totals = read_later(sum_over_ranks(self._totals.clone()).view(-1, 2))
        read_balancing = read_later(sum_over_ranks(torch.stack(self._balancing).sum(0))) if self._balancing else None

        def read() -> dict[str, float]:
            totals = zip(self._names, read_totals(), strict=True)
            means = {name: total / count for name, (total, count) in totals if count}
            if "rewards/chosen" in means and "rewards/rejected" in means:  # unpaired answers have only this margin
                means.setdefault("rewards/margins", means["rewards/chosen"] - means["rewards/rejected"])
            if read_balancing:
                total, count = read_balancing()
                means |= {"aux_loss": total / count, "loss": means["loss"] + self._balancing_weight * total / count}
            return means

        return read

    def _rewards(self, pairs: PairLogps) -> tuple[Tensor, Tensor]:
        """The implicit rewards of the first loss."""
        first = self._options.preference_losses[0]
        if first.reward == "mean_logp":
            chosen, rejected = mean_logps(pairs)
        elif first.reward == "logratio":
            chosen, rejected = pairs.chosen_logratio, pairs.rejected_logratio
        else:
            chosen, rejected = pairs.chosen, pairs.rejected
        return self._options.beta * chosen, self._options.beta * rejected
