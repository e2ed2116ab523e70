"""The commands as a user runs them, and the config's refusals."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dist_pref.cli.flags import parse_flags
from dist_pref.cli.main import main
from dist_pref.training.config import Config
from tests import oracle, tiny
from tests.parity import PLAIN_SGD, assert_equals_oracle, assert_same_metrics

ROWS = tiny.random_rows(5)


def dist_pref(*words):
    result = subprocess.run([sys.executable, "-m", "dist_pref", *map(str, words)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_train_eval_and_inspect(tmp_path, model_pair):
    file, out = tmp_path / "run.yaml", tmp_path / "out"
    keys = PLAIN_SGD | model_pair() | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "beta": 0.5}
    file.write_text(yaml.safe_dump(keys | {"disable_tqdm": False}))

    trained = dist_pref("train", file, "--output_dir", out, "--beta", "0.2")
    assert trained.stdout == "" and "tokens/s" in trained.stderr and "Layout: shared_prompt" in trained.stderr
    assert_equals_oracle(Config(**keys | {"output_dir": str(out), "beta": 0.2}), ROWS)

    scores = json.loads(dist_pref("eval", file, "--model_name_or_path", out).stdout)
    _, want = oracle.score(oracle.load(out), oracle.load(keys["ref_model_name_or_path"]), ROWS, beta=0.5)
    assert all(name.startswith("eval_") for name in scores) and scores["eval_runtime"] > 0
    assert_same_metrics(scores, want, prefix="eval_")

    assert list(map(json.loads, dist_pref("inspect", "--json", file).stdout.splitlines())) == ROWS


def test_inspect_shows_the_scored_text(tmp_path, policy, capsys):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go", "chosen": " home", "rejected": "!"}])
    assert main(["inspect", "--model_name_or_path", policy["model_name_or_path"], "--dataset_name", data]) == 0
    assert "chosen, 5 tokens:\n    text:   ' home</s>'" in capsys.readouterr().out


def test_flags_and_yaml_agree(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "model_name_or_path: '007'\nlearning_rate: 1e-5\neval_strategy: no\n"
        "loss_type: [ipo, sft]\nloss_weights: [1, -0.5]\n"
        "max_length: null\nbf16: true\ngradient_checkpointing: false\nchat_template_kwargs: {enable_thinking: false}\n"
    )
    words = (
        "--model_name_or_path 007 --learning-rate=1e-5 --eval_strategy no --loss_type ipo,sft --loss_weights 1 -0.5 "
        '--max_length none --bf16 --gradient_checkpointing False --chat_template_kwargs {"enable_thinking":false}'
    )
    config = Config(**parse_flags(words.split()))
    assert config == Config.from_file(tmp_path / "run.yaml")
    assert (config.model_name_or_path, config.learning_rate, config.max_length) == ("007", 1e-5, None)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--learning_rat 1", "Unknown key 'learning_rat'. Did you mean 'learning_rate'?"),
        ("--loss_type sigmod", "Did you mean 'sigmoid'?"),
        ("--truncation_mode keep_ends", "Did you mean 'keep_end'?"),
        ("--report_to tensorbord", "Did you mean 'tensorboard'?"),
        ("--loss_type missing:loss", "PYTHONPATH"),
        ("--beta 0", "beta is '0': it should be greater than 0"),
        ("--beta nan", "finite"),
        ("--beta", "--beta needs a value"),
        ("--bf16 true run.yaml", "goes before the flags"),
        ("--per_device_train_batch_size 2.5", "valid integer"),
        ("--label_smoothing 0.5", "less than 0.5"),
        ("--loss_type hinge --label_smoothing 0.1", "label_smoothing has no effect on loss_type hinge"),
        ("--simpo_gamma 1", "simpo_gamma has no effect"),
        ("--loss_type exo_pair", "needs label_smoothing"),
        ("--loss_type sigmoid aot --f_divergence_type js_divergence", "aot is defined for reverse_kl only"),
        ("--f_alpha_divergence_coef 0.2", "needs f_divergence_type"),
        ("--loss_type aot --use_weighting", "remove use_weighting"),
        ("--loss_weights 1 2", "2 values for 1 losses"),
        ("--loss_type orpo --ref_model_name_or_path other", "reference-free"),
        ("--bf16 --fp16", "choose one"),
        ("--fp16 --dtype bfloat16", "fp16 needs float32 weights"),
        ("--optim sgd --adam_beta1 0.5", "no effect with optim: sgd"),
        ("--lr_scheduler_type constant --warmup_steps 5", "constant_with_warmup"),
        ('--lr_scheduler_kwargs {"min_lr":1}', "do not fit linear"),
        ("--eval_strategy epoch --eval_steps 5", "eval_steps has no effect"),
        ("--logging_steps 2.5", "whole number"),
        ("--rpo_alpha 1", "loss_type: [sigmoid, sft]"),
        ("--loss_type ./mine.py:loss", "not its path"),
        ("--reference_free --f_divergence_type forward_kl", "measures from the reference"),
        ("--max_steps 0", "max_steps is 0"),
    ],
)
def test_a_bad_config_is_refused_before_any_model_is_looked_for(flags, message, capsys):
    assert main(["train", "--model_name_or_path", "/no/such/model", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "words, message",
    [
        (["trian"], "Did you mean 'train'?"),
        (["train"], "model_name_or_path is required"),
        (["eval", "no.yaml"], "Cannot read the config"),
    ],
)
def test_a_bad_command_is_refused(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err


def test_evaluation_never_falls_back_on_the_training_data(tmp_path, policy, capsys):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    assert (
        main(
            ["train", "--model_name_or_path", policy["model_name_or_path"], "--dataset_name", data, "--eval_steps", "1"]
        )
        == 2
    )
    assert "no split 'test'" in capsys.readouterr().err


def test_a_repeated_key_is_refused_and_home_is_expanded(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("model_name_or_path: any\noutput_dir: ~/out\n")
    assert Config.from_file(file).output_dir == str(Path.home() / "out")
    file.write_text("beta: 0.1\nbeta: 0.2\n")
    with pytest.raises(ValueError, match="sets beta twice"):
        Config.from_file(file)


def test_help_lists_every_key(capsys):
    assert main(["train", "--help"]) == 0
    shown = capsys.readouterr().out
    assert all(f"--{key} [" in shown for key in Config.model_fields)
