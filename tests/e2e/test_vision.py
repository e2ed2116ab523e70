"""Vision-language models, against the oracle that gives the processor one whole sequence at a time."""

import shutil
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import dist_pref
from dist_pref.cli.check.command import check
from tests import oracle, tiny
from tests.parity import DEVICES, assert_equals_oracle, assert_same_metrics, assert_same_run, run
from tests.tiny_vision import as_conversation, rows_with_images
from tests.vision_families import FAMILIES, SIZES

SHARE_PROMPTS = (
    "llava",
    "llava_next",
    "llava_onevision",
    "pixtral",
    "idefics3",
    "mistral3",
    "internvl",
    "lfm2_vl",
    "glm4v",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
)


@pytest.fixture
def llava(model_pair):
    return model_pair("llava") | {"use_cpu": True, "disable_tqdm": True}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_kind_of_model(tmp_path, model_pair, log, kind, device):
    counts = [1] * 7 if kind == "mllama" else [1, 0, 2, 0, 0, 0, 1]
    rows, models = rows_with_images(tmp_path, counts), model_pair(kind)
    config = run(tmp_path, list(map(as_conversation, rows)), device, **models, learning_rate=0.1)
    assert f"Layout: {'shared_prompt' if kind in SHARE_PROMPTS else 'padded'}" in log.text and "Head: fused" in log.text
    # Convolutions on a GPU round their inputs to 10 bits.
    tolerance = 1e-4 if device == "cpu" else 5e-3
    assert_equals_oracle(config, [oracle.with_images(config.output_dir, row) for row in rows], device, tolerance)


def test_a_model_that_cannot_be_sized_still_trains(tmp_path, llava, log, monkeypatch):
    monkeypatch.setattr("dist_pref.models.sizes.Sizes.of_spec", lambda *_: 1 / 0)
    rows = rows_with_images(tmp_path, [1, 0, 2, 0])
    config = run(tmp_path, list(map(as_conversation, rows)), **llava, plan_steps=True, learning_rate=0.1)
    assert "planned without the model's sizes" in log.text
    assert_equals_oracle(config, [oracle.with_images(config.output_dir, row) for row in rows], "cpu", 1e-4)


def test_probing_cross_attention_reads_nothing_out_of_range(tmp_path, model_pair, log):
    """On the CPU the probe would catch the error. On a GPU it would end the process."""
    errors = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            try:
                return function(*args, **kwargs or {})
            except IndexError as error:
                errors.append(error)
                raise

    with Watching():
        run(tmp_path, list(map(as_conversation, rows_with_images(tmp_path, [1]))), **model_pair("mllama"))
    assert not errors and "Layout: padded" in log.text


@pytest.mark.parametrize(
    "counts, keys, message",
    [
        ([1, 0], {}, "row 2: the row has 0 images.*exactly one"),
        ([1, 2], {}, "row 2: the row has 2 images.*exactly one"),
        ([1, 1], {"streaming": True, "max_steps": 1, "num_train_epochs": 3}, "leave streaming off"),
    ],
)
def test_cross_attention_to_images_needs_one_in_every_row(tmp_path, model_pair, counts, keys, message):
    with pytest.raises(dist_pref.UsageError, match=message):
        run(tmp_path, rows_with_images(tmp_path, counts), **model_pair("mllama"), **keys)


def test_an_adapter_with_an_embedding_longer_than_the_head_leaves_the_head_alone(tmp_path, model_pair):
    rows = rows_with_images(tmp_path, [1, 1])
    lora = {"use_peft": True, "lora_target_modules": "q_proj", "lora_modules_to_save": "embed_tokens"}
    adapter = run(tmp_path, rows, **model_pair("mllama"), **lora).output_dir
    config = run(
        tmp_path, list(map(as_conversation, rows)), model_name_or_path=adapter, output_dir=str(tmp_path / "on")
    )
    assert_equals_oracle(config, [oracle.with_images(adapter, row) for row in rows])


def test_a_prompt_with_as_many_tokens_as_its_image_has_patches(tmp_path, model_pair):
    rows, models = rows_with_images(tmp_path, [1, 1]), model_pair("gemma4")
    first = oracle.with_images(models["model_name_or_path"], rows[0])
    rows[0]["prompt"] += "?" * (first["chosen_ids_others"]["pixel_values"].shape[1] - len(first["prompt_ids"]))
    config = run(tmp_path, list(map(as_conversation, rows)), **models, learning_rate=0.1)
    assert_equals_oracle(config, [oracle.with_images(config.output_dir, row) for row in rows])


def test_a_processor_that_does_not_fit_the_model_is_named(tmp_path, llava):
    path = shutil.copytree(llava["model_name_or_path"], tmp_path / "model")
    AutoProcessor.from_pretrained(path, num_additional_image_tokens=0).save_pretrained(path)
    with pytest.raises(dist_pref.UsageError, match="its processor is the model's"):
        run(tmp_path, rows_with_images(tmp_path, [1, 0]), model_name_or_path=str(path))


def test_an_image_is_encoded_once_for_each_pair(tmp_path, llava):
    encoded = []

    def note(module, _, output):
        if isinstance(module, torch.nn.Conv2d) and torch.is_grad_enabled():
            encoded.append(len(output))

    with torch.nn.modules.module.register_module_forward_hook(note):
        run(tmp_path, rows_with_images(tmp_path, [1, 2, 1]), **llava)
    assert encoded == [4]


@pytest.mark.parametrize("form", ["text", "parts", "sharegpt", "relative-path", "parquet"])
def test_ways_to_give_an_image(tmp_path, llava, form):
    (row,) = rows_with_images(tmp_path, [1])
    parts = [{"type": "image", "text": None}, {"type": "text", "text": row["prompt"]}]
    turns = {side: {"from": "gpt", "value": row[side]} for side in ("chosen", "rejected")}
    written = {
        "parts": row | {"prompt": [{"role": "user", "content": parts}]},
        "sharegpt": turns
        | {"conversations": [{"from": "human", "value": "<image>" + row["prompt"]}], "images": row["images"]},
        "relative-path": {key: row[key] for key in ("prompt", "chosen", "rejected")}
        | {"image": Path(row["images"][0]).name},
    }.get(form, row)
    file = tiny.write_rows(tmp_path / "rows.jsonl", [written])
    if form == "parquet":
        table = datasets.Dataset.from_list(
            [row | {"images": [{"bytes": Path(row["images"][0]).read_bytes(), "path": None}]}]
        )
        table.cast_column("images", datasets.List(datasets.Image())).to_parquet(file := str(tmp_path / "rows.parquet"))
    paths = llava["model_name_or_path"], llava["ref_model_name_or_path"]
    _, want = oracle.score(*map(oracle.load, paths), [oracle.with_images(paths[0], row)])
    assert_same_metrics(dist_pref.evaluate(dist_pref.Config(**llava, dataset_name=file)), want, prefix="eval_")


def test_precomputed_scores_follow_the_pixels(tmp_path, llava):
    first, second = rows_with_images(tmp_path, [1, 1])
    keys = llava | {"precompute_ref_log_probs": True, "ref_cache_dir": str(tmp_path / "cache")}
    scores = []
    for _ in range(2):
        scores.append(
            dist_pref.evaluate(dist_pref.Config(**keys, dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", [first])))
        )
        Path(first["images"][0]).write_bytes(Path(second["images"][0]).read_bytes())
    assert scores[0]["eval_logps/chosen"] != scores[1]["eval_logps/chosen"]
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_truncation_never_cuts_an_image(tmp_path, llava, log):
    rows = rows_with_images(tmp_path, [1, 5])
    run(tmp_path, rows, **llava, max_length=50, truncation_mode="keep_end")
    assert "1 dropped: keep_end would cut a prompt that holds an image; raise max_length (first: row 2)" in log.text


@pytest.mark.parametrize(
    "change, message",
    [
        ({"images": ["absent.png"]}, "row 1: cannot read the image 'absent.png'"),
        ({"images": ["rows.jsonl"]}, "row 1: cannot read the image"),
        ({"prompt": "<image><image>?"}, "a place for 2 images, but the 'images' column holds 1"),
        ({"prompt": "<image>?", "images": []}, "the row has no image"),
        ({"chosen": [{"role": "assistant", "content": [{"type": "image"}]}]}, "images belong in the prompt"),
    ],
)
def test_a_bad_row_is_named(tmp_path, llava, change, message):
    with pytest.raises(dist_pref.UsageError, match=message):
        run(tmp_path, [rows_with_images(tmp_path, [1])[0] | change], **llava)


def test_a_run_with_unused_weights_resumes(tmp_path, llava):
    rows, keys = (
        rows_with_images(tmp_path, [1] * 6),
        llava | {"optim": "adamw", "save_strategy": "steps", "save_steps": 1},
    )
    unbroken = run(tmp_path, rows, **keys)
    again = {"resume_from_checkpoint": str(tmp_path / "out/checkpoint-1"), "output_dir": str(tmp_path / "again")}
    assert_same_run(run(tmp_path, rows, **keys, **again), unbroken)


def test_a_model_trained_on_text_keeps_its_processor(tmp_path, model_pair):
    config = run(tmp_path, tiny.random_rows(3), **model_pair("gemma3"))
    assert hasattr(AutoProcessor.from_pretrained(config.output_dir), "image_processor")


def test_a_tower_that_text_does_not_need_is_kept_on_request(tmp_path, loaded):
    text = SIZES | {
        "vocab_size": tiny.VOCAB,
        "layer_types": ["full_attention"] * 2,
        "num_key_value_heads": 1,
        "head_dim": 128,
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    path, rows = (
        tiny.save_random(tmp_path / "model", AutoModelForImageTextToText, config, tiny.make_tokenizer(), 0),
        tiny.random_rows(3),
    )
    keys = {"overwrite_output_dir": True, "learning_rate": 0.1}
    assert_equals_oracle(
        run(tmp_path, rows, hooks=[loaded], model_name_or_path=path, keep_vision_tower=True, **keys), rows
    )
    assert hasattr(loaded[0].policy.model.model.visual, "blocks")


def test_qlora_with_a_projector_that_is_trained_whole(tmp_path, llava):
    keys = {
        "use_peft": True,
        "load_in_4bit": True,
        "lora_modules_to_save": "multi_modal_projector",
        "lora_target_modules": "q_proj",
    }
    config = run(tmp_path, rows_with_images(tmp_path, [1, 1]), **llava, **keys)
    name = "model.multi_modal_projector.linear_1.weight"
    trained = load_file(f"{config.output_dir}/adapter_model.safetensors")[f"base_model.model.{name}"]
    assert 0 < (trained - oracle.load(config.model_name_or_path).get_parameter(name)).norm() < 0.1


def test_lora_saves_the_processor_and_passes_check(tmp_path, llava):
    config = run(
        tmp_path, rows_with_images(tmp_path, [1, 1, 0]), **llava, use_peft=True, lora_target_modules="all-linear"
    )
    assert hasattr(AutoProcessor.from_pretrained(config.output_dir), "image_processor")
    assert all(row.passes for row in check(config))
