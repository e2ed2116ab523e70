"""A row's weight, margin and soft label, the columns of a user's own loss, and a row's id."""

import json
import math
import re

import datasets
import pytest
import torch

import dist_pref
from dist_pref.cli.inspect import inspect_lines
from dist_pref.losses import registry
from dist_pref.training.setup.start import read_training_data
from tests import oracle, tiny
from tests.launching import ROOT
from tests.parity import assert_equals_oracle, run

ALL = "weight", "margin", "chosen_prob"
PAIRS = tiny.random_rows(7)


@pytest.mark.parametrize(
    "make_rows, columns, keys",
    [
        (tiny.random_rows, ALL, {"loss_type": ["sigmoid", "robust", "udpo", "sft"]}),
        (tiny.ranked_rows, ALL, {"loss_type": ["sigmoid", "exo_pair", "sft"], "label_smoothing": 0.1}),
        (tiny.random_rows, ["margin"], {"loss_type": ["hinge", "discopop"]}),
        (tiny.random_rows, ["weight", "chosen_prob"], {"loss_type": ["aot", "aot_unpaired", "simpo", "cpo"]}),
        (tiny.ranked_rows, ["weight"], {"loss_type": "plackett_luce"}),
        (tiny.unpaired_rows, ["weight"], {"loss_type": "kto", "streaming": True, "max_steps": 2}),
    ],
    ids=["pairs", "lists", "margins", "coupled", "ranking", "unpaired-stream"],
)
def test_a_run_equals_the_oracle(tmp_path, model_pair, make_rows, columns, keys):
    rows, mapping = tiny.with_values(make_rows(11), *columns)
    keys |= mapping | {"gradient_accumulation_steps": 2, "learning_rate": 5e-3}
    if keys.get("streaming"):
        keys["num_train_epochs"] = 3.0  # the default, since a stream has no epochs
    assert_equals_oracle(run(tmp_path, rows, **model_pair(), **keys), rows)


def test_a_source_without_the_columns_is_plain_in_a_mixture(tmp_path, model_pair):
    rows, _ = tiny.with_values(PAIRS[:4], *ALL)
    named = [{key.replace("weight", "votes"): value for key, value in row.items()} for row in rows]
    datasets.Dataset.from_list(named).to_parquet(parquet := str(tmp_path / "valued.parquet"))
    mixture = {"datasets": [parquet, tiny.write_rows(tmp_path / "plain.jsonl", PAIRS[4:])], "dataset_name": None}
    mapping = {"weight": "votes", "margin": "margin", "chosen_prob": "chosen_prob"}
    config = run(tmp_path, [], **model_pair(), **mixture, dataset_columns=mapping)
    assert_equals_oracle(config, rows + PAIRS[4:])


@pytest.fixture
def data_of(tmp_path, policy):
    def data_of(rows, **keys):
        config = dist_pref.Config(**policy, dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", rows), **keys)
        return read_training_data(config).sample.data

    return data_of


def test_a_bad_value_is_reported_under_the_datas_name(data_of):
    with pytest.raises(dist_pref.UsageError, match="row 1: 'votes' is -1"):
        data_of([row | {"votes": -1} for row in PAIRS], dataset_columns={"weight": "votes"})


def test_an_unmapped_column_is_not_applied_and_a_warning_says_how(data_of, log):
    rows = [row | {"Margin": "wide"} for row in PAIRS]
    assert data_of(rows).digest == data_of(PAIRS).digest
    assert "To apply it, set dataset_columns: {margin: Margin}" in log.text
    log.clear()
    assert "margin" not in data_of(tiny.with_values(PAIRS, "margin")[0], dataset_columns={"margin": None}).values
    assert "not applied" not in log.text


def test_each_value_enters_the_hash_but_does_not_move_the_held_out_rows(data_of):
    rows, keys = tiny.with_values(PAIRS, *ALL)
    edited = [[*rows[:3], rows[3] | {column: 0.6}, *rows[4:]] for column in ALL]
    sets = [data_of(each, **keys, test_split_size=3) for each in (rows, *edited)] + [data_of(PAIRS, test_split_size=3)]
    assert len({data.hashes.tobytes() for data in sets}) == 1
    assert len({data_of(each, **keys).digest for each in (rows, *edited)} | {data_of(PAIRS).digest}) == 5


@pytest.mark.parametrize(
    "column, value, keys, message",
    [
        ("weight", -1, {}, "row 3: 'weight' is -1 .* 0 or more"),
        ("weight", None, {}, "row 3: 'weight' is missing"),
        ("weight", [1, 2], {}, "row 3: 'weight' is .1, 2."),
        ("margin", "wide", {}, "row 3: 'margin' is 'wide'"),
        ("margin", 1e39, {}, "row 3: 'margin' is 1e"),
        ("chosen_prob", 80, {}, "row 3: 'chosen_prob' is 80 .* from 0 to 1"),
        ("chosen_prob", 0.5, {"loss_type": "robust"}, "row 3: 'chosen_prob' is 0.5, and robust needs it above"),
        ("margin", 1, {"loss_type": ["sigmoid", "ipo"]}, "margin, which has no place in the loss ipo"),
        ("chosen_prob", 1, {"loss_type": "hinge"}, "chosen_prob, which has no place in the loss hinge"),
    ],
)
def test_what_cannot_be_applied_is_refused(data_of, column, value, keys, message):
    rows, mapping = tiny.with_values(PAIRS, column)
    rows[2][column] = value
    with pytest.raises(dist_pref.UsageError, match=message):
        data_of(rows, **mapping, **keys)


@pytest.fixture
def manuals_losses(monkeypatch):
    dist_pref.Config()  # registers the built-in losses
    monkeypatch.setattr(registry, "_LOSSES", dict(registry._LOSSES))
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/losses.md").read_text(), re.DOTALL):
        if "qrpo" in code:
            exec(code, {})


@pytest.fixture
def scores_of(tmp_path, model_pair):
    def scores_of(rows, **keys):
        name, file = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "scores.jsonl"
        keys |= {"dataset_name": name, "scores_path": str(file), "bf16": False, "use_cpu": True}
        dist_pref.evaluate(dist_pref.Config(**model_pair(), **keys))
        return [json.loads(line) for line in file.read_text().splitlines()]

    return scores_of


@torch.no_grad()
def qrpo(models, prompt, answers, quantiles, beta):
    """From the paper, with its approximation of the partition function, beta exp(1 / beta)."""
    ratios = torch.stack([oracle.logratio(*models, prompt, *answer) for answer in answers])
    return ((torch.tensor(quantiles) - beta * math.log(beta * math.exp(1 / beta)) - beta * ratios) ** 2).mean().item()


def test_the_manuals_qrpo_reads_two_columns(manuals_losses, scores_of, model_pair):
    rows = [row | {"chosen_quantile_reward": 1 - n / 20, "low": n / 10} for n, row in enumerate(PAIRS)]
    lines = scores_of(rows, loss_type="qrpo", beta=0.2, dataset_columns={"rejected_quantile_reward": "low"})
    models = list(map(oracle.load, model_pair().values()))
    for row, line in zip(rows, lines, strict=True):
        answers = [(row[side], None) for side in ("chosen_ids", "rejected_ids")]
        want = qrpo(models, row["prompt_ids"], answers, [row["chosen_quantile_reward"], row["low"]], 0.2)
        assert line["loss"] == pytest.approx(want, rel=1e-4)
    with pytest.raises(dist_pref.UsageError, match="reads the column 'chosen_quantile_reward', but the data has only"):
        scores_of(PAIRS, loss_type="qrpo")
    with pytest.raises(dist_pref.UsageError, match="which a batch lacks"):
        dist_pref.PreferenceLoss(*models, loss_type="qrpo")


def test_the_manuals_qrpo_reads_a_lists_scores(manuals_losses, scores_of, model_pair):
    rows, models = tiny.ranked_rows(5), list(map(oracle.load, model_pair().values()))
    for row, line in zip(rows, scores_of(rows, loss_type="list_qrpo", beta=0.2), strict=True):
        scores, answers = row["scores"], zip(row["completions_ids"], row["completions_mask"], strict=True)
        quantiles = [sum(other <= own for other in scores) / len(scores) for own in scores]
        assert line["loss"] == pytest.approx(qrpo(models, row["prompt_ids"], answers, quantiles, 0.2), rel=1e-4)


def test_values_follow_their_answers_and_a_list_of_two_keeps_its_scores(manuals_losses, data_of, scores_of, policy):
    dist_pref.register_loss("sums", columns=["scores", "cost"])(
        lambda pairs, _: pairs.values["scores"][0] + 100 * pairs.values["cost"][1]
    )
    two = {"prompt_ids": [5], "completions_ids": [[6], [7]], "scores": [3, 8], "cost": [1, 2]}
    three = {"prompt_ids": [5], "completions_ids": [[6], [7], [8]], "scores": [4, 4, 7], "cost": "[3, 5, 9]"}
    assert [line["loss"] for line in scores_of([two, three], loss_type="sums")] == [108, 407]
    assert len({data_of([two | {"scores": [3, best]}], loss_type="sums").digest for best in (8, 9)}) == 2
    config = dist_pref.Config(**policy, dataset_name=data_of([two], loss_type="sums").label, loss_type="sums")
    (shown,) = map(json.loads, inspect_lines(config, as_json=True))
    assert shown == two | {"completions_ids": [[7], [6]], "scores": [8, 3], "cost": [2, 1]}


def test_the_scores_keep_each_rows_id(scores_of):
    ids = ["007", 0, None, "é\n", {"set": "a"}, 2**70, 1.5]
    rows = [row | {"id": own, "uid": n} for n, (row, own) in enumerate(zip(PAIRS, ids, strict=True))]
    assert [line.get("id") for line in scores_of(rows)] == ids
    assert [line["id"] for line in scores_of(rows, dataset_columns={"id": "uid"})] == list(range(7))
