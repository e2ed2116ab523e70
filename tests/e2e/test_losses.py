"""Every loss and option, through whole training runs, against the oracle's loss, metrics and update."""

import pytest

import dist_pref
from tests import tiny
from tests.parity import DEVICES, assert_equals_oracle, read_metrics, run
from tests.unit.test_losses import DIVERGENCE_LOSSES, FREE_LOSSES, LOSSES, SMOOTHED

# Two steps of two micro-batches; the last micro-batch is short.
ROWS = tiny.random_rows(11)


def check(tmp_path, models, device="cpu", **keys):
    if keys.get("reference_free") or keys.get("loss_type") in FREE_LOSSES:
        models = {"model_name_or_path": models["model_name_or_path"]}
    keys = {"gradient_accumulation_steps": 2, "beta": 0.3} | keys
    assert_equals_oracle(run(tmp_path, ROWS, device, **models, **keys), ROWS, device)


@pytest.mark.parametrize("loss_type", LOSSES)
def test_loss(tmp_path, model_pair, loss_type):
    keys = {"label_smoothing": 0.15} if loss_type in SMOOTHED else {}
    if loss_type == "sppo_hard":
        keys["learning_rate"] = 1e-3  # it is steep
    check(tmp_path, model_pair(), loss_type=loss_type, **keys)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("layout", ["shared_prompt", "padded"])
def test_layouts_and_heads(tmp_path, model_pair, layout, tied, device):
    """A formula sees neither, so one mix of losses serves."""
    keys = {"loss_type": ["sigmoid", "ipo", "aot", "orpo"], "learning_rate": 1e-3}
    check(tmp_path, model_pair(tied=tied), device, layout=layout, **keys)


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
