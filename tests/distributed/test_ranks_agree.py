"""Data, hooks and slow disks that would pull two ranks apart, under every backend."""

import os
import pkgutil
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch

import dist_pref
from dist_pref.models.source import ModelSource
from tests import tiny
from tests.faults import InStep
from tests.launching import BACKENDS
from tests.parity import DEVICES, PLAIN_SGD, assert_equals_oracle

# Each step gives one rank a pair past the length at which RoPE changes, and the other a short one.
ROWS = [
    {"prompt_ids": list(range(prompt)), "chosen_ids": list(range(50, 50 + chosen)), "rejected_ids": [90] * rejected}
    for prompt, chosen, rejected in [(30, 9, 7), (3, 2, 4), (2, 5, 3), (28, 4, 11)]
]
DYNAMIC_ROPE = {
    "rope_parameters": '{"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}',
    "max_position_embeddings": 16,
}
LORA = {"use_peft": True, "lora_r": 4, "lora_target_modules": ["q_proj", "v_proj", "down_proj"], "learning_rate": 0.5}


def train_with_a_hook_on_rank_0(when, **keys):
    """As a tracker's `watch` would add it: while the model is probed, or during the first step."""

    def add_hook(module, _):
        is_time = torch.is_grad_enabled() if when == "training" else True
        if is_time and os.environ["RANK"] == "0" and type(module).__name__.endswith("LlamaDecoderLayer"):
            module.self_attn.q_proj.register_forward_pre_hook(lambda *_: None)

    with torch.nn.modules.module.register_module_forward_pre_hook(add_hook):
        return dist_pref.train(dist_pref.Config(**keys))


def train_with_two_weights_swapped(**keys):
    """In what rank 1 reads back."""
    names = {"ddp": "single:Single", "fsdp2": "fsdp2:Fsdp2", "zero2": "deepspeed.engine:DeepSpeed"}
    kind = pkgutil.resolve_name(f"dist_pref.backends.{names[keys['backend']]}")
    read = kind.full_parameters

    def misread(*args, **kwargs):
        for name, weight in read(*args, **kwargs):
            yield name, weight.flip(0) if "1.mlp.up_proj" in name and os.environ["RANK"] == "1" else weight

    with mock.patch.object(kind, "full_parameters", misread):
        return dist_pref.train(dist_pref.Config(**keys))


def train_from_a_slow_disk(**keys):
    """The group's timeout is short only while the models load."""

    def slowly(*args, **kwargs):
        time.sleep(3)
        return load(*args, **kwargs)

    def set_timeout(seconds):
        torch.distributed.barrier()
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))

    load = ModelSource.load
    dist_pref.evaluate(dist_pref.Config(**keys))  # so that the group exists, and the data is cached
    set_timeout(2)
    with mock.patch.object(ModelSource, "load", slowly):
        return dist_pref.train(dist_pref.Config(**keys), [InStep(1, lambda: set_timeout(keys["ddp_timeout"]))])


@pytest.fixture
def train(tmp_path, model_pair, two_ranks):
    """Returns the run's config, and each rank's result."""

    def train(function="train", arguments=(), device="cpu", rows=ROWS, **keys):
        paths = {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", rows), "output_dir": str(tmp_path / "out")}
        keys = PLAIN_SGD | model_pair() | paths | {"use_cpu": device == "cpu", "per_device_train_batch_size": 1} | keys
        return dist_pref.Config(**keys), two_ranks[device].run(function, **keys, **dict(arguments), ddp_timeout=120)

    return train


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_all_ranks_make_the_same_collectives_in_the_same_order(tmp_path, model_pair, train, backend, device):
    """One rank alone has a pair past RoPE's limit, or no pair at all, or a hook that fused layers would skip."""
    rows, held_out = [*ROWS, *ROWS[1:3], ROWS[1]], tiny.write_rows(tmp_path / "eval.jsonl", ROWS[:3])
    keys = {"eval_dataset_name": held_out, "eval_steps": 2, "per_device_eval_batch_size": 1, "backend": backend}
    job = "tests.distributed.jobs.collectives:train_listing_collectives"
    config, (first, second) = train(job, {"hook_on_rank_0": True}, device, rows, **keys, **model_pair(**DYNAMIC_ROPE))
    assert first["collectives"] == second["collectives"] and len(first["collectives"]) > 20
    # ZeRO's buckets have the same shapes whichever gradients they hold, so the update is checked too.
    assert_equals_oracle(config, rows, device, ranks=2)


@pytest.mark.parametrize("when, keys", [("loading", {}), ("training", {}), ("training", LORA)])
@pytest.mark.parametrize("backend", ["fsdp2", "zero2"])  # the test above has a hook under every backend
def test_a_hook_on_one_rank_changes_no_update(train, backend, when, keys):
    config, ranks = train(f"{__name__}:train_with_a_hook_on_rank_0", {"when": when}, backend=backend, **keys)
    assert "error" not in ranks[0], ranks[0]["error"]
    assert_equals_oracle(config, ROWS, ranks=2)


def test_a_users_weighted_nll_is_of_the_whole_micro_batch(train):
    config, _ = train(loss_type="tests.e2e.test_options:own_sft", use_weighting=True, learning_rate=300)
    assert_equals_oracle(config, ROWS, ranks=2, loss_type=["sft"])


@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "zero2"])
def test_weights_that_do_not_read_back_stop_all_ranks_before_the_first_step(train, backend):
    for rank in train(f"{__name__}:train_with_two_weights_swapped", backend=backend)[1]:
        assert "1 of 21 weights do not read back" in rank["error"] and "model.layers.1.mlp.up_proj" in rank["error"]


def test_loading_may_take_longer_than_the_timeout(train):
    for rank in train(f"{__name__}:train_from_a_slow_disk")[1]:
        assert rank.get("step") == 2, rank
