"""Each loss's formula and gradient against the oracle's, on one number per answer."""

from types import SimpleNamespace

import pytest
import torch

import dist_pref
from dist_pref.losses.objective import mix_losses
from dist_pref.losses.options import LossOptions
from tests import oracle

DIVERGENCE_LOSSES = ["sigmoid", "hinge", "ipo", "sigmoid_norm", "robust", "exo_pair", "udpo", "discopop"]


FREE_LOSSES = ["simpo", "cpo", "orpo"]


OTHER_LOSSES = ["nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "aot", "aot_unpaired", "kto_pair", "sft"]


LOSSES = DIVERGENCE_LOSSES + OTHER_LOSSES + FREE_LOSSES


SMOOTHED = ["sigmoid", "robust", "exo_pair", "udpo", "aot", "aot_unpaired", "simpo", "cpo"]


@pytest.mark.parametrize("loss_type", LOSSES)
@pytest.mark.parametrize("divergence", ["reverse_kl", "forward_kl"])
def test_margins_of_a_thousand_stay_finite(loss_type, divergence):
    if divergence != "reverse_kl" and loss_type not in ("sigmoid", "robust", "exo_pair", "udpo", "discopop"):
        divergence = "reverse_kl"
    chosen = torch.tensor([-70_000.0, -90_000.0, 0.0], requires_grad=True)
    others, lengths = torch.full((3,), -80_000.0), torch.full((3,), 8000.0)
    pairs = dist_pref.PairLogps(
        chosen=chosen,
        rejected=others,
        ref_chosen=others,
        ref_rejected=others,
        chosen_length=lengths,
        rejected_length=lengths,
        nll=-chosen / lengths,
    )
    smoothing = 0.1 if loss_type in SMOOTHED else 0.0
    losses = mix_losses(
        pairs, LossOptions(loss_type=loss_type, label_smoothing=smoothing, f_divergence_type=divergence)
    )
    losses.sum().backward()
    assert losses.isfinite().all() and chosen.grad.isfinite().all()


@pytest.mark.parametrize(
    "loss_type, divergence",
    [(name, "reverse_kl") for name in LOSSES]
    + [(name, kind) for name in DIVERGENCE_LOSSES for kind in ("forward_kl", "js_divergence", "alpha_divergence")],
)
def test_formula(loss_type, divergence):
    torch.manual_seed(0)
    keys = {"beta": 0.3, "label_smoothing": 0.15 * (loss_type in SMOOTHED), "f_divergence_type": divergence}
    policy, lengths = (-20 - 5 * torch.rand(2, 9, dtype=torch.float64)).requires_grad_(), torch.randint(1, 30, (2, 9))
    reference, nll = policy.detach() + torch.randn_like(policy), -policy[0] / 7
    names = "chosen", "rejected", "ref_chosen", "ref_rejected", "chosen_length", "rejected_length", "nll"
    pairs = dist_pref.PairLogps(**dict(zip(names, (*policy, *reference, *lengths, nll), strict=True)))
    got = mix_losses(pairs, LossOptions(loss_type=loss_type, **keys))
    want = oracle.formula(loss_type, *policy, *reference, *lengths, nll, SimpleNamespace(**oracle.DEFAULTS | keys))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), policy, retain_graph=True) for each in (got, want)))
