"""Checkpoints as models, and merged adapters."""

import json
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import save_file
from transformers import AutoTokenizer

import dist_pref
from dist_pref.backends.checkpoints import read_weights
from dist_pref.cli.main import main
from dist_pref.training.checkpoint.folders import export_workspace
from tests import oracle, tiny
from tests.e2e.test_saved_models import ADAM, BF16, ROWS, save_bf16_model, save_vision_model, tensors
from tests.faults import InStep
from tests.parity import assert_equals_oracle, load, run

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "learning_rate": 0.1}
LORA = {"use_peft": True, "lora_target_modules": "all-linear"}
IDS = torch.arange(20, 40)[None]


def export(source, folder, *flags):
    assert main(["export", str(source), "--output_dir", str(folder), *map(str, flags)]) == 0
    return folder


def assert_same_tensors(got, want):
    torch.testing.assert_close(tensors(got), tensors(want), rtol=0, atol=0)


@pytest.mark.parametrize(
    "save, keys",
    [
        (tiny.save_model, {}),
        (save_bf16_model, ADAM | BF16 | {"max_steps": 2}),
        (save_bf16_model, ADAM | BF16 | {"max_steps": 2, "optim": "adamw_8bit"}),
        (lambda folder: tiny.save_model(folder, tied=True), LORA),
        (lambda folder: tiny.save_adapter(folder, tiny.save_model(folder / "base")), {}),
        (lambda folder: save_vision_model(folder, "qwen3_5"), {}),
        (lambda folder: save_vision_model(folder, "gemma3"), LORA),
        (tiny.save_model, LORA | {"load_in_4bit": True}),
    ],
    ids=["full", "bf16", "8bit", "lora", "adapter", "qwen3_5", "gemma3-lora", "qlora"],
)
def test_the_last_checkpoint_exports_as_the_saved_model(tmp_path, save, keys):
    config = run(tmp_path, ROWS, model_name_or_path=save(tmp_path / "model"), **SAVING | keys)
    os.remove(config.dataset_name)
    folder = export(tmp_path / "out/checkpoint-2", tmp_path / "exported")
    assert_same_tensors(folder, config.output_dir)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        assert all((folder / name).read_text() == file.read_text() for file in Path(config.output_dir).glob(name))


@pytest.mark.parametrize(
    "kind, keys",
    [
        ("llama", {}),
        ("llama", {"use_dora": True, "dtype": "bfloat16"}),
        ("tied", {"lora_modules_to_save": "lm_head"}),
        ("tied", {"lora_target_modules": ["q_proj", "embed_tokens"]}),
        ("tied", {"lora_trainable_token_indices": [20, 21]}),
        ("qwen3_5", {}),
    ],
)
def test_a_merged_model_gives_the_adapters_logits(tmp_path, kind, keys):
    model = tmp_path / "model"
    save_vision_model(model, kind) if kind == "qwen3_5" else tiny.save_model(model, tied=kind == "tied")
    config = run(tmp_path, ROWS, model_name_or_path=str(model), **SAVING | LORA | keys)
    want, before = (oracle.load(each)(input_ids=IDS).logits for each in (config.output_dir, model))
    for source in (tmp_path / "out", tmp_path / "out/checkpoint-2"):
        folder = export(source, tmp_path / f"merged-{source.name}", "--merge_adapter")
        got = oracle.load(folder)(input_ids=IDS).logits
        assert not (folder / "adapter_config.json").exists() and (got - want).norm() < 1e-3 * (want - before).norm()
        assert tensors(model).keys() <= tensors(folder).keys()


def test_a_merge_unties_every_embedding_of_an_encoder_decoder(tmp_path, model_pair):
    keys = {"use_peft": True, "lora_target_modules": ["q_proj", "lm_head"]}
    config = run(tmp_path, ROWS, model_name_or_path=model_pair("bart")["model_name_or_path"], **SAVING | keys)
    folder = export(config.output_dir, tmp_path / "merged", "--merge_adapter")
    got, want = (oracle.load(each)(input_ids=IDS, decoder_input_ids=IDS).logits for each in (folder, config.output_dir))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_a_merge_refuses_a_base_model_that_has_changed(tmp_path, model_pair, capsys):
    start, other = model_pair().values()
    config = run(tmp_path, ROWS[:6], model_name_or_path=shutil.copytree(start, str(tmp_path / "model")), **LORA)
    shutil.copytree(other, tmp_path / "model", dirs_exist_ok=True)
    assert main(["export", config.output_dir, "--merge_adapter", "--output_dir", str(tmp_path / "merged")]) == 2
    assert "not the model that the run started from" in capsys.readouterr().err
    export(config.output_dir, tmp_path / "merged", "--merge_adapter", "--model_name_or_path", start)
    assert torch.equal(tensors(tmp_path / "merged")["lm_head.weight"], tensors(start)["lm_head.weight"])


def test_an_earlier_runs_model_is_not_taken_for_an_unfinished_ones(tmp_path, policy, capsys):
    config = run(tmp_path, ROWS[:3], **policy)
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, ROWS, hooks=[InStep(2, lambda: 1 / 0)], **policy, overwrite_output_dir=True)
    assert main(["export", config.output_dir, "--output_dir", str(tmp_path / "new")]) == 2
    assert "did not finish" in capsys.readouterr().err


def test_an_adapter_is_merged_into_a_4_bit_base_without_rounding(tmp_path, policy):
    quantised = load(dist_pref.Config(**policy, load_in_4bit=True, use_cpu=True), policy["model_name_or_path"])
    for each in (quantised, tiny.make_tokenizer()):
        each.save_pretrained(tmp_path / "base")
    config = run(tmp_path, ROWS, model_name_or_path=str(tmp_path / "base"), **SAVING | LORA)
    folder = export(config.output_dir, tmp_path / "merged", "--merge_adapter")
    assert "quantization_config" not in (folder / "config.json").read_text()
    got, want = (oracle.load(each)(input_ids=IDS).logits for each in (folder, config.output_dir))
    assert (got - want).norm() < 1e-3 * (want - quantised(input_ids=IDS).logits).norm()


@pytest.mark.parametrize("first", [{}, LORA])
def test_a_checkpoint_serves_as_a_model_even_after_it_is_deleted(tmp_path, policy, first):
    config = run(tmp_path, ROWS, **policy, **SAVING | first, output_dir=str(tmp_path / "first"))
    second = run(tmp_path, ROWS[:6], model_name_or_path=str(tmp_path / "first/checkpoint-2"), use_peft=True, **SAVING)
    shutil.rmtree(tmp_path / "first/checkpoint-2")
    assert_same_tensors(export(tmp_path / "out/checkpoint-2", tmp_path / "exported"), second.output_dir)
    assert_equals_oracle(second.model_copy(update={"model_name_or_path": config.output_dir}), ROWS[:6])


def test_a_run_gives_its_result_or_else_its_newest_checkpoint(tmp_path, policy):
    (template := tmp_path / "chat.jinja").write_text("{{ messages }}")
    config = run(tmp_path, ROWS, **policy, **SAVING, chat_template_path=str(template))
    assert_same_tensors(finished := export(config.output_dir, tmp_path / "finished"), config.output_dir)
    template.unlink(), (tmp_path / "out/model.safetensors").unlink()
    assert_same_tensors(newest := export(config.output_dir, tmp_path / "newest"), finished)
    assert AutoTokenizer.from_pretrained(newest).chat_template == "{{ messages }}"
    assert (finished / "README.md").exists() and not (newest / "README.md").exists()


@pytest.mark.parametrize(
    "flags, library, kind",
    [
        ([], "peft", "A LoRA adapter for"),
        (["--save_dtype", "bfloat16"], "peft", "A LoRA adapter for"),
        (["--merge_adapter"], "transformers", "A merged LoRA fine-tune of"),
    ],
)
def test_a_result_is_exported_with_its_card_and_without_the_users_readme(tmp_path, policy, flags, library, kind):
    (out := tmp_path / "out").mkdir()
    (out / "README.md").write_text("private notes")
    run(tmp_path, ROWS, **policy, **SAVING | LORA)
    folder = export(out, tmp_path / "shipped", *flags)
    card = ModelCard.load(folder / "README.md")
    assert card.data.library_name == library and kind in card.text and "for 2 steps" in card.text
    assert (folder / "curves.png").read_bytes() == (out / "curves.png").read_bytes()
    (out / "MODEL_CARD.md").unlink()
    assert not (export(out, tmp_path / "bare", *flags) / "README.md").exists()


@pytest.mark.parametrize("changed", ["weights", "scale"])
def test_a_changed_adapter_is_exported_as_it_is_and_without_the_runs_card(tmp_path, policy, capsys, changed):
    out = Path(run(tmp_path, ROWS, **policy, **SAVING | LORA).output_dir)
    if changed == "weights":
        save_file({name: each / 2 for name, each in tensors(out).items()}, out / "adapter_model.safetensors")
    else:
        file = out / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": 1}))
    assert_same_tensors(folder := export(out, tmp_path / "shipped"), out)
    assert not (folder / "README.md").exists() and "README.md behind" in capsys.readouterr().err
    assert main(["export", str(out), "--output_dir", str(tmp_path / "cast"), "--save_dtype", "float32"]) == 2
    assert "have changed since the run" in capsys.readouterr().err


def test_a_card_that_peft_has_filled_with_paths_is_not_exported(tmp_path, policy):
    out = Path(run(tmp_path, ROWS, **policy, **SAVING | LORA).output_dir)
    oracle.load(out).create_or_update_model_card(out)
    assert policy["model_name_or_path"] in (out / "README.md").read_text()
    assert not (export(out, tmp_path / "shipped", "--merge_adapter") / "README.md").exists()


def test_an_export_refuses_what_would_be_wrong_or_lost(tmp_path, model_pair, capsys):
    start, other = model_pair().values()
    run(tmp_path, ROWS, model_name_or_path=shutil.copytree(start, str(tmp_path / "model")), **SAVING)
    shutil.rmtree(tmp_path / "model")
    refusals = {
        "is not empty": ["--output_dir", start],
        "has moved, give model_name_or_path": [],
        "not the model that the run started from": ["--model_name_or_path", other],
        "no adapter to merge": ["--model_name_or_path", start, "--merge_adapter"],
    }
    for message, flags in refusals.items():
        assert main(["export", str(tmp_path / "out/checkpoint-1"), "--output_dir", str(tmp_path / "new"), *flags]) == 2
        assert message in capsys.readouterr().err and not [*tmp_path.glob("new"), *tmp_path.glob(".export*")]
    export(tmp_path / "out/checkpoint-1", tmp_path / "new", "--model_name_or_path", start)


@pytest.mark.parametrize("name, dump", [(".metadata", pickle.dump), ("zero/mp_rank_00_model_states.pt", torch.save)])
def test_reading_weights_runs_no_code(tmp_path, name, dump):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / name).parent.mkdir(exist_ok=True)
    with (tmp_path / name).open("wb") as file:
        dump(MakesAFolder(), file)
    with pytest.raises(dist_pref.UsageError, match="Cannot read the weights"):
        list(read_weights(tmp_path))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_is_refused_once_its_base_is_overwritten(tmp_path, dtype):
    base = tiny.save_model(tmp_path / "base")
    config = run(tmp_path, ROWS, model_name_or_path=base, **SAVING | LORA)
    adapter, other = config.output_dir, tiny.save_model(tmp_path / "other")
    keys = {"dataset_name": config.dataset_name, "use_cpu": True, "dtype": dtype}

    def margin(policy, reference):
        models = {"model_name_or_path": str(policy), "ref_model_name_or_path": reference}
        return dist_pref.evaluate(dist_pref.Config(**keys, **models))["eval_rewards/margins"]

    assert margin(adapter, other) == pytest.approx(-margin(other, adapter)) != 0
    tiny.save_model(tmp_path / "base", drift=0.01)
    for use in (
        lambda: margin(adapter, other),
        lambda: margin(other, adapter),
        lambda: dist_pref.train(dist_pref.Config(**keys, model_name_or_path=adapter, output_dir=str(tmp_path / "on"))),
    ):
        with pytest.raises(dist_pref.UsageError, match="no longer the model that the adapter"):
            use()
    assert margin(export(adapter, tmp_path / "copy"), other) != 0


def test_an_adapters_base_is_still_checked_after_a_resume_that_did_not_finish(tmp_path):
    keys = SAVING | LORA | {"model_name_or_path": tiny.save_model(tmp_path / "base")}
    config = run(tmp_path, ROWS, **keys)
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, ROWS, hooks=[InStep(3, lambda: 1 / 0)], **keys | {"max_steps": 4}, resume_from_checkpoint=True)
    tiny.save_model(tmp_path / "base", drift=0.01)
    with pytest.raises(dist_pref.UsageError, match="no longer the model that the adapter"):
        run(tmp_path, ROWS, model_name_or_path=config.output_dir, output_dir=str(tmp_path / "on"))


def test_a_run_from_a_checkpoint_exports_after_that_is_overwritten(tmp_path, policy, capsys):
    first = run(tmp_path, ROWS, **policy, **SAVING)
    start, folder = f"{first.output_dir}/checkpoint-2", str(tmp_path / "second")
    second = run(tmp_path, ROWS, model_name_or_path=start, output_dir=folder, **SAVING | LORA)
    before = export(second.output_dir, tmp_path / "before", "--merge_adapter")
    run(tmp_path, ROWS, **policy, **SAVING | {"learning_rate": 0.2}, overwrite_output_dir=True)
    assert_same_tensors(export(f"{folder}/checkpoint-2", tmp_path / "after", "--merge_adapter"), before)
    assert (
        main(["inspect", "--model_name_or_path", f"{folder}/checkpoint-3", "--dataset_name", first.dataset_name]) == 2
    )
    assert "the run has checkpoint-1, checkpoint-2" in capsys.readouterr().err


def test_a_missing_checkpoint_stands_for_its_export_only_within_its_own_run(tmp_path, policy, capsys):
    first = run(tmp_path, ROWS, **policy, **SAVING)
    name = f"{first.output_dir}/checkpoint-1"
    words = ["inspect", "--model_name_or_path", name, "--dataset_name", first.dataset_name]
    assert main(words) == 0
    run(tmp_path, ROWS, **policy, **SAVING | {"max_steps": 3}, resume_from_checkpoint=True, save_total_limit=1)
    assert not os.path.exists(name) and main(words) == 0
    run(tmp_path, ROWS, **policy, **SAVING | {"save_steps": 2, "learning_rate": 0.2}, overwrite_output_dir=True)
    (kept,) = (tmp_path / "out").glob("model-at-step-1-*")
    assert main(words) == 2 and f"has been overwritten, give {kept}" in capsys.readouterr().err
    assert not [*(tmp_path / "out").glob(".*")]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("is_working_folder", [False, True])
def test_a_killed_export_leaves_no_half_of_a_model(tmp_path, policy, monkeypatch, number, is_working_folder):
    source = policy["model_name_or_path"]
    (folder := tmp_path / "empty").mkdir(mode=0o750)
    monkeypatch.chdir(folder if is_working_folder else tmp_path)

    def export_until_killed():
        sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), number))
        export(source, folder)

    (process := multiprocessing.get_context("fork").Process(target=export_until_killed)).start()
    process.join()
    assert process.exitcode in (-number, 128 + number) and not [*folder.glob("[!.]*")]
    assert bool([*tmp_path.rglob(".*")]) == (number == signal.SIGKILL)
    renames = []
    monkeypatch.setattr(Path, "rename", lambda path, target: renames.append(target) or os.rename(path, target))
    assert_same_tensors(export(source, folder), source)
    assert renames[-1] == folder / "config.json" if is_working_folder else renames == [folder]
    assert not [*tmp_path.rglob(".*")] and folder.stat().st_mode & 0o777 == 0o750 and Path.cwd().exists()


def test_an_export_in_progress_is_not_taken_for_a_killed_one(tmp_path, policy):
    with export_workspace(tmp_path) as workspace:
        (workspace / "model").mkdir()
        export(policy["model_name_or_path"], tmp_path / "other")
        assert (workspace / "model").exists()
