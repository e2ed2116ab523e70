"""Flags, config files, and the config's refusals."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import dist_pref
from dist_pref.cli.flags import parse_flags
from dist_pref.cli.main import main
from dist_pref.training.config import Config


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
        (["eval", "."], "is a folder, not a config"),
    ],
)
def test_a_bad_command_is_refused(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err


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


def test_help_into_a_closed_pipe_prints_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        command = [sys.executable, "-m", "dist_pref", "train", "--help"]
        assert subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE).stderr == b""


@pytest.mark.parametrize(
    "command, flag", [("export", "--merge_adapter [false]"), ("estimate", "--gpu [h100]"), ("measure", "--steps [10]")]
)
def test_a_commands_help_lists_its_own_flags(capsys, command, flag):
    assert main([command, "--help"]) == 0
    shown = capsys.readouterr().out
    assert flag in shown and "--beta" not in shown and "None" not in shown


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_r": 16},
        {"bnb_4bit_quant_type": "nf4"},
        {"ref_model_sync_steps": 512},
        {"streaming_buffer_size": 10_000},
        {"simpo_gamma": 0.5},
        {"f_alpha_divergence_coef": 0.5},
        {"adam_beta2": 0.999, "optim": "sgd"},
        {"lora_dropout": 0.05, "use_peft": True},
        {"save_steps": 500, "save_strategy": "epoch"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_default_that_would_be_ignored_is_refused(keys):
    with pytest.raises(dist_pref.UsageError, match=next(iter(keys))):
        dist_pref.Config(model_name_or_path="model", **keys)


def test_a_default_that_asks_for_nothing_is_taken():
    off = {"use_dora": False, "label_smoothing": 0.0, "ref_cache_dir": None, "f_divergence_type": "reverse_kl"}
    assert dist_pref.Config(model_name_or_path="model", loss_type="apo_zero", cpu_offload="none", **off).beta == 0.1


@pytest.mark.parametrize("words", ["--version", "--help", "train --model_name_or_path any --lerning_rate 1"])
def test_quick_answers_import_no_large_library(words):
    code = "import sys; from dist_pref.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, *words.split()], capture_output=True, text=True, check=True)
    imported = set(result.stdout.splitlines()[-1].split())
    assert "dist_pref.training.config" in imported and not imported & {"torch", "transformers", "datasets"}


def test_a_resolved_config_opens_with_a_line_deleted(tmp_path):
    keys = dist_pref.Config(model_name_or_path="model", beta=0.3).resolved()
    del keys["run_name"]
    (tmp_path / "dist_pref.yaml").write_text(yaml.safe_dump(keys))
    assert dist_pref.Config.from_file(tmp_path / "dist_pref.yaml").beta == 0.3


def test_only_a_dump_of_a_config_may_hold_options_that_have_no_effect(tmp_path):
    dump = dist_pref.Config(model_name_or_path="model", beta=0.3).model_dump()
    assert dist_pref.Config(**dump).beta == 0.3 and not dist_pref.Config(**dump).is_given("lora_r")
    with pytest.raises(dist_pref.UsageError, match="from a newer dist_pref"):
        dist_pref.Config(**dump | {"format_version": 2})
    del dump["format_version"]
    with pytest.raises(dist_pref.UsageError, match="has no effect"):
        dist_pref.Config(**dump)
