"""Every loss and option, through whole training runs, against the oracle's loss, metrics and update."""

import pytest
import torch

import dist_pref
from dist_pref.losses.objective import mix_losses
from dist_pref.losses.options import LossOptions
from tests import tiny
from tests.parity import DEVICES, assert_equals_oracle, read_metrics, run

DIVERGENCE_LOSSES = ["sigmoid", "hinge", "ipo", "sigmoid_norm", "robust", "exo_pair", "udpo", "discopop"]
FREE_LOSSES = ["simpo", "cpo", "orpo"]
OTHER_LOSSES = ["nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "aot", "aot_unpaired", "kto_pair", "sft"]
LOSSES = DIVERGENCE_LOSSES + OTHER_LOSSES + FREE_LOSSES
SMOOTHED = ["sigmoid", "robust", "exo_pair", "udpo", "aot", "aot_unpaired", "simpo", "cpo"]
# Two steps of two micro-batches; the last micro-batch is short.
ROWS = tiny.random_rows(11)


def check(tmp_path, models, device="cpu", **keys):
    if keys.get("reference_free") or keys.get("loss_type") in FREE_LOSSES:
        models = {"model_name_or_path": models["model_name_or_path"]}
    keys = {"gradient_accumulation_steps": 2, "beta": 0.3} | keys
    assert_equals_oracle(run(tmp_path, ROWS, device, **models, **keys), ROWS, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("layout", ["shared_prompt", "padded"])
@pytest.mark.parametrize("loss_type", LOSSES)
def test_loss(tmp_path, model_pair, loss_type, layout, tied, device):
    keys = {"label_smoothing": 0.15} if loss_type in SMOOTHED else {}
    if loss_type == "sppo_hard":
        keys["learning_rate"] = 1e-3  # it is steep
    check(tmp_path, model_pair(tied=tied), device, loss_type=loss_type, layout=layout, **keys)


@pytest.mark.parametrize("divergence", ["forward_kl", "js_divergence", "alpha_divergence"])
def test_divergence_with_every_loss_that_takes_one(tmp_path, model_pair, divergence):
    keys = {"f_alpha_divergence_coef": 0.3} if divergence == "alpha_divergence" else {}
    keys |= {"loss_type": [*DIVERGENCE_LOSSES, "sft"], "label_smoothing": 0.1, "learning_rate": 1e-3}
    check(tmp_path, model_pair(), f_divergence_type=divergence, **keys)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"loss_type": "udpo"},
        {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 0.5]},
        {"reference_free": True},
        {"ld_alpha": 0.3},
        {"ld_alpha": 0.0, "loss_type": ["ipo", "sft"]},
        {"use_weighting": True, "learning_rate": 1.0},
        {
            "use_weighting": True,
            "learning_rate": 1.0,
            "loss_type": ["sigmoid", "sft"],
            "gradient_accumulation_steps": 1,
        },
        {"loss_type": "discopop", "discopop_tau": 0.4},
        {"loss_type": "simpo", "simpo_gamma": 1.2, "cpo_alpha": 0.4},
        {"loss_type": "cpo", "cpo_alpha": 0.0},
    ],
    ids=lambda keys: ",".join(keys) or "defaults",
)
def test_option(tmp_path, model_pair, keys, device):
    check(tmp_path, model_pair(), device, **keys)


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


def test_a_loss_of_your_own(tmp_path, model_pair, monkeypatch):
    (tmp_path / "own_losses.py").write_text(
        "import dist_pref\n"
        "@dist_pref.register_loss('own_hinge')\n"
        "def own_hinge(pairs, options):\n"
        "    return (1 - options.beta * (pairs.chosen_logratio - pairs.rejected_logratio)).relu()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    config = run(tmp_path, ROWS, **model_pair(), loss_type="own_losses:own_hinge")
    assert_equals_oracle(config, ROWS, loss_type="hinge")
    with pytest.raises(dist_pref.UsageError, match="already registered"):
        dist_pref.register_loss("own_hinge")(None)


def test_a_loss_that_takes_its_own_mean_is_refused(tmp_path, policy):
    dist_pref.register_loss("averaged")(lambda pairs, options: pairs.chosen.mean())
    with pytest.raises(dist_pref.UsageError, match="one value per pair"):
        run(tmp_path, ROWS, **policy, loss_type="averaged")


def test_a_reference_free_mix_loads_no_reference(tmp_path, policy, log):
    config = run(tmp_path, ROWS, **policy, loss_type=["sft", "simpo"])
    assert "Reference: none" in log.text
    assert read_metrics(config.output_dir)[0]["rewards/chosen"] < 0
