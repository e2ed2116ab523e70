"""`test_split_size` keeps a prompt on one side, and a resumed run keeps its split."""

import json
import random

import pytest
import xxhash

import dist_pref
from dist_pref.common.hashing import hash_json
from tests import oracle, tiny, tiny_vision
from tests.parity import assert_equals_oracle, assert_same_metrics, read_metrics, run

SAVING = {"save_strategy": "steps", "resume_from_checkpoint": True}


def rows_of(sizes, first=0):
    """That many pairs for each prompt, in no order."""
    rows = [
        {"prompt_ids": [prompt, 5], "chosen_ids": [20 + number, prompt], "rejected_ids": [90]}
        for prompt, size in enumerate(sizes, start=first)
        for number in range(size)
    ]
    return random.Random(0).sample(rows, len(rows))


@pytest.fixture
def sides(read):
    def sides(rows, size):
        kept = read(rows, decode=list, test_split_size=size)
        return [[row for row in rows if (tuple(row.values()) in kept) == is_kept] for is_kept in (True, False)]

    return sides


def prompts(rows):
    return {row["prompt_ids"][0] for row in rows}


@pytest.mark.parametrize(
    "sizes, size, count",
    [([2] * 100, 0.2, 40), ([1, 2, 3] * 20, 17, 17), ([60] + [2] * 20, 0.1, 10), ([4] * 5, 3, 4), ([4] * 5, 19, 16)],
)
def test_whole_prompts_are_held_out(sides, sizes, size, count):
    trained, held_out = sides(rows := rows_of(sizes), size)
    assert len(held_out) == count and not prompts(trained) & prompts(held_out)
    assert prompts(sides(rows[::-1], size)[1]) == prompts(held_out)


def test_rows_that_all_share_one_prompt_are_split_with_a_warning(tmp_path, policy, log):
    run(tmp_path, rows_of([5]), **policy, test_split_size=2)
    assert "2 of 2 evaluation rows have a prompt that is trained on" in log.text


def test_one_question_about_different_images_makes_different_prompts(tmp_path, model_pair, log):
    first, *others = map(tiny_vision.as_conversation, tiny_vision.rows_with_images(tmp_path, [1, 1, 1]))
    rows = [first | {"images": row["images"]} for row in (first, *others)]
    run(tmp_path, rows, **model_pair("llava"), test_split_size=1)
    assert "1 rows are held out" in log.text and "flatters" not in log.text


def test_shared_prompts_of_any_evaluation_set_are_counted(tmp_path, policy, log):
    rows = rows_of([1, 1, 1])
    other = tiny.write_rows(tmp_path / "other.jsonl", [rows[0], rows[1] | {"chosen_ids": [3]}, *rows_of([1], first=9)])
    run(tmp_path, rows, **policy, eval_dataset_name={"other": other})
    for text in (log.text, (tmp_path / "out/README.md").read_text()):
        assert "1 of 3 evaluation rows are also trained on, and 1 of 3 evaluation rows have a prompt" in text


def assert_evaluated_on(config, rows):
    models = map(oracle.load, (config.output_dir, config.ref_model_name_or_path))
    want, afterwards = oracle.score(*models, rows)[1], config.with_keys({"model_name_or_path": config.output_dir})
    for scores in (read_metrics(config.output_dir)[-1], dist_pref.evaluate(afterwards)):
        assert_same_metrics(scores, want, prefix="eval_")


def test_a_resumed_run_keeps_its_split_when_rows_are_added(tmp_path, model_pair, sides):
    rows, keys = rows_of([2] * 6), model_pair() | SAVING | {"test_split_size": 0.34}
    held_out = sides(rows, 0.34)[1]
    run(tmp_path, rows, **keys, max_steps=1)
    added = held_out[0] | {"chosen_ids": [4]}
    more = [*rows, added, *rows_of([2] * 20, first=10)]
    assert_evaluated_on(run(tmp_path, more, **keys, max_steps=2, allow_changed_data=True), [*held_out, added])


def test_a_resumed_run_keeps_its_split_when_answers_are_edited(tmp_path, model_pair, sides):
    rows, keys = rows_of([2] * 6), model_pair() | SAVING | {"test_split_size": 0.34}
    held_out = prompts(sides(rows, 0.34)[1])
    run(tmp_path, rows, **keys, max_steps=1)
    edited = [row | {"rejected_ids": [91]} if row["prompt_ids"][0] == min(held_out) else row for row in rows]
    resumed = run(tmp_path, edited, **keys, max_steps=2, allow_changed_data=True)
    assert_evaluated_on(resumed, [row for row in edited if row["prompt_ids"][0] in held_out])


def test_a_run_that_a_release_began_keeps_its_split_by_rows(tmp_path, model_pair):
    """31dbc3b held out the rows with the lowest hashes, and its checkpoints say nothing of them."""
    rows = rows_of([2] * 6)
    held_out = sorted(rows, key=lambda row: xxhash.xxh3_64_intdigest(str(tuple(row.values())).encode()))[:3]
    trained = [row for row in rows if row not in held_out]
    run(tmp_path, trained, **model_pair(), **SAVING, max_steps=1)
    index = json.loads((file := tmp_path / "out/checkpoint-1/checkpoint.json").read_text())
    del index["checksum"]
    index["run"] = {key: value for key, value in index["run"].items() if key not in ("held_out", "launch")}
    index["run"]["config"]["test_split_size"] = 3
    file.write_text(json.dumps(index | {"checksum": hash_json(index)}))
    for steps in (2, 3):
        config = run(tmp_path, rows, **model_pair(), **SAVING, test_split_size=3, max_steps=steps)
    assert_equals_oracle(config, trained)
    assert_evaluated_on(config, held_out)
