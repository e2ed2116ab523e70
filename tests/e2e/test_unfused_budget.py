"""Layers that run the model's own code keep the activations that fit, and never more. gpu/ has a real allocator."""

import pytest

from dist_pref.training.loop import Hook
from tests import oracle
from tests.allocator import limited_to
from tests.families import rows_of
from tests.parity import assert_equals_oracle, run
from tests.tiny_vision import as_conversation, rows_with_images

ROWS, LAYERS = rows_of((90, 40, 30), (20, 70, 60)), 6
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 64}
# For each: its model type and what its config changes, the run's keys, a limit at which only some layers keep their
# activations (as a multiple of the least peak), and how many layers are recomputed in order to measure them.
CASES = {
    "packed": ("cohere", {}, {}, 5.3, 1),
    "fused-but-padded": ("llama", {}, {"layout": "padded", "use_peft": True}, 6.5, 1),
    # The third layer is the first scan in plain torch, which takes far more than attention, and keeps little of it.
    "hybrid": ("bamba", _MAMBA_2 | {"attn_layer_indices": (0, 1, 3, 4)}, {"layout": "padded"}, 5.6, 3),
}


def train(folder, limit, rows=ROWS, **keys):
    """Returns the config, the steps' peak of memory beyond what was loaded, and how many layers were recomputed."""

    class Counting(Hook):
        def start(self, state):
            allocator.__enter__()

    with limited_to(limit) as allocator:
        try:
            config = run(folder, rows, hooks=[Counting()], overwrite_output_dir=True, **keys)
        finally:
            allocator.__exit__(None, None, None)
    return config, allocator.peak, allocator.checkpoints


@pytest.mark.parametrize("case", CASES)
def test_as_many_layers_keep_as_fit(tmp_path, model_pair, case):
    kind, changes, keys, times, measured = CASES[case]
    keys = keys | model_pair(kind, num_hidden_layers=LAYERS, **changes)
    _, least, recomputed = train(tmp_path, 2**40, **keys, layer_memory_gib=0)
    assert recomputed == LAYERS
    assert train(tmp_path, least, **keys)[1:] == (least, LAYERS)
    config, peak, recomputed = train(tmp_path, times * least, **keys)
    assert least < peak <= times * least and measured < recomputed < LAYERS, (peak / least, recomputed)
    assert_equals_oracle(config, ROWS)
    with limited_to(2**40) as allocator:
        run(tmp_path, ROWS, **keys, overwrite_output_dir=True)
    assert allocator.checkpoints == measured


def test_a_tower_before_fused_layers_keeps_what_they_leave(tmp_path, model_pair):
    rows = [row | {"chosen": 12 * row["chosen"]} for row in rows_with_images(tmp_path, [2, 1])]
    keys, given = model_pair("qwen3_vl"), list(map(as_conversation, rows))
    _, least, recomputed = train(tmp_path, 2**40, given, **keys, layer_memory_gib=0)
    assert recomputed == 2 and train(tmp_path, least, given, **keys)[1:] == (least, 2)
    # This limit has room for the tower's activations, but not for those of the fused layers too.
    assert train(tmp_path, 3.5 * least, given, **keys)[1:] == (least, 2)
    config, _, recomputed = train(tmp_path, 2**40, given, **keys)
    assert recomputed == 1  # the first block, which is measured
    assert_equals_oracle(config, [oracle.with_images(config.output_dir, row) for row in rows])
