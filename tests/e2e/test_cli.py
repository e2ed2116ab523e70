"""The commands as a user runs them."""

import json
import sys

import yaml

from dist_pref.cli.main import main
from dist_pref.training.config import Config
from tests import oracle, tiny
from tests.launching import finish, fork, start
from tests.parity import PLAIN_SGD, assert_equals_oracle, assert_same_metrics

COMMAND = ["-m", "dist_pref"]
ROWS = tiny.random_rows(5)


def succeeded(process):
    result = finish(process)
    assert result.returncode == 0, result.stderr
    return result


def test_train_eval_and_inspect(tmp_path, model_pair):
    file, out = tmp_path / "run.yaml", tmp_path / "out"
    keys = PLAIN_SGD | model_pair() | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "beta": 0.5}
    file.write_text(yaml.safe_dump(keys | {"disable_tqdm": False}))

    trained = succeeded(start([sys.executable, *COMMAND, "train", file, "--output_dir", out, "--beta", "0.2"]))
    assert trained.stdout == "" and "tokens/s" in trained.stderr and "Layout: shared_prompt" in trained.stderr
    assert_equals_oracle(Config(**keys | {"output_dir": str(out), "beta": 0.2}), ROWS)

    scores = json.loads(succeeded(fork([*COMMAND, "eval", file, "--model_name_or_path", out])).stdout)
    _, want = oracle.score(oracle.load(out), oracle.load(keys["ref_model_name_or_path"]), ROWS, beta=0.5)
    assert all(name.startswith("eval_") for name in scores) and scores["eval_runtime"] > 0
    assert_same_metrics(scores, want, prefix="eval_")

    inspected = succeeded(fork([*COMMAND, "inspect", "--json", file]))
    assert list(map(json.loads, inspected.stdout.splitlines())) == ROWS


def test_inspect_shows_the_scored_text(tmp_path, policy, capsys):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go", "chosen": " home", "rejected": "!"}])
    assert main(["inspect", "--model_name_or_path", policy["model_name_or_path"], "--dataset_name", data]) == 0
    assert "chosen, 5 tokens:\n    text:   ' home</s>'" in capsys.readouterr().out


def test_evaluation_never_falls_back_on_the_training_data(tmp_path, policy, capsys):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    assert (
        main(
            ["train", "--model_name_or_path", policy["model_name_or_path"], "--dataset_name", data, "--eval_steps", "1"]
        )
        == 2
    )
    assert "no split 'test'" in capsys.readouterr().err
