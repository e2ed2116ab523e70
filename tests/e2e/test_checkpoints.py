"""Writing, finding and refusing checkpoints, in one process. Each backend's resume is in test_backends."""

import itertools
import json
import math
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import FileSystemReader

import dist_pref
from dist_pref.backends.torch_engine import TorchEngine
from tests import tiny
from tests.faults import InStep, without_curves
from tests.parity import assert_same_run, read_metrics, run

ROWS = tiny.random_rows(11)
ADAM = {
    "optim": "adamw",
    "learning_rate": 1e-3,
    "train_sampling_strategy": "random",
    "max_steps": 6,
    "save_strategy": "steps",
    "save_steps": 3,
}


def checkpoints(config):
    return sorted(folder.name for folder in Path(config.output_dir).glob("checkpoint-*"))


@pytest.mark.parametrize(
    "keys",
    [{}, {"precompute_ref_log_probs": True}, {"use_peft": True, "disable_dropout": False}, {"fp16": True, "beta": 0.4}],
    ids=lambda keys: ",".join(keys) or "live",
)
def test_a_finished_run_goes_on_as_if_unbroken(tmp_path, policy, keys):
    unbroken = run(tmp_path, ROWS, **policy, **ADAM, **keys, output_dir=str(tmp_path / "unbroken"))
    run(tmp_path, ROWS, **policy, **ADAM | {"max_steps": 3}, **keys)
    shutil.rmtree(tmp_path / "out/ref_cache", ignore_errors=True)
    moved = (
        shutil.copytree(policy["model_name_or_path"], tmp_path / "moved") if not keys else policy["model_name_or_path"]
    )
    resumed = run(tmp_path, ROWS, model_name_or_path=str(moved), **ADAM, **keys, resume_from_checkpoint=True)
    assert_same_run(resumed, unbroken)


def test_a_crash_during_a_save_leaves_no_checkpoint_half_written(tmp_path, policy, monkeypatch):
    keys = policy | ADAM | {"resume_from_checkpoint": True, "lr_scheduler_type": "cosine", "logging_steps": 2}
    unbroken = run(tmp_path, ROWS, **keys, output_dir=str(tmp_path / "unbroken"))
    save = TorchEngine.save_state

    def die_the_second_time(backend, folder):
        save(backend, folder)
        if (tmp_path / "out/checkpoint-3").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TorchEngine, "save_state", die_the_second_time)
        run(tmp_path, ROWS, **keys)
    assert [folder.name for folder in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-3"]
    assert_same_run(run(tmp_path, ROWS, **keys), unbroken)
    assert not list(tmp_path.glob("out/.*"))


def test_resuming_at_the_last_step_only_saves_the_model(tmp_path, policy):
    first = run(tmp_path, ROWS, **policy, **ADAM)
    checkpoint = f"{first.output_dir}/checkpoint-6"
    assert_same_run(
        run(tmp_path, ROWS, **policy, **ADAM, resume_from_checkpoint=checkpoint, output_dir=str(tmp_path / "again")),
        first,
    )


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({"save_steps": 4}, [4, 6]),
        ({"save_steps": 1, "save_total_limit": 2}, [5, 6]),
        ({"save_strategy": "epoch", "max_steps": 8}, [4, 8]),
    ],
)
def test_which_checkpoints_are_kept(tmp_path, policy, keys, expected):
    config = run(tmp_path, ROWS, **policy, **{"save_strategy": "steps", "max_steps": 6} | keys)
    assert checkpoints(config) == [f"checkpoint-{step}" for step in expected]


def test_going_back_to_an_earlier_checkpoint_gives_up_the_later_ones_only_when_asked(tmp_path, policy):
    run(tmp_path, ROWS, **policy, **ADAM)
    keys = policy | ADAM | {"max_steps": 4, "resume_from_checkpoint": str(tmp_path / "out/checkpoint-3")}
    with pytest.raises(dist_pref.UsageError, match="later than checkpoint-3"):
        run(tmp_path, ROWS, **keys)
    assert checkpoints(run(tmp_path, ROWS, **keys, overwrite_output_dir=True)) == ["checkpoint-3", "checkpoint-4"]


def test_checkpoints_are_neither_resumed_nor_deleted_unasked(tmp_path, policy):
    run(tmp_path, ROWS, **policy, **ADAM)
    with pytest.raises(dist_pref.UsageError, match="already holds a run's checkpoints"):
        run(tmp_path, ROWS, **policy, **ADAM)
    config = run(tmp_path, ROWS, **policy, **ADAM | {"max_steps": 2}, overwrite_output_dir=True)
    assert checkpoints(config) == ["checkpoint-2"] and len(read_metrics(config.output_dir)) == 2


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, model_pair):
    """The keys of a run that has finished, and its folder."""
    keys = ADAM | {"model_name_or_path": model_pair()["model_name_or_path"], "loss_type": "aot", "max_steps": 3}
    with without_curves():
        return keys, run(tmp_path_factory.mktemp("finished"), ROWS, **keys).output_dir


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"beta": 0.2}, "beta was 0.1 and is now 0.2"),
        ({"learning_rate": 0.5}, "learning_rate was"),
        ({"seed": 1}, "seed was"),
        ({"max_length": 10}, "training data, as tokenised and cut, has changed"),
        ({"per_device_train_batch_size": 2}, "a step had 3 pairs and would now have 2"),
        ({"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}, "couples the 3 pairs"),
        ({"max_steps": 2}, "past the run's 2"),
        ({"ref_model_name_or_path": "other"}, "the reference has changed"),
        ({"model_name_or_path": "other"}, "not the model that the run started from"),
        ({"resume_from_checkpoint": "other"}, "has no checkpoint.json"),
    ],
)
def test_a_changed_run_is_refused_and_nothing_is_lost(tmp_path, model_pair, finished_run, changes, message):
    keys, folder = finished_run
    out = shutil.copytree(folder, tmp_path / "out")
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    changes = {
        key: model_pair()["ref_model_name_or_path"] if value == "other" else value for key, value in changes.items()
    }
    with pytest.raises(dist_pref.UsageError, match=message):
        run(tmp_path, ROWS, **keys | {"resume_from_checkpoint": True} | changes)
    assert {file: file.read_bytes() for file in before} == before


def test_a_run_cannot_delete_the_checkpoint_that_holds_its_model(tmp_path, policy):
    run(tmp_path, ROWS, **policy, **ADAM)
    model = shutil.copytree(policy["model_name_or_path"], tmp_path / "out/checkpoint-3/model")
    with pytest.raises(dist_pref.UsageError, match="holds a model that this run reads"):
        run(tmp_path, ROWS, model_name_or_path=str(model), overwrite_output_dir=True)


def test_a_second_run_in_the_same_folder_is_refused(tmp_path, policy):
    def start_another():
        with pytest.raises(dist_pref.UsageError, match="Another run is writing"):
            run(tmp_path, ROWS, **keys)

    keys = policy | ADAM | {"resume_from_checkpoint": True}
    assert checkpoints(run(tmp_path, ROWS, hooks=[InStep(4, start_another)], **keys)) == [
        "checkpoint-3",
        "checkpoint-6",
    ]


def test_a_diverged_run_keeps_its_last_good_checkpoint_and_counts_on_after_a_resume(tmp_path, policy):
    factor = [1.0]
    dist_pref.register_loss("diverges")(lambda pairs, options: pairs.chosen * factor[0])
    keys = policy | ADAM | {"loss_type": "diverges", "max_steps": 50, "save_total_limit": 1, "save_steps": 6}
    for _ in range(2):
        with pytest.raises(dist_pref.UsageError, match="20 steps in a row"):
            run(
                tmp_path,
                ROWS,
                hooks=[InStep(7, lambda: factor.insert(0, math.nan))],
                **keys,
                resume_from_checkpoint=True,
            )
    assert {folder.name for folder in tmp_path.glob("out/checkpoint-*")} == {f"checkpoint-{n}" for n in (6, 12, 18, 24)}


def test_an_edited_index_is_damage(tmp_path, policy):
    index = Path(run(tmp_path, ROWS, **policy, **ADAM).output_dir, "checkpoint-6/checkpoint.json")
    index.write_text(index.read_text().replace('"step": 6', '"step": 4'))
    with pytest.raises(dist_pref.UsageError, match=r"checkpoint\.json is not as it was written"):
        run(tmp_path, ROWS, **policy, **ADAM, resume_from_checkpoint=True)


DAMAGE = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[:100]),
    "changed": lambda file: file.write_bytes(file.read_bytes()[:100] + b"\xff" + file.read_bytes()[101:]),
    "lost": Path.unlink,
}


def test_a_damaged_checkpoint_is_named_and_the_earlier_one_serves(tmp_path, policy):
    keys = policy | ADAM | {"resume_from_checkpoint": True, "max_steps": 2, "save_steps": 1}
    folder = Path(run(tmp_path, ROWS, **keys).output_dir, "checkpoint-2")
    weights, whole = (folder.parent / "model.safetensors").read_bytes(), folder.rename(tmp_path / "whole")
    for name, damage in itertools.product(["*.distcp", ".metadata", "checkpoint.json", "metrics.jsonl"], DAMAGE):
        DAMAGE[damage](next(shutil.copytree(whole, folder).rglob(name)))
        with pytest.raises(dist_pref.UsageError, match=r"(?s)checkpoint-2 is damaged.*Move it away"):
            run(tmp_path, ROWS, **keys)
        shutil.rmtree(folder)
    run(tmp_path, ROWS, **keys)
    assert (folder.parent / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    "dropped, message", [("model.model.norm.weight", "lacks model"), ("lm_head.weight.exp_avg_sq", "lacks optimizer")]
)
def test_state_that_would_load_in_part_is_refused(tmp_path, policy, monkeypatch, dropped, message):
    """As if a torch that names its tensors otherwise had written the checkpoint."""
    read = FileSystemReader.read_metadata

    def without_one(*args, **kwargs):
        metadata = read(*args, **kwargs)
        del metadata.state_dict_metadata[next(key for key in metadata.state_dict_metadata if key.endswith(dropped))]
        return metadata

    run(tmp_path, ROWS, **policy, **ADAM | {"max_steps": 3})
    monkeypatch.setattr(FileSystemReader, "read_metadata", without_one)
    with pytest.raises(dist_pref.UsageError, match=message):
        run(tmp_path, ROWS, **policy, **ADAM, resume_from_checkpoint=True)


def test_a_newer_format_is_named(tmp_path, policy):
    file = Path(run(tmp_path, ROWS, **policy, **ADAM).output_dir, "checkpoint-6/checkpoint.json")
    index = json.loads(file.read_text())
    assert index["format_version"] == 4
    file.write_text(json.dumps(index | {"format_version": 5}))
    with pytest.raises(dist_pref.UsageError, match="from a newer dist_pref"):
        run(tmp_path, ROWS, **policy, **ADAM, resume_from_checkpoint=True)


def test_a_linked_checkpoint_resumes_and_is_rotated_out_but_its_target_stays(tmp_path, policy):
    keys = policy | ADAM | {"save_steps": 1, "save_total_limit": 1, "resume_from_checkpoint": True}
    run(tmp_path, ROWS, **keys | {"max_steps": 1})
    archived = (tmp_path / "out/checkpoint-1").rename(tmp_path / "archived")
    (tmp_path / "out/checkpoint-1").symlink_to(archived)
    (tmp_path / "out/.checkpoint-discarded").symlink_to(archived)  # where a failed deletion has left one
    files = sorted(archived.rglob("*"))
    assert checkpoints(run(tmp_path, ROWS, **keys | {"max_steps": 3})) == ["checkpoint-3"]
    assert sorted(archived.rglob("*")) == files and not list(tmp_path.glob("out/.*"))


def test_a_late_write_to_one_staging_folder_does_not_reach_the_next_checkpoint(tmp_path, policy, monkeypatch):
    save, folders = dcp.save, []

    def beside_a_stale_rank(state, **others):
        save(state, **others)
        folder = others.get("checkpoint_id") or others["storage_writer"].path
        for earlier in folders:
            with suppress(FileNotFoundError):
                (earlier / "stale").touch()
        folders.append(folder)

    monkeypatch.setattr(dcp, "save", beside_a_stale_rank)
    run(tmp_path, ROWS, **policy, **ADAM)
    assert len(folders) == 2 and not list(tmp_path.rglob("stale"))
    assert (tmp_path / "out/checkpoint-6").stat().st_mode == (tmp_path / "out").stat().st_mode
