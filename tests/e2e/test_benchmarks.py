"""Some benchmarks replace or assemble parts of the package, so a change there could make them time the wrong work."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from transformers.models.llama import modeling_llama as llama

from tests.launching import finish, fork
from tests.parity import DEVICES

GPUS, LENGTHS = 4, [(3, 40, 38), (5, 2, 3), (4, 6, 2), (2, 5, 5), (7, 3, 4), (2, 2, 2), (3, 4, 6), (6, 5, 3)]
FIRST_WORD = 10  # each answer repeats a word of its own, from this one on


def count_embedded_words(folder):
    from benchmarks.cluster_trainers import Recipe, Turns, run_dist_pref
    from benchmarks.simulated_ranks import simulated_ranks
    from benchmarks.step import saved_model

    model, counts = saved_model("tiny", folder), Counter()
    words = FIRST_WORD + np.arange(2 * len(LENGTHS)).reshape(-1, 2)
    rows = [
        {"prompt_ids": [1] * prompt, "chosen_ids": [first] * chosen, "rejected_ids": [second] * rejected}
        for (prompt, chosen, rejected), (first, second) in zip(LENGTHS, words.tolist(), strict=True)
    ]

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding) and len(turns.stamps) > len(turns.sent_bytes):
            counts.update(inputs[0].flatten().tolist())

    with simulated_ranks(GPUS) as sent, torch.nn.modules.module.register_module_forward_pre_hook(count):
        turns = Turns([(0, rank) for rank in range(GPUS)], sent)
        run_dist_pref(model, rows, Recipe(GPUS, len(rows)), turns, folder)
    (folder / "counts.json").write_text(json.dumps([counts[word] for word in words.ravel().tolist()]))


def test_the_simulated_ranks_run_each_answer_once_in_each_model(tmp_path):
    code = f"import pathlib, {__name__} as test; test.count_embedded_words(pathlib.Path({str(tmp_path)!r}))"
    result = finish(fork(["-c", code]))
    assert result.returncode == 0, result.stderr
    expected = [2 * length for _, *answers in LENGTHS for length in answers]
    assert json.loads((tmp_path / "counts.json").read_text()) == expected


@pytest.mark.parametrize("device", DEVICES)
def test_a_simulated_sequence_group_takes_a_step_for_each_length(tmp_path, device):
    from benchmarks.common import save_random_model, word_tokenizer

    save_random_model("tiny", word_tokenizer(), tmp_path)
    flags = ["--simulate", 2, "--backend", "fsdp2", "--use_cpu", device == "cpu"]
    result = finish(fork(["-m", "benchmarks.long_context", tmp_path, 0.25, 0.5, *flags]))
    assert result.returncode == 0, result.stderr
    rows = [line for line in result.stdout.splitlines() if "all-to-all" in line]
    assert [row.split()[1] for row in rows] == ["0.25k", "0.25k", "0.5k"]


def test_the_timed_layer_computes_what_transformers_does(monkeypatch):
    from benchmarks import layer as benchmark
    from benchmarks.common import config_of

    monkeypatch.setattr(benchmark, "TOKENS", 5)
    config = config_of("tiny", attn_implementation="sdpa")
    layer, states = llama.LlamaDecoderLayer(config, 0), torch.randn(benchmark.ROWS, 5, config.hidden_size)
    angles = llama.LlamaRotaryEmbedding(config)(states, torch.arange(5)[None])
    fused = benchmark.fused(layer, states, *(angle[0].repeat(benchmark.ROWS, 1) for angle in angles))
    torch.testing.assert_close(fused, layer(states, position_embeddings=angles), atol=0.01, rtol=0)
