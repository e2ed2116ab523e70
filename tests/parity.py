"""Runs a config through dist_pref and through the oracle, and compares the two."""

import json
from pathlib import Path

import pytest
import torch

import dist_pref
from tests import oracle, tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Adam and clipping would hide a wrong gradient scale.
PLAIN_SGD = {
    "optim": "sgd",
    "learning_rate": 0.02,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "bf16": False,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 3,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "disable_tqdm": True,
}


def read_metrics(output_dir):
    return [json.loads(line) for line in Path(output_dir, "metrics.jsonl").read_text().splitlines()]


def run(folder, rows, device="cpu", **keys):
    """Train on `rows` and return the config."""
    data = tiny.write_rows(folder / "rows.jsonl", rows)
    paths = {"dataset_name": data, "output_dir": str(folder / "out"), "use_cpu": device == "cpu"}
    config = dist_pref.Config(**PLAIN_SGD | paths | keys)
    dist_pref.train(config)
    return config


def run_oracle(config, rows, device="cpu", ranks=1, **keys):
    """The oracle's metrics and trained model for a config that goes once through `rows` in order."""
    policy = oracle.load(config.model_name_or_path, device)
    is_free = set(config.loss_type) <= {"simpo", "cpo", "orpo"}
    reference = None if is_free else oracle.load(config.ref_model_name_or_path or config.model_name_or_path, device)
    micro_batch = config.per_device_train_batch_size * ranks
    size = micro_batch * config.gradient_accumulation_steps
    steps = [rows[start : start + size] for start in range(0, len(rows), size)]
    keys = (
        {"learning_rates": [config.learning_rate] * len(steps), "micro_batch": micro_batch} | config.model_dump() | keys
    )
    return oracle.train(policy, reference, steps, **keys), policy


def assert_same_metrics(got, want, tolerance=1e-4, prefix=""):
    for name, value in want.items():
        assert got[prefix + name] == pytest.approx(value, rel=tolerance, abs=tolerance / 5), name


def update_errors(start, got, want):
    """Each parameter's error relative to its update. Updates that float32 weights cannot resolve count as larger."""
    start, got, want = (dict(model.cpu().named_parameters()) for model in (start, got, want))
    assert got.keys() == want.keys()
    with torch.no_grad():
        sizes = {name: (want[name] - start[name]).norm() for name in want}
        assert max(sizes.values()) > 1e-4, "the oracle hardly moved"
        floor = 1e-3 * max(sizes.values())
        return {
            name: ((got[name] - want[name]).norm() / max(sizes[name], floor, 1e-3 * want[name].norm())).item()
            for name in want
        }


def assert_equals_oracle(config, rows, device="cpu", tolerance=1e-4, **keys):
    history, want = run_oracle(config, rows, device, **keys)
    logged = [line for line in read_metrics(config.output_dir) if "loss" in line]
    assert [line["step"] for line in logged] == list(range(1, len(history) + 1))
    for got_metrics, want_metrics in zip(logged, history, strict=True):
        assert_same_metrics(got_metrics, want_metrics, tolerance)
    errors = update_errors(oracle.load(config.model_name_or_path), oracle.load(config.output_dir), want)
    assert max(errors.values()) < tolerance, errors
