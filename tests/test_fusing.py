"""Which layers and parts run fused, and that runs with them equal the oracle. test_backends.py has many ranks."""

import copy
import functools
import math

import pytest
import torch
from peft.tuners.lora import LoraLayer
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig
from transformers.models.cohere.modeling_cohere import CohereAttention
from transformers.models.llama import modeling_llama as llama

import dist_pref
from dist_pref.data.batch.device_batch import DeviceBatch
from dist_pref.data.batch.layout import lay_out
from dist_pref.data.example import Pair
from dist_pref.kernels.layer import decoder as block
from dist_pref.kernels.layer import elementwise
from dist_pref.models.fuse.norm_gate_rope import fuse_gates, fuse_rotations
from dist_pref.models.score.backbone import run_model
from dist_pref.models.score.scorer import arranged_for
from dist_pref.training import train as loop
from tests import oracle, tiny
from tests.parity import DEVICES, assert_as_close_as_unfused, assert_equals_oracle, read_metrics, run

ROWS, LONG_ROWS = tiny.random_rows(6), tiny.random_rows(6, longest=40)
LORA = {"use_peft": True, "lora_r": 4, "lora_target_modules": "all-linear"}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3": {"rms_norm_eps": 0.01},
}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


@pytest.fixture
def called():
    """The modules that have been called with gradients on."""
    kinds = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: kinds.add(type(module).__name__) if torch.is_grad_enabled() else None
    ):
        yield kinds


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "keys",
    [{"layer_memory_gib": 0}, LORA | {"layer_memory_gib": 0}, {"gradient_checkpointing": False}],
    ids=["full", "lora", "kept"],
)
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_fused_layer_equals_the_oracle(tmp_path, model_pair, log, called, kind, keys, device):
    config = run(tmp_path, ROWS, device, **model_pair(kind, **FAMILIES[kind]), **keys)
    assert "Layers: 2 of 2 fused" in log.text
    assert not [name for name in called if name.endswith(("Attention", "MLP"))]
    assert_equals_oracle(config, ROWS, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["shared_prompt", "padded"])
@pytest.mark.parametrize("kind, has_adapter", [("qwen3", False), ("qwen2", True)])
def test_16_bits(tmp_path, model_pair, kind, has_adapter, layout, device):
    models = model_pair(kind, **FAMILIES[kind])
    if has_adapter:
        adapter = tiny.save_adapter(tmp_path / "adapter", models["model_name_or_path"])
        models = models | {"model_name_or_path": adapter}
    config = run(tmp_path, LONG_ROWS, device, **models, layout=layout, bf16=True, beta=0.01, learning_rate=0.3)
    assert_as_close_as_unfused(config, LONG_ROWS, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["shared_prompt", "padded"])
@pytest.mark.parametrize("keys", [{}, LORA, LORA | {"dtype": "bfloat16"}], ids=["full", "lora", "bf16-lora"])
def test_policy_and_reference_start_equal(tmp_path, model_pair, keys, layout, device):
    policy = model_pair("qwen2", **FAMILIES["qwen2"])["ref_model_name_or_path"]  # its biases are not zero
    config = run(tmp_path, LONG_ROWS, device, model_name_or_path=policy, layout=layout, bf16=True, **keys)
    assert read_metrics(config.output_dir)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize(
    "overrides, keys",
    [
        ({"hidden_act": "relu"}, {}),
        ({}, LORA | {"use_dora": True}),
        ({}, {"use_peft": True, "lora_modules_to_save": "input_layernorm"}),
        ({}, {"use_peft": True, "lora_modules_to_save": "up_proj"}),
        ({}, {"activation_offloading": True}),
    ],
)
def test_anything_else_in_a_layer_keeps_the_models_own_code(tmp_path, model_pair, log, overrides, keys):
    config = run(tmp_path, ROWS, **model_pair(**overrides), **keys)
    assert "Layers: 0 of 2 fused" in log.text
    assert_equals_oracle(config, ROWS)


def test_a_layer_that_transformers_has_changed_is_not_fused(tmp_path, model_pair, log, monkeypatch):
    forward = llama.LlamaMLP.forward
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, states: 1.01 * forward(self, states))
    config = run(tmp_path, ROWS, **model_pair())
    assert "Layers: 0 of 2 fused" in log.text
    assert_equals_oracle(config, ROWS)


@pytest.mark.parametrize("overrides, keys", [({"attention_dropout": 0.3}, {}), ({}, LORA)])
def test_dropout_is_not_lost(tmp_path, model_pair, overrides, keys):
    models = model_pair(**overrides)
    configs = (
        run(tmp_path, ROWS, **models, **keys, output_dir=str(tmp_path / str(off)), disable_dropout=off)
        for off in (False, True)
    )
    noisy, quiet = (read_metrics(config.output_dir)[0]["grad_norm"] for config in configs)
    assert noisy != pytest.approx(quiet, rel=1e-3)


@pytest.mark.parametrize(
    "keys, dtype",
    [({}, torch.bfloat16), (LORA, torch.bfloat16), ({"sync_ref_model": True}, torch.float32)],
    ids=["copy", "lora", "synced"],
)
def test_frozen_matrices_are_held_as_autocast_would_round_them(tmp_path, policy, loaded, keys, dtype):
    run(tmp_path, ROWS, **policy, bf16=True, **keys)
    layer = loaded[0].reference.model.model.layers[0]
    assert (layer.mlp.up_proj.weight.dtype, layer.input_layernorm.weight.dtype) == (dtype, torch.float32)
    assert {p.dtype for p in loaded[0].policy.model.parameters() if p.requires_grad} == {torch.float32}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layers_worth, recomputed", [(0, 2), (0.9, 2), (1.1, 1), (99, 0)])
def test_only_layers_beyond_the_budget_are_recomputed(
    tmp_path, model_pair, monkeypatch, device, layers_worth, recomputed
):
    rows, in_backward, start = ROWS[:3], [], block._Pass.__init__

    def noting(*args, **kwargs):
        in_backward.append(torch._C._current_graph_task_id() >= 0)
        start(*args, **kwargs)

    monkeypatch.setattr(block._Pass, "__init__", noting)
    # In float32: three hidden states, queries and attention's output, keys and values twice, and three of the MLP's.
    layer_bytes = 4 * (5 * 64 + 4 * 32 + 3 * 96) * sum(len(ids) for row in rows for ids in row.values())
    config = run(tmp_path, rows, device, **model_pair(), layer_memory_gib=layers_worth * layer_bytes / 2**30)
    assert sum(in_backward) == recomputed
    assert_equals_oracle(config, rows, device)


@pytest.mark.parametrize("keys", [{"layout": "padded"}, {"mlp_tiles": 2}, {"gradient_checkpointing": False}])
def test_a_budget_that_no_layer_can_use_is_refused(tmp_path, policy, keys):
    with pytest.raises(dist_pref.UsageError, match="layer_memory_gib"):
        run(tmp_path, ROWS, **policy, layer_memory_gib=1, **keys)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("prompt, in_last_layer", [(40, 1 + 1 + 19 + 29), (2, 2 + 20 + 30)])
def test_the_last_mlp_skips_a_long_prompt(tmp_path, model_pair, device, prompt, in_last_layer):
    """It runs on the row's first token, the prompt's last, and the answers but for their last."""
    tokens = []

    class Gates(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.mm.default and args[1].shape == (64, 96):
                tokens.append(len(args[0]))
            return function(*args, **kwargs or {})

    rows = [{"prompt_ids": [*range(prompt)], "chosen_ids": [*range(50, 70)], "rejected_ids": [*range(80, 110)]}]
    with Gates():
        config = run(tmp_path, rows, device, **model_pair(), layer_memory_gib=0)
    # Gate and up of both layers in the reference and the policy; then each layer's again, with down's backward.
    whole = prompt + 20 + 30
    assert tokens[-14:] == ([whole] * 2 + [in_last_layer] * 2) * 2 + [in_last_layer] * 3 + [whole] * 3
    assert_equals_oracle(config, rows, device)


PROMPT, CHOSEN = [*range(40)], [50, 51, 52]
PROMPT_AND_CHOSEN = torch.tensor([PROMPT + CHOSEN])


def one_pair():
    cpu = torch.device("cpu")
    return DeviceBatch(lay_out([Pair(PROMPT, CHOSEN, [80, 81])], "shared_prompt", cpu), cpu)


def prompt_and_chosen_logits(scorer):
    with arranged_for(batch := one_pair(), scorer.model, scorer.traits):
        return run_model(scorer.model, batch).logits[:, : PROMPT_AND_CHOSEN.shape[1]]


def test_only_scoring_skips_the_prompt(tmp_path, model_pair, loaded):
    config = run(tmp_path, ROWS, **model_pair())
    want = oracle.load(config.output_dir)(PROMPT_AND_CHOSEN).logits
    torch.testing.assert_close(prompt_and_chosen_logits(loaded[0].policy), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["layers.0.mlp", "layers.0.self_attn.v_proj", "layers.1", "norm"])
def test_a_hook_added_after_loading_sees_every_token(tmp_path, model_pair, loaded, name):
    config, seen = run(tmp_path, ROWS, **model_pair()), []
    ours, plain = loaded[0].policy, oracle.load(config.output_dir)
    for model in (ours.model, plain):
        model.model.get_submodule(name).register_forward_hook(lambda _, __, output: seen.append(output))
    ours(one_pair()), plain(PROMPT_AND_CHOSEN)
    got, want = seen
    torch.testing.assert_close(got[:, : want.shape[1]], want, rtol=1e-4, atol=1e-4)


def test_a_backward_hook_that_is_there_before_fusing_fires(tmp_path, model_pair, monkeypatch, log):
    fired, build = [], llama.LlamaMLP.__init__

    def hooked(self, config):
        build(self, config)
        self.up_proj.register_full_backward_hook(lambda *_: fired.append(1))

    monkeypatch.setattr(llama.LlamaMLP, "__init__", hooked)
    run(tmp_path, ROWS[:3], **model_pair())
    assert len(fired) >= 2 and "Layers: 0 of 2 fused" in log.text


@pytest.mark.parametrize("change", ["disable", "merge"])
def test_pefts_own_switches_are_followed(tmp_path, model_pair, loaded, change):
    base = model_pair()["model_name_or_path"]
    config = run(tmp_path, ROWS, model_name_or_path=tiny.save_adapter(tmp_path / "adapter", base))
    for module in loaded[0].policy.model.modules():
        if isinstance(module, LoraLayer):
            module.merge() if change == "merge" else module.enable_adapters(False)
    want = oracle.load(config.output_dir if change == "merge" else base)(PROMPT_AND_CHOSEN).logits
    torch.testing.assert_close(prompt_and_chosen_logits(loaded[0].policy), want, rtol=1e-4, atol=1e-4)


class TwiceConfig(LlamaConfig):
    model_type = "llama_twice"


class Twice(llama.LlamaForCausalLM):
    """Its first layer reads the states of its last."""

    config_class = TwiceConfig

    def forward(self, input_ids, **others):
        return super().forward(inputs_embeds=self.model(input_ids, **others).last_hidden_state, **others)


def test_no_token_is_skipped_in_another_model_made_of_the_same_layers(tmp_path, model_pair, log):
    AutoConfig.register(TwiceConfig.model_type, TwiceConfig)
    AutoModelForCausalLM.register(TwiceConfig, Twice)
    config = run(tmp_path, ROWS, **model_pair(TwiceConfig.model_type))
    assert "Layers: 2 of 2 fused" in log.text
    assert_equals_oracle(config, ROWS)


def mlp_with(forward):
    return type("OddMLP", (llama.LlamaMLP,), {"forward": forward})


MLPS = {
    "silu": (llama.LlamaMLP, "silu", True),
    "gelu-tanh": (llama.LlamaMLP, "gelu_pytorch_tanh", True),
    "exact-gelu": (llama.LlamaMLP, "gelu", False),
    "swapped": (mlp_with(lambda m, x: m.down_proj(m.act_fn(m.up_proj(x)) * m.gate_proj(x))), "silu", False),
    "clamped": (mlp_with(lambda m, x: llama.LlamaMLP.forward(m, x.clamp(max=1e9))), "silu", False),
    "only-in-training": (mlp_with(lambda m, x: llama.LlamaMLP.forward(m, 2 * x if m.training else x)), "silu", False),
}


@pytest.mark.parametrize("name", MLPS)
def test_only_a_plain_gate_is_fused(name):
    kind, activation, is_fused = MLPS[name]
    own, states = kind(LlamaConfig(**SIZES, hidden_act=activation)).eval(), torch.randn(3, 16)
    fuse_gates(ours := copy.deepcopy(own))
    calls = []
    ours.act_fn.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(ours(states), own(states))
    assert (not calls) == is_fused and not ours.training


@pytest.mark.parametrize("kind, is_fused", [(llama.LlamaAttention, True), (CohereAttention, False)])
def test_only_the_usual_rope_is_fused_and_only_in_this_model(monkeypatch, kind, is_fused):
    own = kind(LlamaConfig(**SIZES, use_qk_norm=False, attn_implementation="eager"), 0)
    fuse_rotations(ours := copy.deepcopy(own))
    calls, apply = [], elementwise._Rotation.apply
    monkeypatch.setattr(elementwise._Rotation, "apply", lambda *args: calls.append(1) or apply(*args))
    arguments = torch.randn(2, 5, 16), tuple(torch.randn(2, 1, 5, 8)), None
    torch.testing.assert_close(ours(*arguments)[0], own(*arguments)[0])
    assert len(calls) == is_fused


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_a_step_never_drains_the_gpu(tmp_path, policy, monkeypatch, keys):
    def strict(self, call, *args, **kwargs):
        torch.cuda.set_sync_debug_mode("error" if self.progress.step else "default")
        try:
            return call(self, *args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    for name in ("_begin", "_update", "_finish"):
        monkeypatch.setattr(loop.Steps, name, functools.partialmethod(strict, getattr(loop.Steps, name)))
    config = run(tmp_path, ROWS, "cuda", **policy, **keys, bf16=True, optim="adamw", max_grad_norm=1.0, max_steps=4)
    assert read_metrics(config.output_dir)[-1]["step"] == 4
