"""The ranks meet on the host once a step, and what they have to agree on still takes effect in time."""

import os
import signal
import threading
from contextlib import ExitStack
from unittest import mock

import pytest
from transformers import TrainerCallback

import dist_pref
from dist_pref.training import loader
from dist_pref.training.checkpoint import writer
from dist_pref.training.loop import Hook
from tests import tiny
from tests.distributed.jobs.collectives import Collectives
from tests.distributed.test_ranks_agree import train  # noqa: F401  (a fixture)
from tests.faults import InStep
from tests.parity import assert_equals_oracle, assert_same_run, read_metrics

ROWS = tiny.random_rows(36)
# Six steps.
KEYS = {"rows": ROWS, "gradient_accumulation_steps": 3}


def train_counting_meetings(**keys):
    """Counts them in steps 5 and 6, while a callback listens and step 4's checkpoint is still being written.

    On the CPU every collective is gloo's. The meetings are those of integers, which also carry pickled objects.
    """
    collectives, may_publish, publish = Collectives(), threading.Event(), writer.publish

    def publish_late(*args):
        may_publish.wait(100)
        publish(*args)

    class Listen(Hook):
        def before_step(self, state, step):
            if step == 5:
                stack.enter_context(collectives)
            elif step == 7:
                stack.close()
                may_publish.set()

    with ExitStack() as stack, mock.patch.object(writer, "publish", publish_late):
        dist_pref.train(dist_pref.Config(**keys), [Listen()], callbacks=[TrainerCallback()])
    return {"meetings": [call for call in collectives.calls if "torch.int" in call or "torch.uint" in call]}


@pytest.mark.parametrize("backend, meetings", [("ddp", 1), ("fsdp2", 1), ("zero3", 2)])
def test_an_ordinary_step_has_one_meeting(train, backend, meetings):  # noqa: F811
    """Under ZeRO, the ranks also compare the order of their gradients, which cannot wait until after the update."""
    saving = {"save_strategy": "steps", "save_steps": 4, "max_steps": 7}
    _, ranks = train(f"{__name__}:train_counting_meetings", **KEYS, **saving, backend=backend)
    assert [len(rank["meetings"]) for rank in ranks] == [2 * meetings] * 2, ranks[0]["meetings"]


def train_with_a_signal(**keys):
    """Rank 0 gets it in step 2.

    A stream fails when it is asked for its second window, as when the signal has also killed its workers.
    """

    def send():
        if os.environ["RANK"] == "0":
            signal.raise_signal(signal.SIGTERM)

    def first_window(*args):
        stream = windows(*args)
        yield next(stream)
        raise BrokenPipeError

    windows = loader.StreamLoader._windows
    with mock.patch.object(loader.StreamLoader, "_windows", first_window), pytest.raises(SystemExit, match="143"):
        dist_pref.train(dist_pref.Config(**keys), [InStep(2, send)])
    return {}


@pytest.mark.parametrize("keys", [{}, {"streaming": True, "streaming_buffer_size": 12}], ids=["cached", "streamed"])
def test_a_signal_to_one_rank_ends_the_run_after_that_step(tmp_path, train, keys):  # noqa: F811
    keys = KEYS | keys | {"backend": "fsdp2", "save_strategy": "steps", "save_steps": 100, "max_steps": 4}
    config, _ = train(f"{__name__}:train_with_a_signal", **keys)
    assert [folder.name for folder in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-2"]
    assert [line["step"] for line in read_metrics(config.output_dir)] == [1, 2]
    resumed, _ = train(**keys, resume_from_checkpoint=True)
    assert_same_run(resumed, train(**keys, output_dir=str(tmp_path / "unbroken"))[0])


def train_with_a_hook_on_rank_1(needs_models, **keys):
    """Adds it after step 2. Returns the steps in which it has fired."""
    fired = set()

    class Watch(Hook):
        def run(self, state):
            if state.progress.step == 2 and state.backend.world.rank == 1:
                projection = state.models.policy.model.model.layers[0].self_attn.q_proj
                projection.register_forward_pre_hook(lambda *_: fired.add(state.progress.step + 1))

    Watch.needs_models = needs_models
    dist_pref.train(dist_pref.Config(**keys), [Watch()])
    return {"fired": sorted(fired)}


@pytest.mark.parametrize("needs_models", [False, True])
def test_a_module_hook_that_one_rank_adds_fires_from_the_next_step_on(train, needs_models):  # noqa: F811
    job = f"{__name__}:train_with_a_hook_on_rank_1"
    config, ranks = train(job, {"needs_models": needs_models}, **KEYS, backend="zero2")
    assert ranks[1]["fired"] == [3, 4, 5, 6] and all("module by module" in rank["log"] for rank in ranks)
    assert_equals_oracle(config, ROWS, ranks=2)
