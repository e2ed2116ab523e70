"""Drop-ins for Liger's fused preference losses, with Liger's arguments and return values. They use `token_logps`.

`compiled` and `chunk_size` are accepted and ignored: in Liger they choose how the work is done, not what is returned.
Settings are read on every call, since scripts schedule `beta` by setting the attribute.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from dist_pref.errors import UsageError
from dist_pref.logps import token_logps
from dist_pref.losses.formulas import log_odds_ratio
from dist_pref.losses.objective import mix_losses
from dist_pref.losses.options import LossOptions
from dist_pref.losses.pairs import PairLogps

# The loss and, without gradients, `(chosen_logps, rejected_logps, chosen_logits_mean, rejected_logits_mean, nll_loss,
# chosen_rewards, rejected_rewards)`.
Result = tuple[Tensor, tuple[Tensor, ...]]


@dataclass(frozen=True)
class _Rows:
    """Hidden states `[rows, length, width]`, with their head and their already shifted targets."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    ignore_index: int

    @property
    def lengths(self) -> Tensor:
        return (self.target != self.ignore_index).sum(1)

    def logps(self, *, average: bool = False) -> Tensor:
        sums = token_logps(self.hidden, self.weight, self.target, self.bias, ignore_index=self.ignore_index).sum(1)
        return sums / self.lengths.clamp(min=1) if average else sums

    @torch.no_grad()
    def reference_logps(
        self, hidden: Tensor | None, weight: Tensor | None, bias: Tensor | None, *, average: bool
    ) -> Tensor:
        if hidden is None or weight is None:
            raise UsageError("Pass ref_input and ref_weight, or construct the loss with use_ref_model=False.")
        return _Rows(hidden, weight, bias, self.target, self.ignore_index).logps(average=average)

    @torch.no_grad()
    def mean_logits(self) -> Tensor:
        """Each row's mean logit over all positions, padding included. The mean is linear, so it needs no logits."""
        means = (self.hidden.mean(1, dtype=torch.float32) * self.weight.mean(0, dtype=torch.float32)).sum(1)
        return means if self.bias is None else means + self.bias.mean(dtype=torch.float32)


class _PairedLoss(torch.nn.Module):
    def __init__(
        self, ignore_index: int, beta: float, alpha: float, compute_nll_loss: bool, average_log_prob: bool
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.beta = beta
        self.alpha = alpha
        self.compute_nll_loss = compute_nll_loss
        self.average_log_prob = average_log_prob

    def _pairs(self, rows: _Rows, reference: Tensor | None = None) -> PairLogps:
        sums, lengths = rows.logps().view(2, -1), rows.lengths.view(2, -1)
        nll = -sums[0] * len(sums[0]) / lengths[0].sum().clamp(min=1)
        lengths = lengths.clamp(min=1)
        policy = sums / lengths if self.average_log_prob else sums
        reference = torch.zeros_like(policy) if reference is None else reference.view(2, -1)
        return PairLogps(
            chosen=policy[0],
            rejected=policy[1],
            ref_chosen=reference[0],
            ref_rejected=reference[1],
            chosen_length=lengths[0],
            rejected_length=lengths[1],
            nll=nll,
        )

    def _result(self, rows: _Rows, pairs: PairLogps, losses: Tensor, *others: Tensor) -> Result:
        nll = pairs.nll.mean() if self.compute_nll_loss else losses.new_zeros(())
        rewards = self.beta * pairs.chosen_logratio, self.beta * pairs.rejected_logratio
        outputs = pairs.chosen, pairs.rejected, *rows.mean_logits().view(2, -1).mean(1), nll, *rewards, *others
        return losses.mean() + self.alpha * nll, tuple(output.detach() for output in outputs)

    def _rows(self, weight: Tensor, hidden: Tensor, target: Tensor, bias: Tensor | None) -> _Rows:
        if target.ndim != 2 or len(target) % 2 or not len(target):
            raise UsageError(f"target is {tuple(target.shape)}; it must be [2 * pairs, length], the chosen half first.")
        return _Rows(hidden, weight, bias, target, self.ignore_index)


class FusedLinearDPOLoss(_PairedLoss):
    """`LigerFusedLinearDPOLoss`. `loss_type` may be any of this library's losses."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        compute_nll_loss: bool = False,
        compiled: bool = True,
        use_ref_model: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        loss_type: str = "sigmoid",
        label_smoothing: float = 0.0,
        discopop_tau: float = 0.05,
    ) -> None:
        super().__init__(ignore_index, beta, alpha, compute_nll_loss, average_log_prob)
        self.use_ref_model = use_ref_model
        self.loss_type = loss_type
        self.label_smoothing = label_smoothing
        self.discopop_tau = discopop_tau
        self._options()  # refuses invalid settings now, not at the first call

    def _options(self) -> LossOptions:
        # Liger gives `discopop_tau` a default under every loss, and LossOptions refuses a key that has no effect.
        tau: dict[str, Any] = {} if self.discopop_tau == 0.05 else {"discopop_tau": self.discopop_tau}
        options = LossOptions(loss_type=[self.loss_type], beta=self.beta, label_smoothing=self.label_smoothing, **tau)
        if self.average_log_prob and self.loss_type in ("ipo", "sigmoid_norm", "simpo", "orpo"):
            raise UsageError(f"{self.loss_type} already divides by the answer's length; set average_log_prob=False.")
        return options

    def forward(
        self,
        lin_weight: Tensor,  # [vocab, width]
        _input: Tensor,  # [2 * pairs, length, width], the chosen half first
        target: Tensor,  # [2 * pairs, length], already shifted
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
    ) -> Result:
        rows, options, reference = self._rows(lin_weight, _input, target, bias), self._options(), None
        if self.use_ref_model and options.needs_reference:
            reference = rows.reference_logps(ref_input, ref_weight, ref_bias, average=self.average_log_prob)
        pairs = self._pairs(rows, reference)
        return self._result(rows, pairs, mix_losses(pairs, options))


class FusedLinearCPOLoss(_PairedLoss):
    """`LigerFusedLinearCPOLoss`."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
    ) -> None:
        super().__init__(ignore_index, beta, alpha, compute_nll_loss, average_log_prob)
        self.label_smoothing = label_smoothing

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Result:
        options = LossOptions(loss_type=["cpo"], beta=self.beta, label_smoothing=self.label_smoothing, cpo_alpha=0)
        rows = self._rows(lin_weight, _input, target, bias)
        pairs = self._pairs(rows)
        return self._result(rows, pairs, mix_losses(pairs, options))


class FusedLinearSimPOLoss(_PairedLoss):
    """`LigerFusedLinearSimPOLoss`."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        gamma: float = 0.5,
        chunk_size: int = 1,
    ) -> None:
        super().__init__(ignore_index, beta, alpha, compute_nll_loss, average_log_prob=True)
        self.label_smoothing = label_smoothing
        self.gamma = gamma

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Result:
        options = LossOptions(
            loss_type=["simpo"], beta=self.beta, label_smoothing=self.label_smoothing, simpo_gamma=self.gamma
        )
        rows = self._rows(lin_weight, _input, target, bias)
        pairs = self._pairs(rows)
        return self._result(rows, pairs, mix_losses(_already_averaged(pairs), options))


class FusedLinearORPOLoss(_PairedLoss):
    """`LigerFusedLinearORPOLoss`. Its outputs end with `log_odds_ratio` and `log_odds_chosen`."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        chunk_size: int = 1,
    ) -> None:
        super().__init__(ignore_index, beta, 1.0, compute_nll_loss, average_log_prob=True)

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        nll_target: Tensor | None = None,
    ) -> Result:
        rows = self._rows(lin_weight, _input, target, bias)
        pairs = self._pairs(rows)
        if nll_target is not None and self.compute_nll_loss:
            count = len(target) // 2
            chosen = _Rows(_input[:count], lin_weight, bias, nll_target[:count], self.ignore_index)
            pairs = replace(pairs, nll=-chosen.logps() * count / chosen.lengths.sum().clamp(min=1))
        log_odds = log_odds_ratio(_already_averaged(pairs))
        return self._result(
            rows, pairs, -self.beta * logsigmoid(log_odds), logsigmoid(log_odds).mean(), log_odds.mean()
        )


def _already_averaged(pairs: PairLogps) -> PairLogps:
    ones = torch.ones_like(pairs.chosen_length)
    return replace(pairs, chosen_length=ones, rejected_length=ones)


class FusedLinearKTOLoss(torch.nn.Module):
    """`LigerFusedLinearKTOLoss`, for unpaired rows: Ethayarajh et al. 2024, arXiv:2402.01306."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compiled: bool = True,
        use_ref_model: bool = False,
        average_log_prob: bool = False,
        chunk_size: int = 1,
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.beta = beta
        self.use_ref_model = use_ref_model
        self.average_log_prob = average_log_prob

    def forward(
        self,
        _input: Tensor,  # first, as in Liger
        lin_weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        preference_labels: Tensor | None = None,  # [rows], True for a desirable one
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the loss and the sums of log-probs, logits and rewards, each of the chosen and the rejected rows."""
        if (
            preference_labels is None
            or preference_labels.dtype != torch.bool
            or preference_labels.shape != target.shape[:1]
        ):
            raise UsageError("preference_labels must be a bool tensor with one value for each row of target.")
        rows = _Rows(_input, lin_weight, bias, target, self.ignore_index)
        logratios = logps = rows.logps(average=self.average_log_prob)
        if self.use_ref_model:
            logratios = logps - rows.reference_logps(ref_input, ref_weight, ref_bias, average=self.average_log_prob)
        margins = self.beta * (logratios - (0 if kl is None else kl.detach()))
        loss = torch.where(preference_labels, -margins, margins).sigmoid().mean()
        per_row = logps.detach(), rows.mean_logits() * target.shape[1] * len(lin_weight), self.beta * logratios.detach()
        return loss, tuple(
            (values * side).sum() for values in per_row for side in (preference_labels, ~preference_labels)
        )
