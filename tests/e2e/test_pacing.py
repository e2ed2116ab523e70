"""What keeps the GPU fed changes no result: beginning a step early, padding rows, and sparing the collector."""

import gc
import signal
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from dist_pref.common import host
from dist_pref.data.batch import device_batch
from dist_pref.training import loader, loop
from dist_pref.training.loop import Hook
from tests import oracle, tiny
from tests.faults import InStep
from tests.parity import DEVICES, assert_equals_oracle, assert_same_metrics, read_metrics, run

ROWS = tiny.random_rows(12)
LONG_PROMPT = [*range(100)] * 2


@pytest.fixture
def events():
    """A hook that lists, in order: each forward, with its tokens, and the end of each step."""

    def note(module, args):
        seen.append(("policy" if torch.is_grad_enabled() else "reference", args[0].numel()))

    class Events(Hook, list):
        def start(self, state):
            for scorer in state.models.scorers:
                scorer.model.get_input_embeddings().register_forward_pre_hook(note)

        def run(self, state):
            self.append(("logged", 0))

    seen = Events()
    return seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "keys",
    [{"sync_ref_model": True, "ref_model_sync_steps": 2}, {"save_strategy": "steps", "save_steps": 2}],
    ids=["sync", "save"],
)
def test_the_next_reference_is_queued_first_unless_the_models_are_needed(tmp_path, model_pair, events, keys, device):
    config = run(tmp_path, ROWS, device, **model_pair(), **keys, hooks=[events])
    two_steps = ["reference", "policy", "reference", "logged", "policy", "logged"]
    assert [name for name, _ in events] == 2 * two_steps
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

        real = loader.CachedLoader.steps
        monkeypatch.setattr(loader.CachedLoader, "steps", feed)

    return arrange


def test_a_step_is_logged_though_the_next_cannot_begin(tmp_path, policy, before_third_step):
    before_third_step(lambda: (tmp_path / "gone").read_text())
    with pytest.raises(FileNotFoundError):
        run(tmp_path, ROWS, **policy)
    assert [line["step"] for line in read_metrics(tmp_path / "out")] == [1, 2]


def test_sigterm_saves_without_waiting_for_the_next_step(tmp_path, policy, before_third_step):
    before_third_step(lambda: (tmp_path / "gone").read_text())
    with pytest.raises(SystemExit, match="143"):
        run(
            tmp_path,
            ROWS,
            hooks=[InStep(2, lambda: signal.raise_signal(signal.SIGTERM))],
            **policy,
            save_strategy="steps",
        )
    assert [folder.name for folder in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-2"]


@pytest.mark.parametrize("keys", [{}, {"save_strategy": "steps", "save_steps": 2}], ids=["overlapped", "after a save"])
def test_a_steps_time_has_its_waits_for_the_device_and_for_data(
    tmp_path, policy, before_third_step, monkeypatch, log, keys
):
    """In a process group of NCCL alone, asking whether to stop waits for the GPU."""
    now, polls = [0], iter([1000])

    def is_asked_to_stop():
        now[0] += next(polls, 0)
        return False

    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: now.append(1) or sum(now)))
    monkeypatch.setattr("dist_pref.training.train.deferring_signals", lambda world: nullcontext(is_asked_to_stop))
    before_third_step(lambda: now.append(5000))
    lines = read_metrics(run(tmp_path, ROWS, **policy, **keys).output_dir)
    assert 6000 < lines[-1]["train_runtime"] < 7000
    assert (
        min(line["tokens_per_second"] for line in lines) < sum(len(ids) for row in ROWS for ids in row.values()) / 5000
    )
    assert log.text.count("waited for data") == log.text.count("Step 3 waited for data") == 1


def test_no_batch_waits_for_the_collector(tmp_path, policy, monkeypatch):
    alive, counts, make = weakref.WeakSet(), [], device_batch.DeviceBatch

    def counting(*args):
        counts.append(len(alive))
        alive.add(batch := make(*args))
        return batch

    monkeypatch.setattr(device_batch, "DeviceBatch", counting)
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
        ("llama", {"max_tokens_per_batch": 256, "plan_steps": True}, [256, 254, 256]),
    ],
)
def test_rows_are_padded_to_a_few_lengths(tmp_path, model_pair, events, monkeypatch, kind, keys, rows_run, device):
    """The dummy pair has at least three tokens."""
    monkeypatch.setattr(device_batch, "_pads_rows", lambda device: True)
    long = [{"prompt_ids": LONG_PROMPT, "chosen_ids": [5] * chosen, "rejected_ids": [6, 7]} for chosen in (45, 46, 48)]
    short = {"prompt_ids": [3, 4], "chosen_ids": [8], "rejected_ids": [9, 10, 11]}
    rows = [row for pair in long for row in (short, pair)]
    config = run(
        tmp_path,
        rows,
        device,
        **model_pair(kind),
        **keys,
        per_device_train_batch_size=2,
        learning_rate=0.002,
        hooks=[events],
    )
    assert [tokens for name, tokens in events if name == "policy"] == rows_run
    assert_equals_oracle(config, rows, device)


@pytest.mark.parametrize("device", DEVICES)
def test_rows_of_short_sequences_are_padded_too(tmp_path, model_pair, events, monkeypatch, device):
    """No dummy is longer than a real sequence. Only the last row's are too short to make one from."""
    monkeypatch.setattr(device_batch, "_pads_rows", lambda device: True)
    lengths = [(2, 2, 1), (3, 4, 2), (20, 20, 22), (30, 25, 10), (2, 1, 1)]
    rows = [{"prompt_ids": [3] * a, "chosen_ids": [4] * b, "rejected_ids": [5] * c} for a, b, c in lengths]
    config = run(tmp_path, rows, device, [events], **model_pair(), per_device_train_batch_size=1, learning_rate=0.002)
    assert [tokens for name, tokens in events if name == "policy"] == [64, 64, 128, 128, 4]
    assert_equals_oracle(config, rows, device)


def test_the_collector_gets_its_objects_back():
    with pytest.raises(ArithmeticError), host.frozen_gc(torch.device("cuda")):
        frozen = gc.get_freeze_count()
        raise ArithmeticError
    assert gc.get_freeze_count() < frozen / 100
    gc.freeze()  # as conftest.py did, for the speed of later tests


def test_hooks_run_when_due_and_one_that_needs_the_models_holds_the_next_step_back(tmp_path, model_pair, events):
    class EveryThird(Hook):
        needs_models = True

        def due(self, state, step):
            return step % 3 == 0

        def run(self, state):
            events.append(("third", state.progress.step))

    run(tmp_path, ROWS, hooks=[events, EveryThird()], **model_pair())
    (place,) = (index for index, event in enumerate(events) if event[0] == "third")
    assert events[place] == ("third", 3) and [name for name, _ in events[:place]].count("reference") == 3


@pytest.mark.parametrize("is_long", [False, True])
def test_cudnn_plans_only_for_long_padded_rows(tmp_path, policy, monkeypatch, is_long):
    """It would stall for each batch of a new shape, and for each generated token. Recomputation must choose alike."""
    attend, seen = torch.nn.functional.scaled_dot_product_attention, set()

    def note(query, *args, **kwargs):
        seen.add(("token" if query.shape[2] == 1 else query.requires_grad, torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, *args, **kwargs)

    class Watch(Hook):
        def start(self, state):
            monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", note)

    monkeypatch.setattr("dist_pref.models.score.scorer.WORTH_PLANNING", 1 if is_long else 10**6)
    samples = {"eval_dataset_name": str(tmp_path / "rows.jsonl"), "num_eval_samples": 4, "eval_max_new_tokens": 3}
    run(tmp_path, ROWS, hooks=[Watch()], **policy, **samples, layout="padded", layer_memory_gib=0)
    # Without a gradient are the reference, the evaluation, and the prompt of a sample.
    assert seen == {(True, is_long), (False, is_long), (False, False), ("token", False)}
    assert torch.backends.cuda.cudnn_sdp_enabled()
