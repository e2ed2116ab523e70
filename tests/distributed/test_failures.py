"""What a run does when it is told to stop, is killed, meets an error, or runs out of memory or disk."""

import json
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest
import yaml

import dist_pref
from tests import kills, tiny
from tests.e2e.test_lost_work import RESUMING, ROWS, assert_same_result, folders, write_config
from tests.launching import finish, fork, free_port, start_on_nodes, start_torchrun
from tests.parity import PLAIN_SGD, assert_same_run, read_metrics


@pytest.mark.parametrize("to_all", [False, True], ids=["one rank", "every process of a streamed run"])
def test_sigterm_saves_on_all_ranks_and_the_run_goes_on(tmp_path, model_pair, to_all):
    keys = PLAIN_SGD | model_pair() | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(24))}
    keys |= {"use_cpu": True, "save_strategy": "steps", "max_steps": 10**5, "output_dir": str(tmp_path / "stopped")}
    keys |= {"streaming": True, "streaming_buffer_size": 12, "num_train_epochs": 3} if to_all else {}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys | {"backend": "fsdp2"}))
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    ranks = [fork(["-m", "dist_pref", "train", file], **group, RANK=rank, LOCAL_RANK=rank) for rank in range(2)]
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


@pytest.mark.second_tier
@pytest.mark.parametrize("backend, by_torchrun", [("fsdp2", True), ("zero3", False)])
def test_a_killed_run_ends_as_the_unbroken_one(tmp_path, two_ranks, backend, by_torchrun):
    kills.assert_survives(tmp_path, backend, 1, two_ranks["cpu"], by_torchrun)


@pytest.mark.parametrize("is_killed", [False, True])
def test_torchrun_finds_an_error_file_whole_or_not_at_all(tmp_path, is_killed):
    code = "import json, os; from dist_pref.parallel.abort import aborting_all_on_error\n"
    code += "json.dump = lambda *_: os.kill(os.getpid(), 9)\n" * is_killed
    code += "with aborting_all_on_error(): 1 / 0"
    result = finish(fork(["-c", code], TORCHELASTIC_ERROR_FILE=(file := tmp_path / "error.json")))
    if is_killed:
        assert result.returncode == -9 and not file.exists()
    else:
        assert "ZeroDivisionError" in json.loads(file.read_text())["message"]["message"]


@pytest.mark.second_tier
def test_two_nodes_restart_though_their_launchers_count_restarts_apart(tmp_path, policy):
    keys = PLAIN_SGD | policy | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(24))}
    keys |= {"use_cpu": True, "loss_type": "tests.faults:kills_rank_1_once", "output_dir": "out", "ddp_timeout": 100}
    keys |= {"save_strategy": "steps", "save_steps": 2, "resume_from_checkpoint": True, "learning_rate": 1e-4}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    job = ["--nnodes", 2, "--max-restarts", 3, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    command = ["-m", "torch.distributed.run", *job, "--local-addr", "127.0.0.1", "-m", "dist_pref"]
    nodes = [finish(node, 300) for node in [fork([*command, "train", file], tmp_path) for _ in range(2)]]
    for node in nodes:
        assert not node.returncode and "dist-pref: error" not in node.stderr, node.stderr[-3000:]
    assert any("Resumed from" in node.stderr for node in nodes)
    assert [line["step"] for line in read_metrics(tmp_path / "out")] == [1, 2, 3, 4]


def test_an_error_on_one_rank_ends_both_nodes_with_its_message(tmp_path, policy):
    keys = PLAIN_SGD | policy | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(6))}
    keys |= {"use_cpu": True, "loss_type": "tests.faults:fails_on_rank_1", "output_dir": str(tmp_path / "out")}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    waiting, failing = map(finish, start_on_nodes([tmp_path] * 2, 2, "-m", "dist_pref", "train", file))
    for node in (waiting, failing):
        assert node.returncode and "dist-pref: error: On rank 1: ArithmeticError: a fault of mine" in node.stderr
    assert "in fails_on_rank_1" in failing.stderr and "in fails_on_rank_1" not in waiting.stderr


def test_under_torchrun_a_second_ctrl_c_stops_ranks_that_wait_in_a_collective(tmp_path, policy):
    write_config(tmp_path, **policy, loss_type="tests.faults:hangs_in_step_2")
    job = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    # torchrun does not get to kill them.
    command = ["-m", "torch.distributed.run", *job, "--shutdown-timeout", 3600, "-m", "dist_pref"]
    launcher = fork([*command, "train", "run.yaml"], tmp_path)
    kills.wait_for_change(tmp_path / "hanging", launcher)
    ranks = psutil.Process(launcher.pid).children()
    launcher.send_signal(signal.SIGINT)
    assert not psutil.wait_procs(ranks, timeout=4)[0]
    launcher.send_signal(signal.SIGINT)
    log = finish(launcher, 120).stderr
    assert "Press Ctrl-C again" in log and "forcefully" not in log and not any(rank.is_running() for rank in ranks)


def test_two_ranks_through_a_signal_a_full_disk_and_a_slow_one(tmp_path, policy):
    keys = PLAIN_SGD | policy | RESUMING | {"backend": "fsdp2", "use_cpu": True, "eval_steps": 1, "max_steps": 3}
    keys |= {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "output_dir": str(tmp_path / "out")}
    keys |= {"eval_dataset_name": keys["dataset_name"], "per_device_eval_batch_size": 2}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    launch = finish(start_torchrun(2, "-m", "tests.distributed.jobs.mishaps", tmp_path))
    assert launch.returncode == 0, launch.stderr[-3000:]
    for rank in range(2):
        results = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert results["signalled"] == [129, 2] and results["resumed"] == 3
        assert "No space left" in results["full"] and results["full"].endswith("model-at-step-1.")
    assert folders(tmp_path / "full") == ["model-at-step-1"]
    assert_same_result(tmp_path / "out", tmp_path / "unbroken")
