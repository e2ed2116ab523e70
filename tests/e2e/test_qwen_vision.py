"""The fast path for images. test_vision.py compares each family's full fine-tune with the oracle."""

import threading
import weakref
from collections import Counter

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from dist_pref.data import dataset
from dist_pref.data.batch.ahead import AHEAD
from dist_pref.kernels.attention.spans import Spans
from dist_pref.models.fuse.narrow_copy import why_layers_unfused
from dist_pref.training.loop import Hook
from tests import oracle
from tests.parity import DEVICES, assert_equals_oracle, assert_same_run, run
from tests.tiny_vision import as_conversation, rows_with_images

COUNTS = [1, 0, 2, 1]


@pytest.fixture
def towers_run(monkeypatch):
    """A hook that counts the calls of our attention over images in the steps."""

    class Counting(Hook, Counter):
        def start(self, state):
            attend = Spans.attend
            monkeypatch.setattr(Spans, "attend", lambda *args: self.update(["calls"]) or attend(*args))

    return Counting()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kind, targets, passes",
    [("qwen3_vl", ["q_proj"], 1), ("qwen2_5_vl", ["q_proj", "qkv"], 3), ("qwen3_5", ["v_proj", "linear_fc2"], 3)],
)
def test_only_an_unadapted_tower_runs_once(tmp_path, model_pair, log, towers_run, kind, targets, passes, device):
    """With an adapter, the tower runs for the reference, for the policy, and, if it keeps nothing, in backward."""
    rows, path = rows_with_images(tmp_path, COUNTS), model_pair(kind)["model_name_or_path"]
    keys = {"model_name_or_path": path, "use_peft": True, "lora_target_modules": targets, "learning_rate": 0.1}
    config = run(tmp_path, list(map(as_conversation, rows)), device, [towers_run], **keys, layer_memory_gib=0)
    assert "Layout: shared_prompt" in log.text and "Layers: 2 of 4 fused" in log.text
    assert towers_run["calls"] == 2 * 2 * passes  # two steps and two blocks
    tolerance = 1e-4 if device == "cpu" else 5e-3  # on a GPU, the oracle's convolution rounds its inputs to 10 bits
    assert_equals_oracle(config, [oracle.with_images(path, row) for row in rows], device, tolerance)


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe"])
def test_language_layers_with_a_real_models_heads_are_fused(kind):
    text = {"num_hidden_layers": 1, "hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, text_config=text))
    assert why_layers_unfused(model, model.model.language_model.layers) == [None]


def test_images_are_read_by_other_threads_a_little_ahead(tmp_path, model_pair, monkeypatch):
    rows, read, is_read = rows_with_images(tmp_path, [1] * 8), [], threading.Condition()
    read_images = dataset.read_images

    def noting(*arguments):
        with is_read:
            read.append(threading.current_thread())
            is_read.notify()
        return read_images(*arguments)

    class Watch(Hook):
        def start(self, state):
            monkeypatch.setattr(dataset, "read_images", noting)

        def before_step(self, state, step):
            if step == 2:  # all the first step's images, and only the second step's first
                with is_read:
                    assert is_read.wait_for(lambda: len(read) >= 4 + AHEAD, 60) and len(read) == 4 + AHEAD

    keys = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "loss_type": "simpo"}
    run(tmp_path, rows, hooks=[Watch()], model_name_or_path=model_pair("qwen3_vl")["model_name_or_path"], **keys)
    assert len(read) == 8 and threading.main_thread() not in read


def test_a_pass_that_is_made_early_does_not_hold_the_freed_reference(tmp_path, model_pair):
    is_held = []

    class Watch(Hook):
        needs_models = True

        def start(self, state):
            self.weight = weakref.ref(state.models.reference.scorer.model.get_input_embeddings().weight)

        def run(self, state):
            if state.models.reference.scorer is None:
                is_held.append(self.weight() is not None)

    run(tmp_path, rows_with_images(tmp_path, [1] * 3), hooks=[Watch()], **model_pair("qwen3_vl"), num_train_epochs=3)
    assert is_held and not any(is_held)


def test_a_stream_with_images_resumes(tmp_path, model_pair):
    """The checkpoint is saved when the next step's rows have already been taken from the stream."""
    keys = model_pair("qwen3_vl") | {"streaming": True, "streaming_buffer_size": 3, "max_steps": 5, "save_steps": 2}
    keys |= {"per_device_train_batch_size": 1, "save_strategy": "steps", "num_train_epochs": 3}
    unbroken = run(tmp_path, rows := rows_with_images(tmp_path, [1, 0, 1, 2, 1]), **keys)
    again = {"resume_from_checkpoint": str(tmp_path / "out/checkpoint-2"), "output_dir": str(tmp_path / "again")}
    assert_same_run(run(tmp_path, rows, **keys, **again), unbroken)
