"""Data, hooks and slow disks that would pull two ranks apart, under every backend."""

import os
import pkgutil
import time
from unittest import mock

import pytest
import torch

import dist_pref
from dist_pref.models.source import ModelSource
from tests import tiny
from tests.launching import BACKENDS, run_jobs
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
    names = {"ddp": "single:Single", "fsdp2": "fsdp2:Fsdp2", "zero2": "deepspeed:DeepSpeed"}
    kind = pkgutil.resolve_name(f"dist_pref.backends.{names[keys['backend']]}")
    read = kind.full_parameters

    def misread(*args, **kwargs):
        for name, weight in read(*args, **kwargs):
            yield name, weight.flip(0) if "1.mlp.up_proj" in name and os.environ["RANK"] == "1" else weight

    with mock.patch.object(kind, "full_parameters", misread):
        return dist_pref.train(dist_pref.Config(**keys))


def train_from_a_slow_disk(**keys):
    load = ModelSource.load
    with mock.patch.object(ModelSource, "load", lambda *args, **kwargs: time.sleep(12) or load(*args, **kwargs)):
        return dist_pref.train(dist_pref.Config(**keys))


@pytest.fixture(scope="module", params=DEVICES)
def launch(request, tmp_path_factory, model_pair):
    folder = tmp_path_factory.mktemp("ranks")
    common = PLAIN_SGD | model_pair() | {"dataset_name": tiny.write_rows(folder / "rows.jsonl", ROWS)}
    common |= {"use_cpu": request.param == "cpu", "per_device_train_batch_size": 1, "ddp_timeout": 120}
    hooked = f"{__name__}:train_with_a_hook_on_rank_0"
    runs = {
        "rope": ("train", model_pair(**DYNAMIC_ROPE)),
        "early hook": (hooked, {"when": "loading"}),
        "late hook": (hooked, {"when": "training"}),
        "late hook with LoRA": (hooked, LORA | {"when": "training"}),
        "weighted NLL": (
            "train",
            {"loss_type": "tests.test_options:own_sft", "use_weighting": True, "learning_rate": 300},
        ),
        "swapped": (f"{__name__}:train_with_two_weights_swapped", {}),
    }
    jobs = {
        f"{backend} {name}": (
            function,
            common | keys | {"backend": backend, "output_dir": str(folder / backend / name)},
        )
        for name, (function, keys) in runs.items()
        for backend in {"swapped": ["ddp", "fsdp2", "zero2"], "weighted NLL": ["ddp"]}.get(name, BACKENDS)
    }
    return jobs, run_jobs(folder, jobs), request.param


def config_of(launch, name):
    jobs, results, _ = launch
    assert "error" not in results[name][0], results[name][0]["error"]
    return dist_pref.Config(**{key: value for key, value in jobs[name][1].items() if key != "when"})


@pytest.mark.parametrize("name", ["rope", "early hook", "late hook", "late hook with LoRA"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_update_is_the_oracles(launch, backend, name):
    assert_equals_oracle(config_of(launch, f"{backend} {name}"), ROWS, launch[2], ranks=2)


def test_a_users_weighted_nll_is_of_the_whole_micro_batch(launch):
    assert_equals_oracle(config_of(launch, "ddp weighted NLL"), ROWS, launch[2], ranks=2, loss_type=["sft"])


@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "zero2"])
def test_weights_that_do_not_read_back_stop_all_ranks_before_the_first_step(launch, backend):
    for rank in launch[1][f"{backend} swapped"]:
        assert "1 of 21 weights do not read back" in rank["error"] and "model.layers.1.mlp.up_proj" in rank["error"]


def test_loading_may_take_longer_than_the_timeout(tmp_path, policy):
    keys = PLAIN_SGD | policy | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "reference_free": True}
    keys |= {"use_cpu": True, "ddp_timeout": 10, "output_dir": str(tmp_path / "out")}
    for rank in run_jobs(tmp_path, {"slow": (f"{__name__}:train_from_a_slow_disk", keys)})["slow"]:
        assert rank.get("step") == 1, rank
