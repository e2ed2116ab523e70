"""Reward models, and the values on rows, give the oracle's run wherever the planner runs a row or its answers."""

import pytest

from tests import tiny
from tests.distributed.test_planner import ALL_THREE, ROWS, train  # noqa: F401  (a fixture)
from tests.launching import BACKENDS
from tests.parity import DEVICES, assert_equals_oracle

# ruff: noqa: F811
VALUED, MAPPING = tiny.with_values(ROWS, "weight", "margin", "chosen_prob")
LORA = {"use_peft": True, "lora_target_modules": "all-linear", "lora_r": 4}


@pytest.mark.parametrize(
    ("task", "device"), [("policy", "cpu"), ("reward", "cpu"), pytest.param("reward", "cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend(train, reward_model, backend, task, device):
    keys = {"models": reward_model, "center_rewards_coefficient": 0.1} if task == "reward" else {}
    config, seen = train(VALUED, device, backend=backend, max_tokens_per_batch=250, **MAPPING, **keys)
    assert seen >= (ALL_THREE if device == "cpu" else {"merged", "moved"})
    assert_equals_oracle(config, VALUED, device, ranks=2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_an_adapter_on_lists_whose_answers_run_apart(train, reward_model, backend, device):
    rows, mapping = tiny.with_values(tiny.ranked_rows(9), "weight")
    # Under fsdp, or in float32 on a GPU, the planner has default costs, and splits only a row of over 2,048 tokens.
    rows[2] |= {"completions_ids": [[5 + n] * 600 for n in range(4)], "completions_mask": [[1] * 600] * 4}
    keys = {"backend": backend, "loss_type": ["plackett_luce", "sigmoid"]}
    config, seen = train(rows, device, models=reward_model, **keys, **LORA, **mapping)
    assert "split a list" in seen
    assert_equals_oracle(config, rows, device, ranks=2)


@pytest.mark.parametrize("keys", [{"backend": "fsdp2", **LORA}, {"backend": "zero3"}], ids=["fsdp2-lora", "zero3"])
def test_with_sequence_parallelism(train, reward_model, keys):
    """In the last step one pair's rewards lie on one rank, and the other has none."""
    config, _ = train(VALUED, models=reward_model, sequence_parallel_size=2, **keys, **MAPPING)
    assert_equals_oracle(config, VALUED)
