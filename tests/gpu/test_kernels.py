"""What only a GPU shows of the kernels: their trials, real sizes, and how often they compile."""

import sys

import numpy as np
import pytest
import torch

import dist_pref
from dist_pref import token_logps
from dist_pref.kernels.attention import dispatch
from dist_pref.kernels.attention import triton_impl as attention_kernels
from dist_pref.kernels.attention.segments import Segments
from dist_pref.kernels.head import triton_impl as head_kernels
from dist_pref.kernels.layer import elementwise, gated_matmul, mlp
from dist_pref.kernels.layer import triton_impl as layer_kernels
from dist_pref.kernels.layer.linear import Projection
from dist_pref.kernels.layer.torch_impl import RmsNorm
from tests import tiny
from tests.launching import finish, start
from tests.parity import PLAIN_SGD, assert_as_close_as_unfused, run
from tests.unit.test_head import error, make

pytestmark = pytest.mark.gpu
ROWS = tiny.random_rows(6, longest=40)


def test_a_machine_without_a_c_compiler_trains(tmp_path, model_pair):
    keys = PLAIN_SGD | model_pair() | {"bf16": True, "beta": 0.01, "learning_rate": 0.3, "output_dir": tmp_path / "out"}
    keys["dataset_name"] = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    command = [sys.executable, "-m", "dist_pref", "train", *(f"--{key}={value}" for key, value in keys.items())]
    result = finish(start(command, CC=tmp_path / "no-compiler", TRITON_CACHE_DIR=tmp_path / "empty"))
    assert result.returncode == 0 and "Triton's head fails" in result.stderr, result.stderr[-3000:]
    assert_as_close_as_unfused(dist_pref.Config.from_file(tmp_path / "out/dist_pref.yaml"), ROWS, "cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "kernel, head_dim, window, softcap",
    [(dispatch.Flash, 256, None, None), (dispatch.Flash, 64, 4096, None), (dispatch.FlexInSmallTiles, 256, 4096, 50.0)],
)
def test_sound_attention_kernels_pass_their_trial(kernel, head_dim, window, softcap, dtype):
    kind = dispatch.AttentionKind(dtype, 8, 4, head_dim, head_dim, window, softcap)
    assert dispatch.trial_fault(kernel, kind, torch.device("cuda", 0)) is None


@pytest.mark.hopper
@pytest.mark.parametrize("keys", [{}, {"use_peft": True, "dtype": "bfloat16"}], ids=["full", "lora"])
def test_no_kernel_falls_back(tmp_path, policy, log, keys):
    run(tmp_path, ROWS, "cuda", **policy, **keys, bf16=True, optim="adamw")
    assert "Attention: Triton" in log.text and "plain torch" not in log.text and "slower kernel" not in log.text


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("vocab, width, tokens", [(151936, 896, 2500), (50257, 772, 300), (256000, 64, 8500)])
def test_real_vocabularies(frozen, vocab, width, tokens):
    """The last case has more than 2^31 logit gradients."""
    hidden, weight, targets, _ = make("cuda", torch.bfloat16, vocab=vocab, width=width, tokens=tokens, frozen=frozen)
    targets = targets.clamp(min=0)
    leaves = [hidden] if frozen else [hidden, weight]
    got = token_logps(hidden, weight, targets, head_memory_gib=8)
    exact = [tensor.detach().float().requires_grad_() for tensor in (hidden, weight)]
    for rows in torch.arange(tokens).split(500):
        want = -torch.nn.functional.cross_entropy(exact[0][rows] @ exact[1].T, targets[rows], reduction="none")
        want.sum().backward()
        assert error(got[rows], want) < 1e-5
    for grad, leaf in zip(torch.autograd.grad(got.sum(), leaves), exact, strict=False):
        assert error(grad, leaf.grad) < 4e-3


@pytest.mark.hopper
def test_no_token_count_compiles_anew():
    def compiled_after(tokens):
        states = torch.randn(1, tokens, 2, 64, device="cuda").bfloat16().requires_grad_()
        rms, head = RmsNorm(states.new_ones(128), 1e-6), states.new_ones(300, 128).requires_grad_()
        segments = Segments.of(np.array([[tokens, 1, 1]]), states.device)
        heads = [torch.cat([states[0], states[0, :1], states[0, :1]])] * 3
        dispatch.Triton(dispatch.AttentionKind(torch.bfloat16, 2, 2, 64, 64), segments)(
            *heads, scale=0.3
        ).sum().backward()
        angles = states.detach()[:, :, 0]
        rotated = elementwise.rotate(states.transpose(1, 2), states.transpose(1, 2), angles, angles)
        hidden = elementwise.gate(*(part.transpose(1, 2).flatten(2) for part in rotated), "silu")
        layer_kernels.norm(hidden, rms, torch.bfloat16, hidden)
        layer_kernels.norm_backward(hidden, rms, hidden, hidden, True)
        with torch.no_grad():
            rows, gated = hidden[0], mlp.mlp_for([Projection(head[:128])] * 3, "silu", torch.bfloat16)
            gated.backward(rows, gated(rows, keeps=False))
            layer_kernels.norm_rotate_backward(
                states[0], RmsNorm(head[0, :64], 1e-6), None, states[0], states[0].clone(), True
            )
            layer_kernels.split_rotated(rows.repeat(1, 2), 1, *[angles[0].contiguous()] * 2)
        token_logps(hidden, head, torch.zeros(1, tokens, dtype=torch.long, device="cuda")).sum().backward()
        modules = layer_kernels, head_kernels, attention_kernels, gated_matmul
        functions = [each for module in modules for each in vars(module).values()]
        return sum(len(cache[0]) for each in functions for cache in getattr(each, "device_caches", {}).values())

    counts = [compiled_after(tokens) for tokens in (7, 1, 14, 16, 128, 1001)]
    assert counts[0] >= 8 and len(set(counts)) == 1
