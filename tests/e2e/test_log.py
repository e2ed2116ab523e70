"""What a step's line says, and how a log looks in a file and on a terminal."""

import io
import sys

import pytest
import yaml

from tests import tiny
from tests.launching import fork
from tests.parity import PLAIN_SGD, read_metrics, run

ROWS = tiny.random_rows(6)


def test_a_steps_line_has_the_gradients_norm_and_the_learning_rate(tmp_path, policy, log):
    config = run(tmp_path, ROWS, **policy, learning_rate=5e-7)
    (line,) = (message for message in log.messages if message.startswith("Step 2: loss"))
    shown = float(line.partition("grad_norm ")[2].partition(",")[0])
    assert shown == pytest.approx(read_metrics(config.output_dir)[1]["grad_norm"], rel=1e-3)
    assert "learning_rate 5e-07" in line


def test_a_redirected_log_has_only_whole_lines(tmp_path, policy):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    keys = PLAIN_SGD | policy | {"dataset_name": rows, "eval_dataset_name": rows, "eval_steps": 1, "output_dir": "out"}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys | {"disable_tqdm": False}))
    process = fork(["-m", "dist_pref", "train", "run.yaml"], tmp_path)
    assert process.wait(300) == 0
    out, errors = process.logs
    with out, errors:
        errors.seek(0)
        written = errors.buffer.read()  # reading it as text would turn carriage returns into newlines
    assert b"\nTraining: 100% 2/2" in written and b"\r" not in written and b"\x1b" not in written


def test_a_terminal_gets_a_bar(tmp_path, policy, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    run(tmp_path, ROWS, **policy, disable_tqdm=False)
    assert "\rTraining: 100%|" in terminal.getvalue()
