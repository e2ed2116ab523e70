"""What a run does when it is told to stop, is killed, meets an error, or runs out of memory or disk."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml

import dist_pref
from tests import faults, kills, tiny
from tests.launching import finish, free_port, on_nodes, start
from tests.parity import PLAIN_SGD, assert_same_run, read_metrics, run


@pytest.mark.parametrize("to_all", [False, True], ids=["one rank", "every process of a streamed run"])
def test_sigterm_saves_on_all_ranks_and_the_run_goes_on(tmp_path, model_pair, to_all):
    keys = PLAIN_SGD | model_pair() | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(24))}
    keys |= {"use_cpu": True, "save_strategy": "steps", "max_steps": 10**5, "output_dir": str(tmp_path / "stopped")}
    keys |= {"streaming": True, "streaming_buffer_size": 12, "num_train_epochs": 3} if to_all else {}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys | {"backend": "fsdp2"}))
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    ranks = [
        start([sys.executable, "-m", "dist_pref", "train", file], **group, RANK=rank, LOCAL_RANK=rank)
        for rank in range(2)
    ]
    metrics, deadline = tmp_path / "stopped/metrics.jsonl", time.monotonic() + 300
    while not (metrics.exists() and metrics.stat().st_size) and ranks[0].poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in [*ranks, *psutil.Process(ranks[0].pid).children()] if to_all else ranks[1:]:
        with suppress(ProcessLookupError):  # each epoch has a new tokenising process
            os.kill(process.pid, signal.SIGTERM)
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


def test_a_killed_streams_helpers_end_with_it_so_that_it_can_resume(tmp_path, policy):
    keys = PLAIN_SGD | policy | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(20000))}
    keys |= {"use_cpu": True, "streaming": True, "streaming_buffer_size": 3000, "dataset_num_proc": 2}
    keys |= {"num_train_epochs": 3, "save_strategy": "steps", "save_steps": 2, "output_dir": str(tmp_path / "out")}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys | {"max_steps": 10**6, "save_total_limit": 99}))
    process = start([sys.executable, "-m", "dist_pref", "train", file])
    kills.wait_for_change(tmp_path / "out/checkpoint-[0-9]*", process)
    helpers, deadline = psutil.Process(process.pid).children(), time.monotonic() + 60
    process.kill()
    assert finish(process).returncode and len(helpers) == 2
    for helper in helpers:
        with suppress(psutil.NoSuchProcess):
            while helper.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.1)
    steps = len((tmp_path / "out/metrics.jsonl").read_text().splitlines()) + 2
    dist_pref.train(dist_pref.Config(**keys, max_steps=steps, resume_from_checkpoint=True))
    assert [line["step"] for line in read_metrics(tmp_path / "out")] == list(range(1, steps + 1))


def test_two_nodes_restart_though_their_launchers_count_restarts_apart(tmp_path, policy):
    keys = PLAIN_SGD | policy | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(24))}
    keys |= {"use_cpu": True, "loss_type": "tests.faults:kills_rank_1_once", "output_dir": "out", "ddp_timeout": 100}
    keys |= {"save_strategy": "steps", "save_steps": 2, "resume_from_checkpoint": True, "learning_rate": 1e-4}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    job = ["--nnodes", 2, "--max-restarts", 3, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *job, "--local-addr", "127.0.0.1", "-m", "dist_pref"]
    nodes = [finish(node, 300) for node in [start([*command, "train", file], tmp_path) for _ in range(2)]]
    for node in nodes:
        assert not node.returncode and "dist-pref: error" not in node.stderr, node.stderr[-3000:]
    assert any("Resumed from" in node.stderr for node in nodes)
    assert [line["step"] for line in read_metrics(tmp_path / "out")] == [1, 2, 3, 4]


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


def test_an_error_on_one_rank_ends_both_nodes_with_its_message(tmp_path, policy):
    keys = PLAIN_SGD | policy | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(6))}
    keys |= {"use_cpu": True, "loss_type": "tests.faults:fails_on_rank_1", "output_dir": str(tmp_path / "out")}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    waiting, failing = on_nodes([tmp_path] * 2, 2, "-m", "dist_pref", "train", file)
    for node in (waiting, failing):
        assert node.returncode and "dist-pref: error: On rank 1: ArithmeticError: a fault of mine" in node.stderr
    assert "in fails_on_rank_1" in failing.stderr and "in fails_on_rank_1" not in waiting.stderr


def test_a_full_disk_outside_a_checkpoint_is_named(tmp_path, policy):
    first = run(tmp_path, tiny.random_rows(3), **policy)
    weights = (tmp_path / "out/model.safetensors").read_bytes()
    keys = first.model_dump() | {"overwrite_output_dir": True, "learning_rate": 0.5}
    with pytest.raises(dist_pref.UsageError, match=r"Cannot write to .*out, where .* MiB are free.*File too large"):
        faults.train_on_a_small_disk(from_step=1, **keys)
    assert (tmp_path / "out/model.safetensors").read_bytes() == weights and not list(tmp_path.glob("out/.*"))
