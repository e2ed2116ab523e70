"""bitsandbytes' optimizers, against the same in a plain loop."""

import copy

import pytest
from bitsandbytes import optim

from tests import tiny
from tests.e2e.test_saved_models import ADAM, BF16, ROWS, assert_keeps_the_update, save_bf16_model
from tests.parity import DEVICES, assert_equals_oracle, assert_same_run, run

# With a large epsilon, rounding noise in a gradient of zero is no update.
KEYS = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "save_strategy": "steps", "save_steps": 1}


def plain_optimizer(name):
    def make(model):
        optimizer = (optim.AdamW8bit if "8bit" in name else optim.AdamW)(model.parameters(), eps=1e-3, weight_decay=0)
        optimizer.mng = copy.deepcopy(optimizer.mng)  # the shared one would keep the weight's id after its death
        optimizer.mng.override_config(model.get_input_embeddings().weight, "optim_bits", 32)
        return optimizer

    return make


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"])
def test_the_update_is_the_librarys_and_resumes(tmp_path, policy, name, device):
    rows, keys = tiny.random_rows(9), policy | KEYS | {"optim": name}
    config = run(tmp_path, rows, device, **keys)
    # A moment that rounds to another of its 256 values changes its weight's update by some percent.
    assert_equals_oracle(config, rows, device, 5e-3 if "8bit" in name else 1e-4, optimizer=plain_optimizer(name))
    resuming = {"resume_from_checkpoint": str(tmp_path / "out/checkpoint-2"), "output_dir": str(tmp_path / "resumed")}
    assert_same_run(run(tmp_path, rows, device, **keys | resuming), config, tolerance=0 if device == "cpu" else 1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_weights_keep_a_small_update(tmp_path, device):
    keys = ADAM | {"model_name_or_path": save_bf16_model(tmp_path / "model")}
    exact = run(tmp_path, ROWS, device, **keys, output_dir=str(tmp_path / "float32"))
    config = run(tmp_path, ROWS, device, **keys | BF16 | {"optim": "adamw_8bit"})
    assert_keeps_the_update(keys["model_name_or_path"], config.output_dir, exact.output_dir)
