"""Nothing that follows a step costs that step: not an evaluation, a log, a signal or the disk."""

import errno
import io
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from accelerate.tracking import TensorBoardTracker

import dist_pref
from dist_pref.training.output import summary
from dist_pref.training.reference.reference import Reference
from tests import faults, kills, oracle, tiny
from tests.faults import InStep
from tests.launching import ROOT, finish, fork
from tests.parity import PLAIN_SGD, read_metrics, run

ROWS = tiny.random_rows(12)
SAVING = {"optim": "adamw", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 2}
RESUMING = SAVING | {"resume_from_checkpoint": True}


@pytest.fixture(autouse=True)
def signals_as_in_a_terminal():
    """A shell's background job starts with SIGINT ignored, and one under nohup with SIGHUP."""
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def evaluated(tmp_path, policy):
    """Each evaluation has three micro-batches."""
    held_out = tiny.write_rows(tmp_path / "eval.jsonl", tiny.random_rows(3, seed=1))
    return policy | {"eval_dataset_name": held_out, "per_device_eval_batch_size": 1}


def fail(*_, **__):
    raise ArithmeticError("a fault of mine")


def folders(output_dir):
    return sorted(folder.name for folder in Path(output_dir).iterdir() if folder.is_dir())


def assert_same_weights(folder, expected):
    torch.testing.assert_close(oracle.load(folder).state_dict(), oracle.load(expected).state_dict(), rtol=0, atol=0)


def assert_same_result(folder, expected):
    def lines(output_dir):
        return [
            [(key, value) for key, value in line.items() if not key.endswith(("runtime", "per_second"))]
            for line in read_metrics(output_dir)
        ]

    assert lines(folder) == lines(expected)
    assert_same_weights(folder, expected)


@pytest.mark.parametrize(
    "eval_steps, micro_batch, saved",
    [(1, 4, [2]), (2, 4, [2, 4]), (3, 1, [2, 3])],
    ids=["at a save", "after the last step", "the first, between saves"],
)
def test_a_failed_evaluation_costs_no_step_and_no_line(tmp_path, evaluated, eval_steps, micro_batch, saved):
    keys = evaluated | RESUMING | {"eval_steps": eval_steps, "logging_steps": 4}
    unbroken = run(tmp_path, ROWS, **keys, output_dir=str(tmp_path / "unbroken")).output_dir
    assert folders(unbroken) == ["checkpoint-2", "checkpoint-4"]
    with faults.in_evaluation(micro_batch, fail), pytest.raises(ArithmeticError):
        run(tmp_path, ROWS, **keys)
    assert folders(tmp_path / "out") == [f"checkpoint-{step}" for step in saved]
    assert_same_result(run(tmp_path, ROWS, **keys).output_dir, unbroken)


@pytest.mark.parametrize("strategy, saved", [("steps", "checkpoint-2"), ("no", "model-at-step-2")])
def test_a_later_evaluations_failure_between_saves_costs_no_step(tmp_path, evaluated, strategy, saved):
    unbroken = run(tmp_path, ROWS, **evaluated, max_steps=2, output_dir=str(tmp_path / "unbroken")).output_dir
    keys = evaluated | {"eval_steps": 1, "save_strategy": strategy}
    with faults.in_evaluation(4, fail), pytest.raises(ArithmeticError):
        run(tmp_path, ROWS, **keys)
    assert folders(tmp_path / "out") == [saved]
    if strategy == "steps":
        run(tmp_path, ROWS, **keys, resume_from_checkpoint=True, max_steps=2)
    assert_same_weights(tmp_path / "out" / (saved if strategy == "no" else ""), unbroken)


def test_a_resume_keeps_the_evaluation_that_followed_its_checkpoint(tmp_path, evaluated):
    (line,) = read_metrics(run(tmp_path, ROWS, **evaluated, **RESUMING, logging_steps=9, max_steps=2).output_dir)
    with faults.in_evaluation(None, fail) as seen:
        lines = read_metrics(run(tmp_path, ROWS, **evaluated, **RESUMING, logging_steps=9).output_dir)
    assert len(seen) == 3 and lines[0] == line and [line["step"] for line in lines] == [2, 4]


def test_the_model_outlives_its_evaluation_its_tracker_and_its_curves(tmp_path, evaluated, monkeypatch, log):
    unbroken = run(tmp_path, ROWS, **evaluated, output_dir=str(tmp_path / "unbroken")).output_dir
    with faults.in_evaluation(1, fail), pytest.raises(ArithmeticError):
        run(tmp_path, ROWS, **evaluated)
    assert_same_weights(tmp_path / "out", unbroken)

    monkeypatch.setattr(TensorBoardTracker, "log", fail)
    monkeypatch.setattr(TensorBoardTracker, "store_init_configuration", fail)
    monkeypatch.setattr(summary, "_draw_curves", fail)
    config = run(tmp_path, ROWS, **evaluated, report_to="tensorboard", output_dir=str(tmp_path / "tracked"))
    assert_same_result(config.output_dir, unbroken)
    assert log.text.count("tensorboard has failed") == 1 and "its curves and card are not" in log.text


def test_ctrl_c_ends_an_evaluation_and_reaches_the_caller_once_saved(tmp_path, evaluated):
    keys = evaluated | RESUMING | {"eval_steps": 1, "save_steps": 4, "eval_on_start": True}
    with faults.in_evaluation(7, lambda: signal.raise_signal(signal.SIGINT)) as seen, pytest.raises(KeyboardInterrupt):
        run(tmp_path, ROWS, **keys)
    assert len(seen) == 7 and folders(tmp_path / "out") == ["checkpoint-2"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and signal.set_wakeup_fd(-1) == -1
    unbroken = run(tmp_path, ROWS, **keys, output_dir=str(tmp_path / "unbroken"))
    assert_same_result(run(tmp_path, ROWS, **keys).output_dir, unbroken.output_dir)


def test_one_ctrl_c_that_comes_twice_still_saves(tmp_path, policy):
    def as_under_a_launcher():
        for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(number)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, ROWS, hooks=[InStep(3, as_under_a_launcher)], **policy, save_strategy="steps")
    assert folders(tmp_path / "out") == ["checkpoint-3"]


def test_under_nohup_a_hangup_changes_nothing(tmp_path, policy):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = run(tmp_path, ROWS, hooks=[InStep(2, lambda: signal.raise_signal(signal.SIGHUP))], **policy)
    assert len(read_metrics(config.output_dir)) == 4


def write_config(folder, **keys):
    keys |= {"dataset_name": tiny.write_rows(folder / "rows.jsonl", tiny.random_rows(200)), "use_cpu": True}
    keys |= {"save_strategy": "steps", "save_steps": 10**5, "max_steps": 10**5, "num_train_epochs": 3}
    (folder / "run.yaml").write_text(yaml.safe_dump(PLAIN_SGD | keys | {"output_dir": "out", "learning_rate": 1e-5}))


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.second_tier
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_to_the_whole_pipeline_saves_though_it_kills_tee(tmp_path, policy, number):
    write_config(tmp_path, **policy, streaming=True, streaming_buffer_size=12, disable_tqdm=False)
    tee = subprocess.Popen(["tee", tmp_path / "log"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)
    with tee.stdin:
        process = subprocess.Popen(
            [sys.executable, "-m", "dist_pref", "train", "run.yaml"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""},
            stdout=tee.stdin,
            stderr=tee.stdin,
            process_group=tee.pid,
        )
    try:
        metrics = tmp_path / "out/metrics.jsonl"
        wait_until(lambda: metrics.exists() and metrics.stat().st_size, process)
        os.killpg(tee.pid, number)
        assert (tee.wait(60), process.wait(120)) == (-number, 128 + number), (tmp_path / "log").read_text()
    finally:
        process.kill()
    assert folders(tmp_path / "out") == [f"checkpoint-{read_metrics(tmp_path / 'out')[-1]['step']}"]


def test_a_second_ctrl_c_interrupts_one_process(tmp_path, policy):
    def press_twice():
        signal.raise_signal(signal.SIGINT)
        time.sleep(2.5)
        reached.append("the second")
        signal.raise_signal(signal.SIGINT)
        time.sleep(60)

    reached = []
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, ROWS, hooks=[InStep(2, press_twice)], **policy, save_strategy="steps")
    assert reached and folders(tmp_path / "out") == []


def test_from_python_no_write_to_a_log_ends_a_run(tmp_path, evaluated, monkeypatch):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    def take_the_metrics_file():
        print("a line of the user's")
        metrics.unlink()
        metrics.mkdir()

    metrics = tmp_path / "out/metrics.jsonl"
    monkeypatch.setattr(sys, "stdout", Full())
    monkeypatch.setattr(sys, "stderr", Full())
    hooks = [InStep(2, take_the_metrics_file), InStep(4, metrics.rmdir)]
    config = run(tmp_path, ROWS, hooks=hooks, **evaluated, disable_tqdm=False)
    assert [line["step"] for line in read_metrics(config.output_dir)] == [1, 2, 3, 4]
    assert dist_pref.evaluate(config)["eval_loss"] > 0 and isinstance(sys.stderr, Full)


@pytest.mark.parametrize("max_steps", [2, 4], ids=["the last", "an earlier one"])
def test_the_model_is_saved_where_a_checkpoint_does_not_fit(tmp_path, policy, max_steps):
    expected = run(tmp_path, ROWS, **policy, **SAVING, max_steps=2, output_dir=str(tmp_path / "expected"))
    keys = expected.model_dump() | {"output_dir": str(tmp_path / "out"), "max_steps": max_steps}
    room = 2 * (tmp_path / "expected/model.safetensors").stat().st_size
    if max_steps == 2:
        faults.train_on_a_small_disk(room, from_step=1, **keys)
        assert folders(tmp_path / "out") == []
        assert_same_result(tmp_path / "out", expected.output_dir)
    else:
        with pytest.raises(dist_pref.UsageError, match=r"File too large.*The model as of step 2 is in"):
            faults.train_on_a_small_disk(room, from_step=1, **keys | {"host_memory_gib": room / 2**30})
        assert folders(tmp_path / "out") == ["model-at-step-2"] and not list(tmp_path.glob("out/*.safetensors"))
        assert_same_weights(tmp_path / "out/model-at-step-2", expected.output_dir)


def test_a_checkpoint_that_fails_in_the_background_is_written_again(tmp_path, policy, monkeypatch, log):
    def fail_once(*_, **__):
        monkeypatch.setattr(dcp, "save", save)
        raise OSError(errno.ENOSPC, "No space left on device")

    save = dcp.save
    monkeypatch.setattr(dcp, "save", fail_once)
    run(
        tmp_path,
        ROWS,
        hooks=[InStep(4, faults.wait_for_checkpoints)],
        **policy | SAVING | {"save_steps": 3, "max_steps": 6},
    )
    assert "failed in the background" in log.text and folders(tmp_path / "out") == ["checkpoint-4", "checkpoint-6"]


@pytest.mark.parametrize(
    "before, keys, models",
    [
        (None, {"save_strategy": "no", "save_dtype": "bfloat16"}, 0.5),
        (None, {"save_steps": 3}, 3 + 3 + 1),
        (None, {"save_steps": 1, "save_total_limit": 2}, 3 + 3 + 3),
        (None, {"optim": "sgd", "save_steps": 4, "sync_ref_model": True}, 1 + 1 + 1),
        ({"max_steps": 2}, {"save_total_limit": 1, "resume_from_checkpoint": True}, 3),
    ],
)
def test_a_disk_that_is_too_small_is_refused_at_the_start(tmp_path, policy, monkeypatch, before, keys, models):
    """`models` is the most that the run adds to the disk at one time, in float32 models."""
    keys = {"optim": "adamw"} | keys if "save_strategy" in keys else SAVING | keys
    if before:
        run(tmp_path, ROWS, **policy, **SAVING | before)
    needed = models * sum(weight.nbytes for weight in oracle.load(policy["model_name_or_path"]).parameters())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=needed - 1))
    hooks = [InStep(3 if before else 1, fail)]
    with pytest.raises(dist_pref.UsageError, match="the run needs at least"):
        run(tmp_path, ROWS, hooks=hooks, **policy, **keys)
    needed += 1
    with pytest.raises(ArithmeticError):
        run(tmp_path, ROWS, hooks=hooks, **policy, **keys)


def test_the_caches_folders_are_checked_before_any_work(tmp_path, policy, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", fail)
    with pytest.raises(dist_pref.UsageError, match="Set ref_cache_dir"):
        run(tmp_path, ROWS, **policy, precompute_ref_log_probs=True, ref_cache_dir=str(tmp_path / "file/cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "file")
    monkeypatch.setattr("dist_pref.data.tokenize.rows.RowReader.read", fail)
    with pytest.raises(dist_pref.UsageError, match="point HF_DATASETS_CACHE elsewhere"):
        run(tmp_path, ROWS, **policy)
    assert not (tmp_path / "out").exists()


def test_scores_that_cannot_be_cached_still_serve(tmp_path, policy, monkeypatch):
    score = Reference._score_all
    monkeypatch.setattr(Reference, "_score_all", lambda *args: cache.rmdir() or cache.touch() or score(*args))
    cache = tmp_path / "cache"
    cache.mkdir()
    config = run(tmp_path, ROWS, **policy, precompute_ref_log_probs=True, ref_cache_dir=str(cache))
    assert len(read_metrics(config.output_dir)) == 4


@pytest.mark.second_tier
def test_a_killed_streams_helpers_end_with_it_so_that_it_can_resume(tmp_path, policy):
    keys = PLAIN_SGD | policy | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(20000))}
    keys |= {"use_cpu": True, "streaming": True, "streaming_buffer_size": 3000, "dataset_num_proc": 2}
    keys |= {"num_train_epochs": 3, "save_strategy": "steps", "save_steps": 2, "output_dir": str(tmp_path / "out")}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys | {"max_steps": 10**6, "save_total_limit": 99}))
    process = fork(["-m", "dist_pref", "train", file])
    kills.wait_for_change(tmp_path / "out/checkpoint-[0-9]*", process)
    helpers, deadline = psutil.Process(process.pid).children(), time.monotonic() + 60
    process.kill()
    assert finish(process).returncode and len(helpers) == 2
    for helper in helpers:
        with suppress(psutil.NoSuchProcess):
            # A zombie's files stay open until its last thread has ended.
            while (helper.status(), helper.num_threads()) != (psutil.STATUS_ZOMBIE, 1) and time.monotonic() < deadline:
                time.sleep(0.1)
    steps = len((tmp_path / "out/metrics.jsonl").read_text().splitlines()) + 2
    dist_pref.train(dist_pref.Config(**keys, max_steps=steps, resume_from_checkpoint=True))
    assert [line["step"] for line in read_metrics(tmp_path / "out")] == list(range(1, steps + 1))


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


def test_a_full_disk_outside_a_checkpoint_is_named(tmp_path, policy):
    first = run(tmp_path, tiny.random_rows(3), **policy)
    weights = (tmp_path / "out/model.safetensors").read_bytes()
    keys = first.model_dump() | {"overwrite_output_dir": True, "learning_rate": 0.5}
    with pytest.raises(dist_pref.UsageError, match=r"Cannot write to .*out, where .* MiB are free.*File too large"):
        faults.train_on_a_small_disk(from_step=1, **keys)
    assert (tmp_path / "out/model.safetensors").read_bytes() == weights and not list(tmp_path.glob("out/.*"))
