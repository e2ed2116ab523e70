"""What a run writes keeps the user's text as text, and the user's files as the kind that they are."""

import json
import os
import stat
from types import SimpleNamespace

import pytest

import dist_pref
from dist_pref.training.output.reporting import Reporter
from tests import tiny

ROWS = tiny.random_rows(3)
STEERING = "a\x1b[2J\x9b\u202eb"


@pytest.fixture
def evaluate(tmp_path, policy):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    return lambda **keys: dist_pref.evaluate(dist_pref.Config(**policy, dataset_name=data, use_cpu=True, **keys))


@pytest.mark.parametrize("exists", [False, True])
def test_scores_go_through_a_link(tmp_path, evaluate, exists):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "scores.jsonl")
    if exists:
        target.touch(0o600)
    evaluate(scores_path=str(link))
    assert link.is_symlink() and len(target.read_text().splitlines()) == len(ROWS)
    assert not exists or stat.S_IMODE(target.stat().st_mode) == 0o600


def test_scores_go_into_a_pipe(tmp_path, evaluate):
    os.mkfifo(pipe := tmp_path / "pipe")
    end = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    evaluate(scores_path=str(pipe))
    assert pipe.is_fifo() and len(os.read(end, 1 << 16).splitlines()) == len(ROWS)
    os.close(end)


def test_scores_go_to_a_device(tmp_path, evaluate):
    ours, terminal = os.openpty()
    (link := tmp_path / "terminal").symlink_to(os.ttyname(terminal))
    evaluate(scores_path=str(link))
    assert link.is_char_device() and os.read(ours, 10) == b'{"file": "'
    os.close(ours), os.close(terminal)


def test_a_sample_is_one_line_to_every_reader(tmp_path):
    sample = {"prompt": "caf\u00e9 \u2028\u2029\x85\x7f\ud83d", "answer": STEERING}
    config = dist_pref.Config(output_dir=str(tmp_path))
    Reporter(config, SimpleNamespace(log_samples=lambda *_: None), None).write_samples(1, [sample])
    (line,) = (tmp_path / "samples.jsonl").read_text(encoding="utf-8").splitlines()
    assert line.isprintable() and "caf\u00e9" in line and json.loads(line) == {"step": 1} | sample


def test_a_name_cannot_steer_the_terminal(tmp_path, evaluate, capfd):
    evaluate(eval_dataset_name={STEERING: str(tmp_path / "rows.jsonl")}, disable_tqdm=False)
    shown = capfd.readouterr().err
    assert r"Evaluating a\x1b[2J\x9b\u202eb" in shown and "\x1b[2J" not in shown
    with pytest.raises(dist_pref.UsageError) as refusal:
        evaluate(eval_dataset_name=str(tmp_path / f"{STEERING}.jsonl"))
    assert r"a\x1b[2J" in str(refusal.value) and "\x1b" not in str(refusal.value)
