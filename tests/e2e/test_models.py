"""Each kind of model is scored as its own forward scores it, in the layout it can run, or is refused."""

import functools
import json
import math
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

import dist_pref
from tests import oracle, tiny
from tests.families import rows_of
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
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
KINDS = {
    "window": ("mistral", {"sliding_window": 4}, "shared_prompt"),
    "soft-caps": ("gemma2", GEMMA | {"tied": True}, "shared_prompt"),
    "multiplier": ("cohere", {"logit_scale": 0.3}, "shared_prompt"),
    "divisor": ("granite", {"logits_scaling": 3.0}, "shared_prompt"),
    "head-bias": ("phi", {}, "shared_prompt"),
    "learned-positions": ("gpt2", {"tied": True}, "shared_prompt"),
    "latent-attention": ("deepseek_v3", LATENT, "shared_prompt"),
    "experts": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}, "shared_prompt"),
    "transform-before-head": ("bert", {"is_decoder": True, "pad_token_id": 2}, "shared_prompt"),
    "scaled-hidden-states": ("minicpm3", LATENT | {"dim_model_base": 16, "scale_emb": 1}, "shared_prompt"),
    "cap-under-another-key": (
        "recurrent_gemma",
        {"num_hidden_layers": 3, "lru_width": 64, "logits_soft_cap": 2.0},
        "padded",
    ),
    "key-that-is-not-used": ("mpt", {"logit_scale": 0.2}, "padded"),
    "t5": ("t5", {}, "padded; the encoder reads each prompt once"),
    "offset-after-head": ("bart", {}, "padded; the encoder"),
    "decoder-starts-with-last-token": ("mbart", {}, "padded; the encoder"),
    "mamba-2": ("bamba", MAMBA_2 | {"attn_layer_indices": (1,)}, "shared_prompt"),
    "mamba-2-beside-attention": ("falcon_h1", MAMBA_2 | {"mamba_d_ssm": 128}, "padded"),
    "state-space": ("mamba", {}, "padded"),
    "alibi": ("bloom", {}, "padded"),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}, "shared_prompt"),
    "chunked": (
        "llama4_text",
        {"attention_chunk_size": 32, "intermediate_size_mlp": 96, "moe_layers": (), "router_aux_loss_coef": 0.0},
        "padded",
    ),
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
PAST_A_THRESHOLD = {
    "window": ("mistral", {"sliding_window": 40}),
    "chunked": ("llama4_text", KINDS["chunked"][1] | {"attention_chunk_size": 40, "attn_temperature_tuning": False}),
    "temperature": (
        "llama4_text",
        KINDS["chunked"][1] | {"no_rope_layers": (0, 0), "floor_scale": 40, "attn_scale": 0.5},
    ),
    "sinks": ("gpt_oss", KINDS["sinks"][1] | {"sliding_window": 40}),
    "longrope": (
        "phi3",
        {
            "rope_parameters": json.dumps(LONGROPE),
            "original_max_position_embeddings": 40,
            "max_position_embeddings": 160,
        },
    ),
    "dynamic": (
        "llama",
        {
            "rope_parameters": json.dumps({"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}),
            "max_position_embeddings": 40,
        },
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_kind_of_model(tmp_path, model_pair, log, kind, device):
    model_type, overrides, layout = KINDS[kind]
    config = run(tmp_path, ROWS, device, **model_pair(model_type, **overrides), learning_rate=0.1)
    assert f"Layout: {layout}" in log.text and "Head: fused" in log.text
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
    model_type, overrides, _ = KINDS["mamba-2-beside-attention"]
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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", PAST_A_THRESHOLD)
def test_what_starts_past_the_probe(tmp_path, model_pair, kind, device):
    """The sequences of the third pair lie on either side of the threshold, and the last batch is short again."""
    model_type, overrides = PAST_A_THRESHOLD[kind]
    sizes = [(50, 20, 3), (4, 2, 6), (30, 25, 4), (35, 5, 4), (3, 5, 4)]
    rows = [{key: list(range(3, 3 + size)) for key, size in zip(ROWS[0], pair, strict=True)} for pair in sizes]
    rows = [row | {"rejected_ids": [9, *row["rejected_ids"][1:]]} for row in rows]
    config = run(tmp_path, rows, device, **model_pair(model_type, **overrides), learning_rate=0.1)
    assert_equals_oracle(config, rows, device)


@pytest.mark.parametrize("kind", ["trimmed", "learned-scale", "bias-of-zeros", "strange-function"])
def test_unusual_head(tmp_path, model_pair, log, monkeypatch, kind):
    """Each is Llama with another ending, for the oracle as for us."""
    own_forward = LlamaForCausalLM.forward

    def forward(model, **inputs):
        output, weight = own_forward(model, **inputs), model.model.norm.weight
        output.logits = {
            "trimmed": lambda logits: 0.5 * logits[..., :250],
            "learned-scale": lambda logits: logits * weight[0],
            "bias-of-zeros": lambda logits: logits + (weight - weight.detach()).repeat(5)[: tiny.VOCAB],
            "strange-function": lambda logits: logits.clamp(max=2),
        }[kind](output.logits)
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", forward)
    rows = [{key: [token % 250 for token in ids] for key, ids in row.items()} for row in ROWS]
    config = run(
        tmp_path,
        rows,
        **model_pair(),
        use_weighting=kind == "learned-scale",
        learning_rate=0.1 if kind != "learned-scale" else 100,
    )
    assert ("scale 0.5, soft cap none, trimmed to 250" if kind == "trimmed" else "Head: unfused") in log.text
    assert_equals_oracle(config, rows)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(dist_pref.UsageError, match="depend on later tokens"):
        run(tmp_path, ROWS, model_name_or_path=tiny.save_model(tmp_path / "model", "bert", pad_token_id=2))


@pytest.mark.parametrize("layout", ["shared_prompt", "padded"])
@pytest.mark.parametrize("weight", [0, 0.1])
def test_the_balancing_loss(tmp_path, model_pair, weight, layout):
    keys = {
        "router_aux_loss_coef": weight,
        "layout": layout,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
    }
    config = run(tmp_path, ROWS[:5], **model_pair("olmoe", **KINDS["experts"][1]), **keys, learning_rate=0.1)
    assert ("aux_loss" in read_metrics(config.output_dir)[0]) == bool(weight)
    assert_equals_oracle(config, ROWS[:5])


UNEVEN = rows_of((400, 30, 5), *[(3, 8, 2)] * 4, (9, 4, 7), (9, 1, 9), (390, 9, 20))


@contextmanager
def noting_trained_shapes():
    shapes = set()

    def note(module, args):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            shapes.add(tuple(args[0].shape))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield shapes


@pytest.mark.parametrize(
    "kind, keys, is_regrouped",
    [("llama", {}, True), ("llama", {"loss_type": "aot"}, False), ("mixtral", {"router_aux_loss_coef": 0.1}, False)],
)
def test_a_padded_step_is_regrouped_unless_that_would_change_it(tmp_path, model_pair, kind, keys, is_regrouped):
    batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "plan_steps": True}
    with noting_trained_shapes() as shapes:
        config = run(tmp_path, UNEVEN, **model_pair(kind), **keys, **batch, layout="padded")
    assert shapes == ({(4, 430), (12, 18)} if is_regrouped else {(8, 430), (8, 410)})
    assert_equals_oracle(config, UNEVEN)


@pytest.fixture
def shapes_of_lone_batch(tmp_path, monkeypatch):
    """Trains one step of one micro-batch. The planner is told of a GPU, and of a host that takes no time."""

    def shapes_of_lone_batch(gib=80, **keys):
        monkeypatch.setattr("dist_pref.training.setup.models.agreed_gpu_bytes", lambda *_: gib * 2**30)
        monkeypatch.setattr("dist_pref.training.planning.LAUNCH_SECONDS", 0)
        with noting_trained_shapes() as shapes:
            config = run(tmp_path, UNEVEN, **keys, per_device_train_batch_size=8, plan_steps=True)
        assert_equals_oracle(config, UNEVEN)
        return shapes

    return shapes_of_lone_batch


@pytest.mark.parametrize("gib, wanted", [(80, {(4, 430), (12, 18)}), (2, {(16, 430)})])
def test_a_lone_padded_batch_is_regrouped_if_the_gpu_has_room(model_pair, shapes_of_lone_batch, gib, wanted):
    assert shapes_of_lone_batch(gib, **model_pair(), layout="padded") == wanted


@pytest.mark.parametrize("gib, micro_batches", [(1, 2), (79, 1)])
def test_regrouping_leaves_room_for_whole_gradients(model_pair, shapes_of_lone_batch, gib, micro_batches):
    keys = {"layout": "padded", "backend": "fsdp2", "gather_memory_gib": gib}
    assert len(shapes_of_lone_batch(**model_pair(), **keys)) == micro_batches


def test_a_lone_batch_stays_whole_if_only_the_reference_is_padded(policy, model_pair, shapes_of_lone_batch):
    reference = model_pair("bloom")["model_name_or_path"]
    assert len(shapes_of_lone_batch(**policy, ref_model_name_or_path=reference)) == 1


def test_a_lone_batch_stays_whole_if_the_model_cannot_be_sized(model_pair, shapes_of_lone_batch, monkeypatch):
    monkeypatch.setattr("dist_pref.models.sizes.Sizes.of_spec", lambda *_: 1 / 0)
    assert shapes_of_lone_batch(**model_pair(), layout="padded") == {(16, 430)}


def test_a_model_with_a_top_k_for_each_layer_can_be_sized(model_pair, shapes_of_lone_batch):
    models = model_pair("hunyuan_v1_moe", num_experts=4, moe_topk=(2, 2))
    assert len(shapes_of_lone_batch(**models, layout="padded")) == 2


def test_a_balancing_loss_that_cannot_be_honoured_is_refused(tmp_path, model_pair, policy):
    with pytest.raises(dist_pref.UsageError, match="reports no balancing loss"):
        run(tmp_path, ROWS, **policy, router_aux_loss_coef=0.1)


def test_an_encoder_decoder_takes_text_with_a_limit_for_each_side(tmp_path, model_pair):
    rows = [
        {"prompt": "abcdefgh", "chosen": "xy", "rejected": "uvwxyzuv"},
        {"prompt": [{"role": "user", "content": "q"}], "chosen": "r", "rejected": "s"},
    ]
    encode = functools.partial(tiny.make_tokenizer().encode, add_special_tokens=False)
    want = [("abcdef", "xy</s>", "uvwxyz"), ("q</s>", "r</s>", "s</s>")]
    config = run(tmp_path, rows, **model_pair("t5"), max_length=6, learning_rate=0.1)
    assert_equals_oracle(config, [dict(zip(ROWS[0], map(encode, texts), strict=True)) for texts in want])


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


def test_a_tokenizer_that_drops_all_text_is_refused(tmp_path):
    """transformers makes one if a model's type prescribes a tokenizer class that does not suit the saved vocabulary."""
    lossy = Tokenizer(BPE({"</s>": 0, "word": 1}, []))
    model = tiny.save_model(
        tmp_path / "model", tokenizer=PreTrainedTokenizerFast(tokenizer_object=lossy, eos_token="</s>")
    )
    with pytest.raises(dist_pref.UsageError, match="turns text into no tokens"):
        run(tmp_path, [{"prompt": "a", "chosen": "b", "rejected": "c"}], model_name_or_path=model)
