"""`streaming`, in one process. Each backend's is in test_backends."""

import json
import shutil
from pathlib import Path

import datasets
import pytest

import dist_pref
from tests import oracle, tiny
from tests.parity import assert_equals_oracle, assert_same_metrics, assert_same_run, read_metrics, run
from tests.tiny_vision import rows_with_images

ROWS = tiny.random_rows(20)
STREAM = {"streaming": True, "streaming_buffer_size": 5, "max_steps": 7, "num_train_epochs": 3}
SAVING = {"optim": "adamw", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1}


def test_it_equals_the_oracle_and_keeps_nothing_on_disk(tmp_path, model_pair, monkeypatch, log):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    dropped = [ROWS[0] | {"chosen_ids": []}] * 9
    held_out = tiny.write_rows(tmp_path / "test.jsonl", ROWS[:11])
    config = run(tmp_path, ROWS[:4] + dropped + ROWS[4:], **model_pair(), **STREAM, eval_dataset_name=held_out)
    assert_equals_oracle(config, ROWS)
    _, want = oracle.score(oracle.load(config.output_dir), oracle.load(config.ref_model_name_or_path), ROWS[:11])
    assert_same_metrics(read_metrics(config.output_dir)[-1], want, prefix="eval_")
    assert "9 dropped" in log.text and not (tmp_path / "cache").exists()


def test_each_epoch_takes_every_pair_once_in_a_new_order(tmp_path, policy):
    rows = [{"prompt_ids": [1], "chosen_ids": [2] * count, "rejected_ids": [3]} for count in range(1, 13)]
    keys = {"per_device_train_batch_size": 1, "max_steps": 24, "train_sampling_strategy": "random"}
    lines = read_metrics(run(tmp_path, rows, **policy, **STREAM | keys).output_dir)
    totals = [0, *(line["num_tokens"] for line in lines)]
    order = [totals[step + 1] - totals[step] - 3 for step in range(24)]
    assert sorted(order[:12]) == sorted(order[12:]) == list(range(1, 13)) != order[:12] != order[12:]
    assert [line["epoch"] for line in lines] == [0] * 12 + [1] * 12


def test_it_resumes(tmp_path, policy):
    rows = [ROWS[0] | {"chosen_ids": []}, *ROWS]
    keys = policy | STREAM | SAVING | {"max_steps": 10, "train_sampling_strategy": "random"}
    unbroken = run(tmp_path, rows, **keys)
    keys |= {"dataset_num_proc": 2, "save_steps": 10}
    for name, step in {"inside": 1, "window-end": 2, "later": 5, "epoch-end": 7, "next-epoch": 8}.items():
        checkpoint = f"{unbroken.output_dir}/checkpoint-{step}"
        resumed = run(tmp_path, rows, **keys, resume_from_checkpoint=checkpoint, output_dir=str(tmp_path / name))
        assert_same_run(resumed, unbroken)


def test_a_late_bad_row_costs_no_step(tmp_path, policy):
    keys = policy | STREAM | SAVING | {"save_steps": 500, "resume_from_checkpoint": True}
    with pytest.raises(dist_pref.UsageError, match="row 15: 'chosen_ids' is missing"):
        run(tmp_path, [*ROWS[:14], ROWS[14] | {"chosen_ids": None}, *ROWS[15:]], **keys)
    assert [folder.name for folder in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-4"]
    for changed in (ROWS[:7] + ROWS[8:], ROWS[:6]):
        with pytest.raises(dist_pref.UsageError, match="has changed, at or before the rows after row 6"):
            run(tmp_path, changed, **keys)
    assert_same_run(run(tmp_path, ROWS, **keys), run(tmp_path, ROWS, **keys, output_dir=str(tmp_path / "unbroken")))


def test_every_window_must_fit_the_settings(tmp_path, policy):
    with pytest.raises(dist_pref.UsageError, match="the largest row takes 102 tokens"):
        long = {"prompt_ids": [5] * 100, "chosen_ids": [6], "rejected_ids": [7]}
        run(tmp_path, [*ROWS[:10], long], **policy, **STREAM, max_tokens_per_batch=40, plan_steps=True)
    assert len(read_metrics(tmp_path / "out")) == 2


def test_images(tmp_path, model_pair):
    rows, keys = rows_with_images(tmp_path, [1, 0, 0, 0, 0, 0, 2]), model_pair("llava") | STREAM
    keys |= {"streaming_buffer_size": 3, "max_steps": 3}
    streamed = run(tmp_path, rows, **keys)
    got = [line["logps/chosen"] for line in read_metrics(streamed.output_dir)]
    whole = run(tmp_path, rows, **model_pair("llava"), overwrite_output_dir=True)
    assert got == [line["logps/chosen"] for line in read_metrics(whole.output_dir)]
    shutil.rmtree(whole.output_dir)
    with pytest.raises(dist_pref.UsageError, match="none in its first window"):
        run(tmp_path, rows[1:], **keys)


def test_a_dataset_that_only_the_library_reads(read, tmp_path):
    """Hub datasets take the same way."""
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for file in Path(tmp_path, "saved").glob("*.json"):
        file.unlink()
    want = [tuple(row.values()) for row in ROWS[3:9]]
    for streaming in (False, True):
        assert read(tmp_path / "saved", decode=list, dataset_train_split="train[3:9]", streaming=streaming) == want


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"max_steps": -1}, "set max_steps"),
        ({"dataset_train_split": "train[:90%]"}, "count rows"),
        ({"precompute_ref_log_probs": True}, "needs all the data"),
        ({"save_strategy": "epoch"}, "use steps"),
        ({"streaming": False}, "streaming_buffer_size has no effect"),
    ],
    ids=json.dumps,
)
def test_what_needs_the_length_is_refused(tmp_path, policy, keys, message):
    with pytest.raises(dist_pref.UsageError, match=message):
        run(tmp_path, ROWS, **policy, **STREAM | keys)
