"""The planner's prediction of memory, against a real GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks.common import save_random_model
from dist_pref.training.loop import Hook
from tests import tiny
from tests.parity import run

pytestmark = pytest.mark.gpu
SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}
SHAPE |= {"num_key_value_heads": 8, "max_position_embeddings": 8192}
LORA = {"dtype": "bfloat16", "use_peft": True, "lora_target_modules": "all-linear"}


def micro_batches_within(gib, folder, keys):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train_within, gib, folder, keys).result()


def train_within(gib, folder, keys):
    """Returns the micro-batches of all the steps. It runs in a process of its own, since it caps torch's memory."""
    torch.cuda.set_per_process_memory_fraction(gib * 2**30 / torch.cuda.get_device_properties().total_memory)
    lengths = np.random.default_rng(0).lognormal(np.log(250), 1.1, (6 * 32, 3)).clip(1, 2500).astype(int)
    columns = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [{name: [3 + side] * row[side] for side, name in enumerate(columns)} for row in lengths.tolist()]
    forwards = []

    class Count(Hook):
        def start(self, state):
            if keys.get("backend") == "fsdp2":  # it keeps weights gathered where it sees room
                assert state.backend._capacity == pytest.approx(gib * 2**30)
            embedding = state.models.policy.model.get_input_embeddings()
            embedding.register_forward_hook(lambda *_: forwards.extend([1] * torch.is_grad_enabled()))

    keys = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 32, "plan_steps": True} | keys
    run(folder, rows, "cuda", [Count()], **keys, bf16=True, optim="adamw", learning_rate=1e-6)
    return len(forwards)


@pytest.mark.parametrize(
    "gib, keys",
    [
        (4, {}),
        (3, {"dtype": "bfloat16", "backend": "fsdp2"}),
        (2, LORA),
        (6, {"gradient_checkpointing": False}),
        (6, {"gradient_checkpointing": False, "per_device_train_batch_size": 32, "gradient_accumulation_steps": 1}),
    ],
    ids=["float32", "fsdp2", "lora", "no-checkpointing", "a-recipe-that-does-not-fit"],
)
def test_merging_stays_within_a_small_gpu(tmp_path, gib, keys):
    keys = keys | {"model_name_or_path": tiny.save_model(tmp_path / "model", **SHAPE)}
    assert 6 < micro_batches_within(gib, tmp_path, keys) < 3 * 32


@pytest.mark.parametrize("is_precomputed", [False, True], ids=["no-named-reference", "precomputed-reference"])
def test_merging_stays_within_a_gpu_that_frozen_weights_half_fill(tmp_path, is_precomputed):
    """A model's weights take 6 GiB, and its head has a real vocabulary."""
    save_random_model("3b", tiny.make_tokenizer(), model := tmp_path / "model")
    reference = {"ref_model_name_or_path": str(model), "precompute_ref_log_probs": True} if is_precomputed else {}
    assert 6 < micro_batches_within(13, tmp_path, LORA | reference | {"model_name_or_path": str(model)}) < 4 * 32
