"""The token budget and tiled MLPs. distributed/test_backends.py has their updates."""

import pytest
import torch

import dist_pref
from tests import tiny
from tests.parity import assert_equals_oracle, run

ROWS = tiny.random_rows(6)


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"max_tokens_per_batch": 10}, r"largest row takes \d+ tokens in the shared_prompt layout"),
        ({"max_tokens_per_batch": 99, "loss_type": "aot"}, "couples the pairs"),
        ({"max_tokens_per_batch": 99, "loss_type": "kto_pair"}, "couples the pairs"),
        ({"activation_offloading": True, "gradient_checkpointing": False}, "without gradient_checkpointing"),
    ],
)
def test_refusals(tmp_path, policy, keys, message):
    with pytest.raises(dist_pref.UsageError, match=message):
        run(tmp_path, ROWS, **policy, **keys)


def test_a_model_without_a_dense_mlp_refuses_tiles(tmp_path):
    with pytest.raises(dist_pref.UsageError, match="no dense MLP"):
        run(tmp_path, ROWS, model_name_or_path=tiny.save_model(tmp_path / "model", "mamba"), mlp_tiles=2)


def test_a_tiled_mlp_never_sees_the_whole_row(tmp_path, model_pair):
    rows, seen = [{"prompt_ids": [3] * 60, "chosen_ids": [4] * 12, "rejected_ids": [5] * 8}], set()

    def note(module, _, output):
        if torch.is_grad_enabled() and getattr(module, "out_features", None) == 96:
            seen.add(output.shape[1])

    with torch.nn.modules.module.register_module_forward_hook(note):
        config = run(tmp_path, rows, **model_pair(), mlp_tiles=4)
    assert max(seen) == 20
    assert_equals_oracle(config, rows)
