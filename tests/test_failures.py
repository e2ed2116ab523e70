"""What a run does when it is told to stop, is killed, or runs out of memory."""

import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml

import dist_pref
from tests import kills, tiny
from tests.launching import finish, free_port, start
from tests.parity import PLAIN_SGD, assert_same_run, read_metrics, run


def test_sigterm_to_one_rank_saves_on_all_and_the_run_goes_on(tmp_path, model_pair):
    keys = PLAIN_SGD | model_pair() | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(24))}
    keys |= {"use_cpu": True, "save_strategy": "steps", "max_steps": 10**6, "output_dir": str(tmp_path / "stopped")}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys | {"backend": "fsdp2"}))
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    ranks = [
        start([sys.executable, "-m", "dist_pref", "train", file], **group, RANK=rank, LOCAL_RANK=rank)
        for rank in range(2)
    ]
    metrics, deadline = tmp_path / "stopped/metrics.jsonl", time.monotonic() + 300
    while not (metrics.exists() and metrics.stat().st_size) and ranks[0].poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    ranks[1].send_signal(signal.SIGTERM)
    results = [finish(rank, timeout=120) for rank in ranks]
    assert [result.returncode for result in results] == [143, 143], results[0].stderr
    step = read_metrics(metrics.parent)[-1]["step"]
    assert [folder.name for folder in metrics.parent.glob("checkpoint-*")] == [f"checkpoint-{step}"]

    keys |= {"max_steps": step + 2, "per_device_train_batch_size": 6}
    resumed = dist_pref.Config(**keys, resume_from_checkpoint=True)
    unbroken = dist_pref.Config(**keys | {"output_dir": str(tmp_path / "unbroken")})
    for config in (resumed, unbroken):
        dist_pref.train(config)
    assert_same_run(resumed, unbroken, 1e-4)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("backend, by_torchrun", [("fsdp2", True), ("zero3", False)])
def test_a_killed_run_ends_as_the_unbroken_one(tmp_path, backend, by_torchrun):
    kills.assert_survives(tmp_path, backend, 2, by_torchrun)


def test_running_out_of_memory_names_the_settings_that_are_left(tmp_path, policy):
    def overflow(module, *_):
        if torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")

    with (
        torch.nn.modules.module.register_module_forward_hook(overflow),
        pytest.raises(torch.OutOfMemoryError) as caught,
    ):
        run(tmp_path, tiny.random_rows(3), **policy, use_peft=True)
    (note,) = caught.value.__notes__
    assert "a lower per_device_train_batch_size" in note
    assert "use_peft" not in note and "precompute_ref_log_probs" not in note
    assert not list(Path(tmp_path, "out").glob("*.safetensors"))
