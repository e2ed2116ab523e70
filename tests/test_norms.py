"""Which RMS norms run as torch's own. Every comparison of a whole run with the oracle also goes through them."""

import copy
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from dist_pref.models.fuse.norm_gate_rope import fuse_norms
from tests import tiny
from tests.parity import DEVICES, run


class Calls(TorchFunctionMode):
    def __init__(self):
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


def variant(forward):
    def wrapped(self, *args):
        return forward(lambda states: LlamaRMSNorm.forward(self, states), *args)

    return type("OddRMSNorm", (LlamaRMSNorm,), {"forward": wrapped})


PLAIN = {"llama": LlamaRMSNorm, "olmo2": Olmo2RMSNorm, "t5": T5LayerNorm}
OTHERS = {
    "gain of one more": Gemma2RMSNorm,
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
    fuse_norms(ours := copy.deepcopy(own), torch.device(device))
    states = torch.randn(2, 5, 64, device=device, dtype=dtype)
    with torch.autocast(device, torch.bfloat16), Calls() as calls:
        torch.testing.assert_close(ours(states), own(states))
    assert calls.counts["rms_norm"] == (name in PLAIN)


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_over_as_many_rows_as_a_norm_of_each_head_sees(device):
    """Past 65,536 rows, torch's GPU kernel sums the gain's gradient in another way."""
    torch.manual_seed(0)
    own = LlamaRMSNorm(32).to(device)
    fuse_norms(ours := copy.deepcopy(own).bfloat16(), torch.device(device))
    states, upstream = torch.randn(2, 32, 2200, 32, device=device).bfloat16().transpose(1, 2)

    def gradients(norm):
        leaf = states.to(norm.weight.dtype, copy=True).requires_grad_()
        return torch.autograd.grad(norm(leaf), (leaf, norm.weight), upstream.to(leaf.dtype))

    for got, want in zip(gradients(ours), gradients(own), strict=True):
        assert (got - want).norm() < 4e-3 * want.norm()


def test_a_gate_or_a_second_dtype_takes_the_norms_own_forward():
    gated = variant(lambda plain, states, gate=1: plain(states) * gate)(8)
    needs_gate = variant(lambda plain, states, gate: plain(states) * gate)(8)
    fuse_norms(torch.nn.ModuleList([gated, needs_gate]), torch.device("cpu"))
    states = torch.ones(1, 8)
    with Calls() as calls:
        assert gated(states, 3).mean().item() == needs_gate(states, 3).mean().item() == pytest.approx(3)
        assert gated(states.bfloat16()).dtype == torch.float32
    assert not calls.counts["rms_norm"]


def test_a_run_fuses_the_norms_of_policy_and_reference(tmp_path, model_pair):
    with Calls() as one_step:
        run(tmp_path, tiny.random_rows(3), **model_pair(), gradient_checkpointing=False)
    with Calls() as two_steps:
        run(tmp_path, tiny.random_rows(6), **model_pair(), gradient_checkpointing=False, overwrite_output_dir=True)
    added = two_steps.counts - one_step.counts
    assert added["rms_norm"] == 2 * 5 and not added["rsqrt"]
