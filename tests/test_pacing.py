"""What keeps the GPU fed changes no result: beginning a step early, filling rows, and sparing the collector."""

import gc
import signal
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from dist_pref import host
from dist_pref.data.batch import device_batch as shares
from dist_pref.models.score import scorer as scoring
from dist_pref.training import loader as feeds
from dist_pref.training import loop as steps
from dist_pref.training import train as loop
from dist_pref.training.output import reporting
from tests import faults, oracle, tiny
from tests.parity import DEVICES, assert_equals_oracle, assert_same_metrics, read_metrics, run

ROWS = tiny.random_rows(12)
LONG_PROMPT = [*range(100)] * 2


@pytest.fixture
def events(monkeypatch):
    """In order: the tokens of each row that is scored without gradients, `policy`, and `logged`."""
    seen, score, write = [], scoring.score, reporting.Reporter.write

    def noting(model, traits, batch, *others):
        seen.append("policy" if torch.is_grad_enabled() else batch.positions)
        return score(model, traits, batch, *others)

    monkeypatch.setattr(scoring, "score", noting)
    monkeypatch.setattr(reporting.Reporter, "write", lambda *args: seen.append("logged") or write(*args))
    return seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "keys",
    [{"sync_ref_model": True, "ref_model_sync_steps": 2}, {"save_strategy": "steps", "save_steps": 2}],
    ids=["sync", "save"],
)
def test_the_next_reference_is_queued_first_unless_the_models_are_needed(tmp_path, model_pair, events, keys, device):
    config = run(tmp_path, ROWS, device, **model_pair(), **keys)
    two_steps = ["reference", "policy", "reference", "logged", "policy", "logged"]
    assert [event if isinstance(event, str) else "reference" for event in events] == 2 * two_steps
    assert_equals_oracle(config, ROWS, device)


def test_evaluation_sees_the_step_that_it_is_logged_at(tmp_path, model_pair):
    held_out = {"eval_dataset_name": tiny.write_rows(tmp_path / "eval.jsonl", ROWS[:2]), "eval_steps": 2}
    config = run(tmp_path, ROWS, **model_pair(), **held_out)
    early = run(tmp_path, ROWS, **model_pair(), max_steps=2, output_dir=str(tmp_path / "early"))
    _, want = oracle.score(oracle.load(early.output_dir), oracle.load(config.ref_model_name_or_path), ROWS[:2])
    assert_same_metrics(read_metrics(config.output_dir)[1], want, prefix="eval_")


@pytest.fixture
def before_third_step(monkeypatch):
    """Sets what happens when the third step's pairs are asked for."""

    def arrange(action):
        def feed(*args):
            for number, step in enumerate(real(*args), start=1):
                if number == 3:
                    action()
                yield step

        real = feeds.CachedLoader.steps
        monkeypatch.setattr(feeds.CachedLoader, "steps", feed)

    return arrange


def test_a_step_is_logged_though_the_next_cannot_begin(tmp_path, policy, before_third_step):
    before_third_step(lambda: (tmp_path / "gone").read_text())
    with pytest.raises(FileNotFoundError):
        run(tmp_path, ROWS, **policy)
    assert [line["step"] for line in read_metrics(tmp_path / "out")] == [1, 2]


def test_sigterm_saves_without_waiting_for_the_next_step(tmp_path, policy, before_third_step):
    before_third_step(lambda: (tmp_path / "gone").read_text())
    with faults.before_step(2, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(SystemExit, match="143"):
        run(tmp_path, ROWS, **policy, save_strategy="steps")
    assert [folder.name for folder in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-2"]


def test_a_steps_time_has_its_waits_for_the_device_but_not_for_data(tmp_path, policy, before_third_step, monkeypatch):
    """In a process group of NCCL alone, asking whether to stop waits for the GPU."""
    now, polls = [0], iter([1000])

    def is_asked_to_stop():
        now[0] += next(polls, 0)
        return False

    monkeypatch.setattr(steps, "time", SimpleNamespace(perf_counter=lambda: now.append(1) or sum(now)))
    monkeypatch.setattr(loop, "deferring_signals", lambda world: nullcontext(is_asked_to_stop))
    before_third_step(lambda: now.append(5000))
    assert 1000 < read_metrics(run(tmp_path, ROWS, **policy).output_dir)[-1]["train_runtime"] < 2000


def test_no_batch_waits_for_the_collector(tmp_path, policy, monkeypatch):
    alive, counts, make = weakref.WeakSet(), [], shares.DeviceBatch

    def counting(*args):
        counts.append(len(alive))
        alive.add(batch := make(*args))
        return batch

    monkeypatch.setattr(shares, "DeviceBatch", counting)
    gc.disable()
    try:
        run(tmp_path, ROWS, **policy)
    finally:
        gc.enable()
    assert counts == [0] * 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kind, keys, rows_run",
    [
        ("llama", {}, [256, 320, 256]),
        ("llama", {"precompute_ref_log_probs": True, "loss_type": ["aot", "sft"]}, [256, 320, 256]),
        ("mixtral", {}, [256, 320, 256]),
        ("llama", {"max_tokens_per_batch": 256}, [253, 254, 256]),
    ],
)
def test_rows_are_filled_up_to_a_few_lengths(tmp_path, model_pair, events, monkeypatch, kind, keys, rows_run, device):
    """A filler has at least three tokens."""
    monkeypatch.setattr(shares, "_plans_each_shape", lambda device: True)
    long = [{"prompt_ids": LONG_PROMPT, "chosen_ids": [5] * chosen, "rejected_ids": [6, 7]} for chosen in (45, 46, 48)]
    short = {"prompt_ids": [3, 4], "chosen_ids": [8], "rejected_ids": [9, 10, 11]}
    rows = [row for pair in long for row in (short, pair)]
    config = run(tmp_path, rows, device, **model_pair(kind), **keys, per_device_train_batch_size=2, learning_rate=0.002)
    assert [event for event in events if isinstance(event, int)][-3:] == rows_run
    assert_equals_oracle(config, rows, device)


def test_the_collector_gets_its_objects_back():
    with pytest.raises(ArithmeticError), host.frozen_gc(torch.device("cuda")):
        frozen = gc.get_freeze_count()
        raise ArithmeticError
    assert gc.get_freeze_count() < frozen / 100
