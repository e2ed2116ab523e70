"""The token budget's plan, and what offloading and tiling keep out of memory. test_backends.py has their updates."""

import numpy as np
import pytest
import torch

import dist_pref
from dist_pref.data.batch.plan import Batching
from tests import tiny
from tests.parity import assert_equals_oracle, run

ROWS = tiny.random_rows(6)


@pytest.mark.parametrize("layout", ["shared_prompt", "padded"])
@pytest.mark.parametrize("seed", range(5))
def test_a_plan_holds_each_pair_once_within_the_budget(seed, layout):
    rng = np.random.default_rng(seed)
    lengths, indices, ranks = rng.integers(1, 200, (90, 3)), rng.permutation(90)[:64], seed + 1

    def tokens(share):
        rows = [prompt + answer for prompt, *answers in lengths[share] for answer in answers]
        return lengths[share].sum() if layout == "shared_prompt" else len(rows) * max(rows, default=0)

    plan = Batching(64, 2000).plan(indices, lengths, ranks, [layout])
    loads = np.array([[tokens(share) for share in batch] for batch in plan])
    assert sorted(np.concatenate([share for batch in plan for share in batch])) == sorted(indices)
    assert loads.shape[1] == ranks and loads.max() <= 2000
    # A step takes as long as the fullest rank of each micro-batch.
    assert loads.max(1).sum() < 1.15 * loads.sum() / ranks
    assert len(plan) <= loads.sum() / (2000 * ranks) * 1.25 + 1


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"max_tokens_per_batch": 10}, r"largest pair takes \d+ tokens in the shared_prompt layout"),
        ({"max_tokens_per_batch": 99, "loss_type": "aot"}, "couples the pairs"),
        ({"max_tokens_per_batch": 99, "loss_type": "kto_pair"}, "couples the pairs"),
        ({"activation_offloading": True, "gradient_checkpointing": False}, "without gradient_checkpointing"),
    ],
)
def test_refusals(tmp_path, policy, keys, message):
    with pytest.raises(dist_pref.UsageError, match=message):
        run(tmp_path, ROWS, **policy, **keys)


def test_a_model_without_a_dense_mlp_refuses_tiles(tmp_path):
    with pytest.raises(dist_pref.UsageError, match="no dense MLP"):
        run(tmp_path, ROWS, model_name_or_path=tiny.save_model(tmp_path / "model", "mamba"), mlp_tiles=2)


def test_a_tiled_mlp_never_sees_the_whole_row(tmp_path, model_pair):
    rows, seen = [{"prompt_ids": [3] * 60, "chosen_ids": [4] * 12, "rejected_ids": [5] * 8}], set()

    def note(module, _, output):
        if torch.is_grad_enabled() and getattr(module, "out_features", None) == 96:
            seen.add(output.shape[1])

    with torch.nn.modules.module.register_module_forward_hook(note):
        config = run(tmp_path, rows, **model_pair(), mlp_tiles=4)
    assert max(seen) == 20
    assert_equals_oracle(config, rows)


@pytest.mark.gpu
def test_offloading_leaves_no_layer_input_on_the_gpu(tmp_path, model_pair):
    rows = [{"prompt_ids": [3] * 900, "chosen_ids": [4] * 60, "rejected_ids": [5] * 40}]
    layer_input, growth = 1000 * 64 * 4, {}
    for offload in (False, True):
        held = []

        def note(module, *_, held=held):
            if torch.is_grad_enabled() and type(module).__name__ == "LlamaDecoderLayer":
                held.append(torch.cuda.memory_allocated())

        with torch.nn.modules.module.register_module_forward_hook(note):
            keys = {"activation_offloading": offload, "layer_memory_gib": 0, "overwrite_output_dir": True}
            run(tmp_path, rows, "cuda", **model_pair(num_hidden_layers=6), **keys)
        growth[offload] = (held[-1] - held[-5]) / layer_input
    assert growth == {False: pytest.approx(4, abs=0.5), True: pytest.approx(0, abs=0.5)}
