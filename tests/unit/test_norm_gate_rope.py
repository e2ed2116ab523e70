"""Which RMS norms, gated MLPs and RoPEs are fused. Whole runs in e2e/ also go through them."""

import copy
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import LlamaConfig
from transformers.models.cohere.modeling_cohere import CohereAttention
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from dist_pref.kernels.layer import elementwise
from dist_pref.models.fuse.norm_gate_rope import find_parts, fuse_parts
from tests.parity import DEVICES


class Calls(TorchFunctionMode):
    def __init__(self):
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


def fused(module, device="cpu"):
    fuse_parts(module, find_parts(module, torch.device(device)))


def variant(forward):
    def wrapped(self, *args):
        return forward(lambda states: LlamaRMSNorm.forward(self, states), *args)

    return type("OddRMSNorm", (LlamaRMSNorm,), {"forward": wrapped})


PLAIN = {"llama": LlamaRMSNorm, "olmo2": Olmo2RMSNorm, "t5": T5LayerNorm}
OTHERS = {
    "one plus the weight": Gemma2RMSNorm,
    "clamped": variant(lambda plain, states: plain(states.clamp(-5000, 5000))),
    "another epsilon": variant(lambda plain, states: plain(states * 2)),
    "centred": variant(lambda plain, states: plain(states - states.mean(-1, keepdim=True))),
    "float32 out": variant(lambda plain, states: plain(states).float()),
    "half the gradient": variant(lambda plain, states: plain((states + states.detach()) / 2)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_only_a_plain_norm_is_fused(device, dtype, name):
    torch.manual_seed(0)
    own = (PLAIN | OTHERS)[name](64).to(device, dtype)
    own.weight.data.normal_()
    fused(ours := copy.deepcopy(own), device)
    states = torch.randn(2, 5, 64, device=device, dtype=dtype)
    with torch.autocast(device, torch.bfloat16), Calls() as calls:
        torch.testing.assert_close(ours(states), own(states))
    assert calls.counts["rms_norm"] == (name in PLAIN)


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_over_as_many_rows_as_a_norm_of_each_head_sees(device):
    """Past 65,536 rows, torch's GPU kernel sums the weight's gradient in another way."""
    torch.manual_seed(0)
    own = LlamaRMSNorm(32).to(device)
    fused(ours := copy.deepcopy(own).bfloat16(), device)
    states, upstream = torch.randn(2, 32, 2200, 32, device=device).bfloat16().transpose(1, 2)

    def gradients(norm):
        leaf = states.to(norm.weight.dtype, copy=True).requires_grad_()
        return torch.autograd.grad(norm(leaf), (leaf, norm.weight), upstream.to(leaf.dtype))

    for got, want in zip(gradients(ours), gradients(own), strict=True):
        assert (got - want).norm() < 4e-3 * want.norm()


def test_a_gate_or_a_second_dtype_takes_the_norms_own_forward():
    gated = variant(lambda plain, states, gate=1: plain(states) * gate)(8)
    needs_gate = variant(lambda plain, states, gate: plain(states) * gate)(8)
    fused(torch.nn.ModuleList([gated, needs_gate]))
    states = torch.ones(1, 8)
    with Calls() as calls:
        assert gated(states, 3).mean().item() == needs_gate(states, 3).mean().item() == pytest.approx(3)
        assert gated(states.bfloat16()).dtype == torch.float32
    assert not calls.counts["rms_norm"]


SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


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
    fused(ours := copy.deepcopy(own))
    calls = []
    ours.act_fn.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(ours(states), own(states))
    assert (not calls) == is_fused and not ours.training


@pytest.mark.parametrize("kind, is_fused", [(llama.LlamaAttention, True), (CohereAttention, False)])
def test_only_the_usual_rope_is_fused_and_only_in_this_model(monkeypatch, kind, is_fused):
    own = kind(LlamaConfig(**SIZES, use_qk_norm=False, attn_implementation="eager"), 0)
    fused(ours := copy.deepcopy(own))
    calls, apply = [], elementwise._Rotation.apply
    monkeypatch.setattr(elementwise._Rotation, "apply", lambda *args: calls.append(1) or apply(*args))
    arguments = torch.randn(2, 5, 16), tuple(torch.randn(2, 1, 5, 8)), None
    torch.testing.assert_close(ours(*arguments)[0], own(*arguments)[0])
    assert len(calls) == 2 * is_fused  # for Q and for K
