"""The drop-ins for Liger, against full logits and against Liger."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from liger_kernel import chunked_loss

import dist_pref
from dist_pref import FusedLinearDPOLoss
from tests import oracle
from tests.parity import DEVICES

LIGER_LOSSES = [
    "sigmoid",
    "hinge",
    "exo_pair",
    "nca_pair",
    "robust",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
]


def make(device="cpu", ignore_index=-100):
    torch.manual_seed(0)
    weight, hidden, bias = (torch.randn(shape, device=device).requires_grad_() for shape in ((53, 8), (6, 9, 8), (53,)))
    target = torch.randint(1, 53, (6, 9), device=device)
    target[:, :2] = target[1, 5:] = target[3, 7:] = ignore_index
    reference = [tensor.detach() + 0.05 * torch.randn_like(tensor) for tensor in (hidden, weight, bias)]
    return weight, hidden, target, bias, *reference


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "keys",
    [{"loss_type": name, "label_smoothing": 0.1 * (name in ("exo_pair", "robust"))} for name in LIGER_LOSSES]
    + [
        {"compute_nll_loss": True, "alpha": 0.4},
        {"average_log_prob": True},
        {"use_ref_model": False},
        {"ignore_index": 0},
    ],
    ids=str,
)
def test_outputs_and_gradients(keys, device):
    o = SimpleNamespace(**oracle.DEFAULTS | {"loss_type": "sigmoid", "beta": 0.2, "ignore_index": -100} | keys)
    weight, hidden, target, bias, ref_hidden, ref_weight, ref_bias = arguments = make(device, o.ignore_index)
    loss, outputs = FusedLinearDPOLoss(beta=0.2, **keys)(*arguments)

    logits, ref_logits = (hidden @ weight.T + bias).double(), (ref_hidden @ ref_weight.T + ref_bias).double()
    nlls, ref_nlls = (
        torch.nn.functional.cross_entropy(z.mT, target, reduction="none", ignore_index=o.ignore_index).sum(1)
        for z in (logits, ref_logits)
    )
    lengths = (target != o.ignore_index).sum(1)
    divisor = lengths if keys.get("average_log_prob") else 1
    logps, ref_logps = -nlls / divisor, -ref_nlls / divisor * keys.get("use_ref_model", True)
    nll = nlls[:3].sum() / lengths[:3].sum() * keys.get("compute_nll_loss", False)
    want = (
        oracle.formula(o.loss_type, *logps.chunk(2), *ref_logps.chunk(2), 1, 1, nll, o).mean()
        + keys.get("alpha", 1) * nll
    )
    want_outputs = (*logps.chunk(2), logits[:3].mean(), logits[3:].mean(), nll, *(0.2 * (logps - ref_logps)).chunk(2))

    close = {"rtol": 1e-4, "atol": 2e-5, "check_dtype": False}
    torch.testing.assert_close((loss, outputs), (want, want_outputs), **close)
    assert not any(output.requires_grad for output in outputs)
    torch.testing.assert_close(*(torch.autograd.grad(value, (weight, hidden, bias)) for value in (loss, want)), **close)


def test_float16_sums_beyond_its_range():
    weight, hidden = torch.randn(64, 8).half().mul(3), torch.randn(2, 8000, 8).half().requires_grad_()
    loss, (chosen, *_) = FusedLinearDPOLoss()(
        weight, hidden, torch.randint(64, (2, 8000)), None, hidden.detach(), weight
    )
    loss.backward()
    assert -torch.inf < chosen.item() < -65504
    assert loss.item() == pytest.approx(0.6931, abs=1e-4) and hidden.grad.isfinite().all()


def test_misuse_is_refused():
    weight, hidden, target, *_ = make()
    with pytest.raises(ValueError, match="use_ref_model=False"):
        FusedLinearDPOLoss()(weight, hidden, target)
    with pytest.raises(ValueError, match="chosen half first"):
        FusedLinearDPOLoss(use_ref_model=False)(weight, hidden[:5], target[:5])
    with pytest.raises(ValueError, match="label_smoothing has no effect"):
        FusedLinearDPOLoss(loss_type="hinge", label_smoothing=0.1)


BESIDE_LIGER = [
    ("DPO", {"compute_nll_loss": True, "alpha": 0.4}),
    ("CPO", {}),
    ("CPO", {"alpha": 0.4, "label_smoothing": 0.1, "average_log_prob": True, "ignore_index": 0}),
    ("CPO", {"compute_nll_loss": False}),
    ("SimPO", {}),
    ("SimPO", {"alpha": 0.4, "label_smoothing": 0.1, "gamma": 1.5}),
    ("ORPO", {}),
    ("ORPO", {"compute_nll_loss": False}),
    ("KTO", {}),
    ("KTO", {"use_ref_model": True, "average_log_prob": True}),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("with_optional_argument", [False, True])
@pytest.mark.parametrize("name, keys", BESIDE_LIGER, ids=str)
def test_beside_liger_itself(name, keys, with_optional_argument, device):
    ours, theirs = getattr(dist_pref, f"FusedLinear{name}Loss"), getattr(chunked_loss, f"LigerFusedLinear{name}Loss")
    for method in ("__init__", "forward"):
        got, want = (
            [(p.name, p.default) for p in inspect.signature(getattr(kind, method)).parameters.values()]
            for kind in (ours, theirs)
        )
        assert got == want

    weight, hidden, target, bias, *reference = make(device, keys.get("ignore_index", -100))
    arguments = {"lin_weight": weight, "_input": hidden, "target": target} | (
        {"bias": bias} if with_optional_argument else {}
    )
    if name in ("DPO", "KTO"):
        arguments |= dict(zip(("ref_input", "ref_weight", "ref_bias"), reference, strict=True))
    if name == "KTO":
        arguments["preference_labels"] = torch.tensor([1, 0, 0, 1, 1, 1], dtype=torch.bool, device=device)
        arguments["kl"] = torch.tensor([0.3], device=device) if with_optional_argument else None
    if name == "ORPO" and with_optional_argument:
        arguments["nll_target"] = target.clamp(min=0)
    results = []
    for kind in (ours, theirs):
        loss, outputs = kind(beta=0.02, compiled=False, **keys)(**arguments)
        results.append([loss, *outputs, *torch.autograd.grad(loss, [weight, hidden, *[bias] * with_optional_argument])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
