"""`eval RUN` needs nothing but the run's folder."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import dist_pref
from dist_pref.cli.main import main
from dist_pref.training.saved_run import SavedRun
from tests import oracle, tiny
from tests.parity import PLAIN_SGD, assert_same_metrics

ROWS = tiny.random_rows(9)
UNSPLIT = PLAIN_SGD | {"use_cpu": True, "output_dir": "runs/one", "dataset_name": "rows.jsonl", "beta": 0.3}
UNSPLIT |= {"model_name_or_path": "start"}
KEYS = UNSPLIT | {"dataset_train_split": "train[:6]", "dataset_test_split": "train[6:]"}


@pytest.fixture(autouse=True)
def in_project(tmp_path, policy, monkeypatch):
    shutil.copytree(policy["model_name_or_path"], tmp_path / "project/start")
    monkeypatch.chdir(tmp_path / "project")
    tiny.write_rows(Path("rows.jsonl"), ROWS)


def edit_config(**keys):
    file = Path("runs/one/dist_pref.yaml")
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | keys))


@pytest.mark.parametrize(
    "keys, names",
    [
        ({"save_strategy": "steps"}, ["", "/dist_pref.yaml", "/checkpoint-2"]),
        ({"use_peft": True, "precompute_ref_log_probs": True}, [""]),
    ],
)
def test_the_result_is_scored_against_its_start_from_any_folder(keys, names, monkeypatch, capsys):
    dist_pref.train(dist_pref.Config(**KEYS | keys))
    _, want = oracle.score(oracle.load("runs/one"), oracle.load("start"), ROWS[6:], beta=0.3)
    assert abs(want["rewards/chosen"]) > 1e-3
    monkeypatch.chdir("..")
    for name in names:
        assert main(["eval", f"project/runs/one{name}"]) == 0
        assert_same_metrics(json.loads(capsys.readouterr().out), want, prefix="eval_")


def test_a_start_that_has_been_replaced_is_refused(model_pair):
    """The run is given a loaded model, which must count as the same as its files."""
    last = dist_pref.train(dist_pref.Config(**KEYS | {"save_strategy": "steps"}), model=oracle.load("start"))
    assert dist_pref.evaluate("runs/one")["eval_loss"] == pytest.approx(last["eval_loss"], rel=1e-4)
    shutil.copytree(model_pair()["ref_model_name_or_path"], "start", dirs_exist_ok=True)
    with pytest.raises(dist_pref.UsageError, match="start is no longer the model that runs/one was trained against"):
        dist_pref.evaluate("runs/one")


@pytest.mark.parametrize(
    "picking",
    [{"dataset_train_split": "train[:6]"}, {"test_split_size": 3}, {"eval_dataset_name": "rows.jsonl"}, {}],
    ids=lambda picking: "".join(picking) or "none",
)
def test_a_file_that_is_given_is_scored_whole_or_refused(picking):
    dist_pref.train(dist_pref.Config(**UNSPLIT | picking))
    tiny.write_rows(Path("other.jsonl"), ROWS[::-1][:8])
    if picking:
        unsliced = {} if "dataset_train_split" in picking else {"dataset_train_split": None}
        for run, more in (("runs/one", {}), ("runs/one", unsliced), ("runs/one/dist_pref.yaml", {})):
            with pytest.raises(dist_pref.UsageError, match="give it as eval_dataset_name"):
                dist_pref.evaluate(run, dataset_name="other.jsonl", **more)
        shutil.copy("rows.jsonl", "moved.jsonl")
        moved = dist_pref.evaluate("runs/one", dataset_name="moved.jsonl", **picking)
        assert moved["eval_loss"] == dist_pref.evaluate("runs/one")["eval_loss"]
    got = dist_pref.evaluate("runs/one", **{"eval_dataset_name" if picking else "dataset_name": "other.jsonl"})
    _, want = oracle.score(oracle.load("runs/one"), oracle.load("start"), ROWS[::-1][:8], beta=0.3)
    assert_same_metrics(got, want, prefix="eval_")


def test_without_its_held_out_size_a_run_is_scored_on_all_its_rows():
    dist_pref.train(dist_pref.Config(**UNSPLIT, test_split_size=3, eval_steps=1))
    _, want = oracle.score(oracle.load("runs/one"), oracle.load("start"), ROWS, beta=0.3)
    assert_same_metrics(dist_pref.evaluate("runs/one", test_split_size=None), want, prefix="eval_")


def test_what_is_taken_from_the_runs_config():
    dist_pref.train(dist_pref.Config(**KEYS))
    edit_config(trust_remote_code=True, backend="fsdp2", sequence_parallel_size=2, model_revision="v2")
    config = SavedRun("runs/one").config()
    assert (config.trust_remote_code, config.backend, config.sequence_parallel_size) == (False, "auto", 1)
    assert (config.model_revision, config.ref_model_name_or_path, config.ref_model_revision) == (None, "start", "v2")
    assert SavedRun("runs/one").config(loss_type="simpo").ref_model_name_or_path is None

    edit_config(dataset_test_split=None, eval_steps=5)
    assert SavedRun("runs/one").config().dataset_test_split == "test"
    edit_config(loss_type=["theirs:loss"])
    with pytest.raises(dist_pref.UsageError, match="give --loss_type theirs:loss"):
        SavedRun("runs/one").config()
