"""What peft can add to LoRA, new and continued, against the oracle on peft's own forward."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import dist_pref
from tests import tiny
from tests.families import models_of
from tests.parity import DEVICES, assert_equals_oracle, run

ROWS = tiny.random_rows(6)
TOKENS = sorted({token for row in ROWS for token in row["chosen_ids"]})[:8]
# In peft's keys.
EXTRAS = {
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "modules-to-save": {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
    "trainable-tokens": {"trainable_token_indices": TOKENS},
    "dora": {"use_dora": True},
    "dora-on-head": {"use_dora": True, "target_modules": ["q_proj", "lm_head"]},
}
ADDING_TOKENS = [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [272]}]


def as_config_keys(peft_keys):
    return {"use_peft": True, "lora_r": 4} | {
        key if key == "use_dora" else f"lora_{key}": value for key, value in peft_keys.items()
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("start, tied", [("new", False), ("saved", False), ("saved", True)])
@pytest.mark.parametrize("name", EXTRAS)
def test_extra(tmp_path, model_pair, log, name, start, tied, device):
    base = model_pair(tied=tied)["model_name_or_path"]
    keys = {"model_name_or_path": base} | as_config_keys(EXTRAS[name])
    if "dora" in name:  # a new one differs from its base by rounding, whose sign would decide the first accuracy
        keys |= model_pair(tied=tied)
    if start == "saved":
        keys = {"model_name_or_path": tiny.save_adapter(tmp_path / "adapter", base, **EXTRAS[name])}
    config = run(tmp_path, ROWS, device, **keys)
    assert ("Head: unfused" if name == "dora-on-head" else "Head: fused") in log.text
    assert_equals_oracle(config, ROWS, device)


@pytest.mark.parametrize(
    "tied, keys",
    [
        *[(tied, keys) for tied in (False, True) for keys in ADDING_TOKENS],
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"trainable_token_indices": {"embed_tokens": [272], "lm_head": [272]}}),
    ],
    ids=str,
)
def test_an_adapter_that_added_tokens(tmp_path, model_pair, tied, keys):
    model = AutoModelForCausalLM.from_pretrained(model_pair(tied=tied)["model_name_or_path"])
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"<new{index}>" for index in range(tiny.VOCAB + 3 - len(tokenizer))])
    torch.manual_seed(5)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapter = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, **keys))
    adapter.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    rows = [row | {"chosen_ids": [272, *row["chosen_ids"], 273]} for row in ROWS]
    assert_equals_oracle(run(tmp_path, rows, model_name_or_path=str(tmp_path / "adapter")), rows)


@pytest.mark.parametrize(
    "bases, message",
    [({"a": None}, "names no base model"), ({"a": "./a"}, "its own base"), ({"a": "b", "b": "a"}, "a -> b -> a")],
    ids=str,
)
def test_an_adapter_whose_config_leads_to_no_model_is_refused(tmp_path, policy, monkeypatch, bases, message):
    monkeypatch.chdir(tmp_path)
    for name, base in bases.items():
        file = Path(tiny.save_adapter(name, policy["model_name_or_path"]), "adapter_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": base}))
    with pytest.raises(dist_pref.UsageError, match=f"{message}.*Set base_model_name_or_path"):
        run(tmp_path, ROWS, model_name_or_path="a")


@pytest.mark.parametrize("as_adapter", [False, True])
def test_a_classifier_is_refused(tmp_path, model_pair, as_adapter):
    """With tied embeddings, its files lack nothing that a language model needs."""
    model = AutoModelForSequenceClassification.from_pretrained(model_pair(tied=True)["model_name_or_path"])
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS")) if as_adapter else model
    model.save_pretrained(tmp_path / "classifier")
    tiny.make_tokenizer().save_pretrained(tmp_path / "classifier")
    with pytest.raises(dist_pref.UsageError, match="not a language model, but a classifier"):
        run(tmp_path, ROWS, model_name_or_path=str(tmp_path / "classifier"))


def test_lora_on_a_router_that_is_no_plain_linear_layer_is_named(tmp_path, model_pair):
    models = model_pair("llama4_text", intermediate_size_mlp=48, num_local_experts=2)
    with pytest.raises(dist_pref.UsageError, match="only plain linear layers in lora_target_modules"):
        run(tmp_path, ROWS, **models, use_peft=True, lora_target_modules="all-linear")


def test_lora_on_stacked_experts(tmp_path, model_pair):
    base = model_pair("mixtral", num_local_experts=4)["model_name_or_path"]
    adapter = tiny.save_adapter(
        tmp_path / "adapter", base, target_modules=["q_proj"], target_parameters=["experts.down_proj"]
    )
    assert_equals_oracle(run(tmp_path, ROWS, model_name_or_path=adapter), ROWS)
    keys = {"use_peft": True, "lora_target_modules": "all-linear", "overwrite_output_dir": True, "learning_rate": 0.1}
    assert_equals_oracle(run(tmp_path, ROWS, model_name_or_path=base, **keys), ROWS)


@pytest.mark.parametrize("device", DEVICES)
def test_qlora(tmp_path, policy, log, device):
    pytest.importorskip("bitsandbytes")
    keys = as_config_keys({"target_modules": ["q_proj", "down_proj"]})
    config = run(tmp_path, ROWS, device, **policy, **keys, load_in_4bit=True)
    assert "Head: fused" in log.text and "Layout: shared_prompt" in log.text
    assert_equals_oracle(config, ROWS, device)


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
        {"lora_target_modules": "q_proj", "lora_target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ],
)
def test_an_adapter_on_experts_trains_on_under_the_same_keys(tmp_path, model_pair, keys):
    keys, rows = keys | {"use_peft": True}, tiny.random_rows(3)
    first = run(tmp_path, rows, **models_of(model_pair, "qwen3-moe"), **keys)
    if "lora_target_parameters" in keys:
        keys["lora_target_parameters"] = keys["lora_target_parameters"][::-1]
    keys |= {"ref_model_name_or_path": first.ref_model_name_or_path, "output_dir": str(tmp_path / "on")}
    assert_equals_oracle(run(tmp_path, rows, model_name_or_path=first.output_dir, **keys), rows)


def test_a_target_parameter_that_the_model_lacks_is_refused(tmp_path, model_pair):
    keys = {"use_peft": True, "lora_target_parameters": ["experts.down_proj", "expert.typo"]}
    with pytest.raises(dist_pref.UsageError, match=r"names expert\.typo"):
        run(tmp_path, tiny.random_rows(3), **models_of(model_pair, "qwen3-moe"), **keys)


@pytest.mark.parametrize(
    "keys, gib",
    [({}, 0.75), ({"lora_target_modules": ["q_proj", "lm_head"]}, 3), ({"lora_modules_to_save": ["lm_head"]}, 3)],
    ids=["frozen", "adapted", "copied"],
)
def test_a_head_that_an_adapter_trains_gets_all_of_its_memory_reserved(tmp_path, policy, loaded, keys, gib):
    run(tmp_path, tiny.random_rows(1), hooks=[loaded], **policy, **keys, use_peft=True, head_memory_gib=3)
    assert loaded[0].policy.budget.reserve.head_bytes == gib * 2**30
