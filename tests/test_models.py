"""Each kind of model is scored as its own forward scores it, in the layout it can run, or is refused."""

import math

import pytest
from safetensors.torch import load_file, save_file

import dist_pref
from tests import oracle, tiny
from tests.parity import (
    DEVICES,
    assert_as_close_as_unfused,
    assert_equals_oracle,
    read_metrics,
    run,
)

ROWS = tiny.random_rows(6)
GEMMA = {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9}
LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8,
    "v_head_dim": 16, "first_k_dense_replace": 2,
}  # fmt: skip
KINDS = {
    "window": ("mistral", {"sliding_window": 4}, "shared_prompt"),
    "soft-caps": ("gemma2", GEMMA | {"tied": True}, "shared_prompt"),
    "multiplier": ("cohere", {"logit_scale": 0.3}, "shared_prompt"),
    "divisor": ("granite", {"logits_scaling": 3.0}, "shared_prompt"),
    "head-bias": ("phi", {}, "shared_prompt"),
    "learned-positions": ("gpt2", {"tied": True}, "shared_prompt"),
    "latent-attention": ("deepseek_v3", LATENT, "shared_prompt"),
    "experts": ("mixtral", {"num_local_experts": 4}, "shared_prompt"),
    "convolution": ("lfm2", {"layer_types": ("conv", "full_attention")}, "padded"),
    "state-space": ("mamba", {}, "padded"),
    "alibi": ("bloom", {}, "padded"),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}, "padded"),
    "chunked": ("llama4_text", {"attention_chunk_size": 32, "intermediate_size_mlp": 96, "moe_layers": ()}, "padded"),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_kind_of_model(tmp_path, model_pair, log, kind, device):
    model_type, overrides, layout = KINDS[kind]
    config = run(tmp_path, ROWS, device, **model_pair(model_type, **overrides), learning_rate=0.1)
    assert f"Layout: {layout}" in log.text
    assert_equals_oracle(config, ROWS, device)


def test_soft_caps_in_the_padded_layout(tmp_path, model_pair):
    assert_equals_oracle(run(tmp_path, ROWS, **model_pair("gemma2", **GEMMA), layout="padded", learning_rate=0.1), ROWS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["window", "soft-caps", "latent-attention"])
def test_16_bits_are_as_close_to_the_oracle_as_the_unfused_model(tmp_path, model_pair, log, kind, precision, device):
    model_type, overrides, _ = KINDS[kind]
    rows = tiny.random_rows(6, longest=60)
    keys = {precision: True, "per_device_train_batch_size": 6, "beta": 0.01, "learning_rate": 1.0}
    config = run(tmp_path, rows, device, **model_pair(model_type, **overrides), **keys)
    assert f"Head: fused, in {'Triton' if device == 'cuda' else 'plain torch'}" in log.text
    assert_as_close_as_unfused(config, rows, device)


def test_a_leak_between_pairs_is_found_in_bfloat16(tmp_path, model_pair):
    model_type, overrides, _ = KINDS["convolution"]
    with pytest.raises(dist_pref.UsageError, match=r"mixes tokens outside attention\. Set layout: padded"):
        run(tmp_path, ROWS, **model_pair(model_type, **overrides), layout="shared_prompt", dtype="bfloat16")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind, rates", [("llama", ["attention_dropout"]), ("gpt2", ["attn_pdrop", "resid_pdrop"])])
def test_policy_and_reference_start_equal_in_bf16_with_dropout(tmp_path, kind, rates, device):
    path = tiny.save_model(tmp_path / "model", kind, **dict.fromkeys(rates, 0.1))
    config = run(tmp_path, ROWS, device, model_name_or_path=path, bf16=True)
    first = read_metrics(config.output_dir)[0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert abs(first["rewards/chosen"]) < 1e-6 and abs(first["rewards/rejected"]) < 1e-6 and first["grad_norm"] > 0
    assert getattr(oracle.load(config.output_dir).config, rates[0]) == 0.1

    run(tmp_path, ROWS, device, model_name_or_path=path, bf16=True, disable_dropout=False, overwrite_output_dir=True)
    assert abs(read_metrics(config.output_dir)[0]["rewards/chosen"]) > 1e-4


def test_a_transform_before_the_head_is_refused(tmp_path):
    path = tiny.save_model(tmp_path / "model", "bert", is_decoder=True, pad_token_id=2)
    with pytest.raises(dist_pref.UsageError, match="transforms the hidden states"):
        run(tmp_path, ROWS, model_name_or_path=path)


def test_a_missing_tensor_is_named(tmp_path):
    path = tiny.save_model(tmp_path / "model")
    tensors = load_file(f"{path}/model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, f"{path}/model.safetensors", {"format": "pt"})
    with pytest.raises(dist_pref.UsageError, match=r"model\.layers\.1\.mlp\.up_proj\.weight"):
        run(tmp_path, ROWS, model_name_or_path=path)


def test_a_reference_with_another_tokenizer_is_refused(tmp_path, policy):
    path = tiny.save_model(tmp_path / "other")
    file = tmp_path / "other" / "tokenizer.json"
    file.write_text(file.read_text().replace('"a":', '"swap":').replace('"b":', '"a":').replace('"swap":', '"b":'))
    with pytest.raises(dist_pref.UsageError, match="numbers its tokens differently"):
        run(tmp_path, ROWS, **policy, ref_model_name_or_path=path)
