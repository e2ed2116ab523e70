"""A drop-in for Liger's fused DPO loss."""

import torch
from torch import Tensor

from dist_pref.errors import UsageError
from dist_pref.logps import token_logps
from dist_pref.losses.objective import mix_losses
from dist_pref.losses.options import LossOptions
from dist_pref.losses.pairs import PairLogps


class FusedLinearDPOLoss(torch.nn.Module):
    """`LigerFusedLinearDPOLoss`'s constructor, call and return value, on `token_logps`.

    `loss_type` may be any of this library's losses. `compiled` and `chunk_size` choose how Liger does its work, not
    what it returns; here every value of them gives the Triton head, in chunks of tokens.
    """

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
        super().__init__()
        self.ignore_index = ignore_index
        self.alpha = alpha
        self.compute_nll_loss = compute_nll_loss
        self.use_ref_model = use_ref_model
        self.average_log_prob = average_log_prob
        self.beta = beta
        self.loss_type = loss_type
        self.label_smoothing = label_smoothing
        self.discopop_tau = discopop_tau
        self._options()

    def _options(self) -> LossOptions:
        """Read on every call, since scripts schedule `beta` by setting the attribute."""
        options = LossOptions(
            loss_type=[self.loss_type],
            beta=self.beta,
            label_smoothing=self.label_smoothing,
            discopop_tau=self.discopop_tau,
        )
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
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the loss and, without gradients, `(chosen_logps, rejected_logps, chosen_logits_mean,
        rejected_logits_mean, nll_loss, chosen_rewards, rejected_rewards)`."""
        if target.ndim != 2 or len(target) % 2 or not len(target):
            raise UsageError(f"target is {tuple(target.shape)}; it must be [2 * pairs, length], the chosen half first.")
        options = self._options()
        lengths = (target != self.ignore_index).sum(1).view(2, -1)

        def summed_logps(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return token_logps(hidden, weight, target, bias, ignore_index=self.ignore_index).sum(1).view(2, -1)

        reference = torch.zeros_like(lengths, dtype=torch.float32)
        if self.use_ref_model and options.needs_reference:
            if ref_input is None or ref_weight is None:
                raise UsageError("Pass ref_input and ref_weight, or construct the loss with use_ref_model=False.")
            with torch.no_grad():
                reference = summed_logps(ref_input, ref_weight, ref_bias)
        policy = summed_logps(_input, lin_weight, bias)
        nll = -policy[0] * len(policy[0]) / lengths[0].sum().clamp(min=1)
        lengths = lengths.clamp(min=1)
        if self.average_log_prob:
            policy, reference = policy / lengths, reference / lengths

        pairs = PairLogps(
            chosen=policy[0],
            rejected=policy[1],
            ref_chosen=reference[0],
            ref_rejected=reference[1],
            chosen_length=lengths[0],
            rejected_length=lengths[1],
            nll=nll,
        )
        nll_loss = nll.mean() if self.compute_nll_loss else nll.new_zeros(())
        loss = mix_losses(pairs, options).mean() + self.alpha * nll_loss
        rewards = self.beta * (policy - reference).detach()
        return loss, (*policy.detach(), *_mean_logits(_input, lin_weight, bias), nll_loss.detach(), *rewards)


@torch.no_grad()
def _mean_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each half's mean over the vocabulary and all positions, padding too. It is linear, so needs no logits."""
    mean_hidden = hidden.unflatten(0, (2, -1)).mean((1, 2), dtype=torch.float32)
    means = (mean_hidden * weight.mean(0, dtype=torch.float32)).sum(1)
    return means if bias is None else means + bias.mean(dtype=torch.float32)
