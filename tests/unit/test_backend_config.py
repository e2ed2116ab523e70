"""Choosing a backend, and a user's own DeepSpeed JSON."""

import json

import pytest

import dist_pref
from dist_pref.backends.deepspeed.config import ZeroConfig
from tests import tiny
from tests.launching import ROOT
from tests.parity import run

ROWS = tiny.random_rows(21)
ALL_AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale_window": 1000},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "none"},
        "stage3_gather_16bit_weights_on_model_save": True,
        **dict.fromkeys(
            ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"], "auto"
        ),
    },
}


def write(tmp_path, values):
    (tmp_path / "ds.json").write_text(json.dumps(values))
    return str(tmp_path / "ds.json")


@pytest.mark.parametrize(
    "values, keys, message",
    [
        ({"gradient_clipping": 0.5}, {}, "gradient_clipping is 0.5, but the run's max_grad_norm is 1.0"),
        ({"train_micro_batch_size_per_gpu": 1}, {}, "is 1, but the run's per_device_train_batch_size is 8"),
        ({"train_batch_size": 8}, {}, "is 8, but the run's number of pairs per step is 16"),
        ({"bf16": {"enabled": True}}, {"bf16": False}, "bf16.enabled is true, but the run's bf16 is false"),
        (
            {"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}},
            {},
            "lr is 0.1, but the run's learning_rate is 1e-06",
        ),
        ({"optimizer": {"type": "Lion"}}, {}, 'optimizer.type is "Lion", but the run\'s optim'),
        ({}, {"backend": "zero2"}, 'stage is 3, but the run\'s backend is "zero2"'),
        ({}, {"cpu_offload": "all"}, "it offloads none, but the run's cpu_offload is all"),
        ({}, {"lr_scheduler_type": "cosine"}, '"WarmupDecayLR", but the run\'s lr_scheduler_type is "cosine"'),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}},
            {},
            "is 9, but the run's warmup_steps is 0",
        ),
        ({"zero_optimization": {"stage": 0}}, {}, "use 1, 2 or 3"),
        ({"steps_per_print": "auto"}, {}, 'steps_per_print is "auto"'),
        ({"tensor_parallel": {"autotp_size": 2}}, {}, "tensor_parallel.autotp_size is 2"),
    ],
)
def test_a_contradiction_names_both_values(tmp_path, values, keys, message):
    config = dist_pref.Config(model_name_or_path="any", deepspeed=write(tmp_path, ALL_AUTO | values), **keys)
    with pytest.raises(dist_pref.UsageError, match=message):
        ZeroConfig(config, processes=2).schedule(100)


def test_buffers_that_the_file_leaves_out_have_deepspeeds_sizes(tmp_path):
    theirs = pytest.importorskip("deepspeed.runtime.zero.config").DeepSpeedZeroConfig(stage=3)
    config = dist_pref.Config(model_name_or_path="any", deepspeed=write(tmp_path, {"zero_optimization": {"stage": 3}}))
    zero, buckets = ZeroConfig(config, processes=2), 4 * theirs.reduce_bucket_size
    assert zero.buffered_values(64, [], 10**12) == buckets + theirs.max_live_parameters + theirs.max_reuse_distance
    assert zero.buffered_values(64, [], 1000) == buckets + 1000


def test_a_bucket_size_that_is_no_number_is_refused(tmp_path):
    file = write(tmp_path, {"zero_optimization": {"stage": 2, "reduce_bucket_size": "large"}})
    zero = ZeroConfig(dist_pref.Config(model_name_or_path="any", deepspeed=file), processes=2)
    with pytest.raises(dist_pref.UsageError, match='reduce_bucket_size is "large"; give a number'):
        zero.buffered_values(64, [], 1000)


@pytest.mark.parametrize("file", sorted(ROOT.glob("ds_configs/*.json")), ids=lambda file: file.name)
def test_each_bundled_file_is_what_its_keys_choose(file):
    backend, _, offload = file.stem.partition("_offload_")
    zero = ZeroConfig(dist_pref.Config(model_name_or_path="any", backend=backend, cpu_offload=offload or "none"), 2)
    assert (zero.backend, zero.offload) == (backend, offload or "none")


@pytest.mark.parametrize(
    "keys, environment, message",
    [
        ({"backend": "ddp", "cpu_offload": "all"}, {}, "use: fsdp2, zero3"),
        ({"backend": "zero3", "fsdp_shard_size": 2}, {}, "use: fsdp, fsdp2"),
        ({"backend": "fsdp2", "deepspeed": "ds.json"}, {}, "does not apply to backend fsdp2"),
        ({"fsdp_shard_size": 2, "deepspeed": "ds.json"}, {}, "No backend takes"),
        ({"backend": "fsdp", "fsdp_shard_size": 1}, {}, "greater than or equal to 2"),
        ({"backend": "single"}, {"WORLD_SIZE": "2"}, "2 processes were launched"),
        ({}, {"ACCELERATE_USE_FSDP": "true"}, "the backend key decides"),
        ({}, {"ACCELERATE_MIXED_PRECISION": "fp16"}, "accelerate is set up for fp16"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, policy, monkeypatch, keys, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(dist_pref.UsageError, match=message):
        run(tmp_path, ROWS, **policy, **keys)


@pytest.mark.parametrize("file", sorted(ROOT.glob("launch/examples/*.yaml")), ids=lambda file: file.name)
def test_example_configs_are_valid(file):
    assert dist_pref.Config.from_file(file).output_dir == f"runs/{file.stem}"
