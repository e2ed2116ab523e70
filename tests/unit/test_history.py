"""The best step and the patience, against a plain search of all the records."""

import math
import random
import sys

import pytest

import dist_pref
from dist_pref.training.checkpoint.keeper import best_kept_step
from dist_pref.training.output.history import History, read_records


@pytest.mark.parametrize("greater", [False, True])
def test_the_best_is_the_earliest_of_the_finite_extremes(greater):
    rng, seen = random.Random(0), {}
    history = History(dist_pref.Config(greater_is_better=greater, early_stopping_patience=3))
    history.add(0, {"eval_loss": 99 if greater else -99})
    for step in range(1, 200):
        history.add(step, {"loss": 1.0})
        if step % 3:
            seen[step] = rng.choice([math.nan, math.inf, *range(step // 10 + 1), *range(-step // 10, 0)])
            history.add(step, {"eval_loss": seen[step]})
        finite = [each for each in seen if math.isfinite(seen[each])]
        best = (max if greater else min)(finite, key=seen.get, default=0)
        assert (history.best() or {"step": 0})["step"] == best
        assert history.is_out_of_patience == (sum(each > best for each in seen) >= 3)
    assert [record["step"] for record in history.records] == list(range(200))


def test_a_line_that_was_cut_off_is_left_out(tmp_path):
    (file := tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": null}\n{"step": 2, "lo')
    assert read_records(file) == [{"step": 1, "loss": None}]


def test_ten_times_the_evaluations_take_about_ten_times_the_calls(tmp_path):
    config = dist_pref.Config(output_dir=str(tmp_path), early_stopping_patience=10**6)

    def calls(evaluations):
        history, counted = History(config), []
        sys.setprofile(lambda *_: counted.append(None))
        try:
            for step in range(1, evaluations + 1):
                history.add(step, {"eval_loss": 1 / step})
                assert best_kept_step(history, config, also=step) == step and not history.is_out_of_patience
        finally:
            sys.setprofile(None)
        return len(counted)

    assert calls(1000) < 13 * calls(100)
