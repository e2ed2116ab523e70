"""Stored reference scores are read for what they are, whatever else the data's file holds by then."""

import itertools
import json

import pytest
import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import save_file

import dist_pref
from dist_pref.cli.inspect import inspect_lines
from tests import tiny
from tests.parity import assert_equals_oracle, run

LISTS = [row for row in tiny.ranked_rows(16) if len(row["scores"]) == 3]
HELD_OUT = {"test_split_size": 1, "per_device_train_batch_size": 2}


@pytest.fixture
def beside_a_list(tmp_path, policy):
    """`LISTS`, and a list of that many answers which is held out. So the training rows are always the same."""

    def rows(answers):
        for token in itertools.count():
            ids = [[9 + number] * (number + 1) for number in range(answers)]
            extra = {"prompt_ids": [token, 3], "completions_ids": ids, "scores": list(range(answers))}
            extra["completions_mask"] = [[1] * len(each) for each in ids]
            data = tiny.write_rows(tmp_path / "tried.jsonl", [*LISTS, extra])
            lines = inspect_lines(dist_pref.Config(**policy, **HELD_OUT, dataset_name=data), as_json=True)
            if all(json.loads(line)["prompt_ids"] != extra["prompt_ids"] for line in lines):
                return [*LISTS, extra]

    return rows


@pytest.mark.parametrize("ld_alpha, first, second", [(None, 6, 3), (0.5, 5, 3), (None, 3, 6), (0.5, 3, 6)])
def test_the_cache_serves_rows_whose_file_has_another_longest_list(
    tmp_path, model_pair, beside_a_list, log, ld_alpha, first, second
):
    keys = model_pair() | HELD_OUT | {"ld_alpha": ld_alpha, "precompute_ref_log_probs": True}
    run(tmp_path, beside_a_list(first), **keys)
    assert_equals_oracle(run(tmp_path, beside_a_list(second), **keys, overwrite_output_dir=True), LISTS)
    assert log.text.count("Read the reference's scores") == 1


@pytest.mark.parametrize("steps", [1, 2], ids=["some scores", "all scores"])
def test_a_checkpoints_scores_serve_once_the_longest_list_is_gone(tmp_path, model_pair, beside_a_list, steps):
    keys = model_pair() | HELD_OUT | {"ld_alpha": 0.5, "save_strategy": "steps", "resume_from_checkpoint": True}
    run(tmp_path, beside_a_list(5), **keys, max_steps=steps)
    # No held-out row is left, and the same rule picks the new one.
    assert_equals_oracle(run(tmp_path, beside_a_list(3), **keys, max_steps=4, allow_changed_data=True), LISTS * 2)


@pytest.mark.parametrize("ld_alpha", [None, 0.5])
def test_a_released_cache_that_is_wider_than_its_rows_still_serves(tmp_path, model_pair, log, ld_alpha):
    """31dbc3b named no rows. Beside a list of four answers, it gave each row four, or the sides of six pairs."""
    keys = model_pair() | {"ld_alpha": ld_alpha, "precompute_ref_log_probs": True}
    run(tmp_path, LISTS, **keys)
    (file,) = tmp_path.glob("out/ref_cache/*")
    with safe_open(file, "pt") as stored:
        logps, key = stored.get_tensor("logps"), stored.metadata()["depends_on"]
    wide = torch.zeros(12 if ld_alpha else 4, len(LISTS))
    values = iter(logps)
    for column, row in enumerate(LISTS):
        scores = sorted(row["scores"], reverse=True)
        untied = [line for line, (a, b) in {0: (0, 1), 1: (0, 2), 3: (1, 2)}.items() if scores[a] > scores[b]]
        for line in [side for each in untied for side in (each, each + 6)] if ld_alpha else range(3):
            wide[line, column] = next(values)
    save_file({"logps": wide}, file, {"depends_on": key, "checksum": xxhash.xxh3_128_hexdigest(wide.numpy().tobytes())})
    assert_equals_oracle(run(tmp_path, LISTS, **keys, overwrite_output_dir=True), LISTS)
    assert "Read the reference's scores" in log.text
