"""A result has its source's dtypes, and every way from float32 to 16 bits keeps a small update."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import dist_pref
from dist_pref.backends.checkpoints import read_weights
from dist_pref.kernels.rounding import rounded
from dist_pref.models.load import LoadSpec, adapt, load_base_model
from dist_pref.models.source import ModelSource
from dist_pref.parallel.world import World
from dist_pref.training.setup.objects import Objects
from dist_pref.training.setup.sources import Sources
from tests import oracle, stored, tiny
from tests.e2e.test_export import LORA, assert_same_tensors, export
from tests.e2e.test_objects import config_in
from tests.e2e.test_saved_models import ADAM, ROWS, save_vision_model, tensors
from tests.parity import run

SMALL = ADAM | {"learning_rate": 1e-5, "max_steps": 2, "save_strategy": "steps"}
NORM = "model.norm.weight"


def save_in(folder, dtype, kind="llama", **overrides):
    """With one tensor in float32, and a config that tells nothing of either dtype."""
    return stored.edit(
        tiny.save_model(folder, kind, **overrides),
        lambda each: {name: each[name] if name == NORM else each[name].to(dtype) for name in each},
    )


def dtypes(folder):
    return {name: tensor.dtype for name, tensor in tensors(folder).items()}


def assert_rounded(got, masters, start):
    """By the rule, and so with the update, of which rounding to nearest would lose most."""
    assert all(torch.equal(got[name], rounded(masters[name], name, got[name].dtype)) for name in masters)
    ours, exact = (
        torch.cat([(each[key].float() - start[key]).flatten() for key in masters]) for each in (got, masters)
    )
    assert 0.9 < ours @ exact / (exact @ exact) < 1.1


@pytest.mark.parametrize(
    "stored_in, keys, saved_in",
    [
        (torch.bfloat16, {}, torch.bfloat16),
        (torch.float16, {}, torch.float16),
        (torch.bfloat16, {"dtype": "bfloat16"}, torch.bfloat16),
        (torch.bfloat16, {"dtype": "bfloat16", "save_dtype": "float16"}, torch.float16),
    ],
)
def test_a_result_is_its_masters_rounded_once(tmp_path, stored_in, keys, saved_in):
    source = save_in(tmp_path / "model", stored_in, tied=True)
    out = Path(run(tmp_path, ROWS, model_name_or_path=source, **SMALL | keys).output_dir)
    assert dtypes(out) == dict.fromkeys(dtypes(source), saved_in) | {NORM: torch.float32}
    assert AutoModelForCausalLM.from_pretrained(out).dtype == saved_in
    assert_same_tensors(export(out / "checkpoint-2", tmp_path / "exported"), out)
    masters = export(out, tmp_path / "masters", "--save_dtype", "float32")
    assert set(dtypes(masters).values()) == {torch.float32}
    assert_rounded(tensors(out), tensors(masters), tensors(source))


def test_stacked_experts_and_a_routers_buffer_keep_their_dtypes(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    source = stored.edit(
        tiny.save_model(tmp_path / "model", "glm4_moe", **experts, moe_intermediate_size=16, first_k_dense_replace=1),
        lambda each: {
            name: each[name] if re.search(r"\.experts|correction", name) else each[name].half() for name in each
        },
    )
    assert dtypes(run(tmp_path, ROWS[:3], model_name_or_path=source).output_dir) == dtypes(source)


@pytest.mark.parametrize("source", ["out", "out/checkpoint-2"])
def test_a_merged_model_has_its_bases_dtypes_and_the_adapters_update(tmp_path, source):
    base = save_in(tmp_path / "model", torch.bfloat16)
    out = run(tmp_path, ROWS, model_name_or_path=base, **SMALL | LORA | {"learning_rate": 1e-4}).output_dir
    assert set(dtypes(out).values()) == {torch.float32}
    merged = export(tmp_path / source, tmp_path / "merged", "--merge_adapter")
    assert dtypes(merged) == dtypes(base)
    assert_rounded(tensors(merged), oracle.load(out).merge_and_unload().state_dict(), tensors(base))


def test_a_continued_adapter_keeps_its_dtype(tmp_path, policy):
    adapter = tiny.save_adapter(tmp_path / "adapter", policy["model_name_or_path"], modules_to_save=["lm_head"])
    start = {name: each.bfloat16() if "lora_" in name else each for name, each in tensors(adapter).items()}
    save_file(start, tmp_path / "adapter/adapter_model.safetensors")
    assert dtypes(run(tmp_path, ROWS[:3], model_name_or_path=adapter).output_dir) == dtypes(adapter)


def test_a_second_round_from_a_checkpoint_is_saved_in_the_originals_dtypes(tmp_path):
    source = save_in(tmp_path / "model", torch.bfloat16)
    first = run(tmp_path, ROWS, model_name_or_path=source, **SMALL, output_dir=str(tmp_path / "first")).output_dir
    second = run(tmp_path, ROWS[:3], model_name_or_path=f"{first}/checkpoint-2", learning_rate=0.0).output_dir
    (between,) = Path(first).glob("model-at-step-2-*")
    assert set(dtypes(between).values()) == {torch.float32}
    assert_same_tensors(second, first)


@pytest.mark.parametrize("loaded_in", [torch.bfloat16, torch.float16, torch.float32])
def test_a_callers_model_gets_the_masters_in_its_own_dtype(tmp_path, loaded_in):
    source = save_in(tmp_path / "model", torch.bfloat16)
    model, config = AutoModelForCausalLM.from_pretrained(source, dtype=loaded_in), config_in(tmp_path, **SMALL)
    start = {name: each.clone() for name, each in model.state_dict().items()}
    dist_pref.train(config, model=model, train_dataset=Dataset.from_list(ROWS))
    assert model.dtype == loaded_in and dtypes(config.output_dir) == dtypes(source)
    checkpoint = Path(config.output_dir, "checkpoint-2/engine")
    masters = dict(read_weights(checkpoint))
    assert_rounded(model.state_dict(), masters, start)


@pytest.mark.parametrize("kind", ["files", "loaded", "adapter"])
def test_a_float32_source_reaches_bfloat16_with_its_update_and_its_fingerprint(tmp_path, kind):
    start = tensors(base := save_in(tmp_path / "base", torch.bfloat16))
    masters = {name: each.float() + 2e-5 * torch.randn(each.shape) for name, each in start.items()}
    name = stored.edit(shutil.copytree(base, tmp_path / "moved"), lambda _: masters)
    nearest = stored.edit(
        shutil.copytree(base, tmp_path / "nearest"), lambda _: {k: masters[k].bfloat16() for k in masters}
    )
    if kind == "adapter":
        masters = {"lm_head.weight": masters["lm_head.weight"]}
        name, nearest = (tiny.save_adapter(tmp_path / each, base, modules_to_save=["lm_head"]) for each in "ab")
        for folder, head in {name: masters["lm_head.weight"], nearest: masters["lm_head.weight"].bfloat16()}.items():
            weights = {key: each.clone() for key, each in tensors(folder).items()}
            save_file(weights | {"base_model.model.lm_head.weight": head}, Path(folder, "adapter_model.safetensors"))

    def load(name, model=None):
        config, world = dist_pref.Config(model_name_or_path=name, dtype="bfloat16"), World.alone(on_gpu=False)
        spec = LoadSpec(Sources.open(config, Objects(model)).policy if model else ModelSource(name, config))
        return adapt(load_base_model(spec, world), spec, world)

    got = load(name, oracle.load(name) if kind == "loaded" else None)
    held = {key.replace(".modules_to_save.default", ""): each for key, each in got.model.state_dict().items()}
    assert got.model.dtype == torch.bfloat16 and got.fingerprint == load(nearest).fingerprint
    assert_rounded(held, masters, start)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_training_in_bfloat16_leaves_float32_towers_exact(tmp_path, kind):
    source = save_vision_model(tmp_path / "model", kind)
    before, after = map(
        tensors, (source, run(tmp_path, ROWS[:3], model_name_or_path=source, dtype="bfloat16").output_dir)
    )
    towers = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert len(towers) > 10 and all(torch.equal(before[name], after[name]) for name in towers)


def test_every_nested_config_names_the_saved_dtype(tmp_path):
    source = Path(save_vision_model(tmp_path / "model", "qwen3_5"))
    config = json.loads((source / "config.json").read_text())
    stored.edit(source, **{key: config[key] | {"torch_dtype": "float32"} for key in ("text_config", "vision_config")})
    out = Path(run(tmp_path, ROWS[:3], model_name_or_path=str(source), save_dtype="bfloat16").output_dir)
    text = (out / "config.json").read_text()
    assert text.count('dtype": "bfloat16"') >= 3 and '"float32"' not in text.replace('ssm_dtype": "float32"', "")
    assert {dtype for name, dtype in dtypes(out).items() if "mtp" not in name} == {torch.bfloat16}
