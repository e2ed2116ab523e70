"""The layers' kernels against transformers' own modules in float64, for each implementation."""

import functools

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from dist_pref.data.batch.layout import lay_out
from dist_pref.data.example import Pair
from dist_pref.kernels.attention import dispatch as segment_attention
from dist_pref.kernels.layer import decoder as block
from dist_pref.kernels.layer import elementwise
from dist_pref.kernels.layer.linear import Projection, adapted_linear
from tests import tiny
from tests.parity import DEVICES, assert_equals_oracle, run

# One rounding.
TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 2.5e-3, torch.float16: 3e-4}


def assert_matches(ours, exact, trained, *constants, tolerance):
    def results(function, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in trained]
        outputs = function(*leaves, *(tensor.to(dtype) for tensor in constants))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        # Whole numbers, which every dtype holds exactly.
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randint(-9, 9, output.shape, generator=generator).to(output) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]

    for got, want in zip(results(ours, None), results(exact, torch.float64), strict=True):
        assert got.shape == want.shape and (got - want).norm() <= tolerance * want.norm()


@pytest.mark.parametrize("shape", [(19, 3072), (3, 201, 24), (0, 64)])
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
def test_norm(kernels, draw, dtype, shape, is_mixed, has_residual):
    stream = torch.float32 if is_mixed else dtype
    states, gain, upstream = draw(*shape, dtype=stream), draw(shape[-1], dtype=stream), draw(*shape)
    branch, bypass = (draw(*shape), draw(*shape, dtype=stream)) if has_residual else (None, None)
    total, normed = kernels.norm(states, gain, 0.1, dtype, branch)
    gradient, gain_grad = kernels.norm_backward(total, gain, 0.1, upstream, bypass, has_residual)
    assert torch.equal(total, states + branch if has_residual else states)
    assert (normed.dtype, gradient.dtype, gain_grad is None) == (dtype, stream, not has_residual)

    total, gain = total.double().requires_grad_(), gain.double().requires_grad_()
    want = gain * total / (total.square().mean(-1, keepdim=True) + 0.1).sqrt()
    want.backward(upstream.double())
    pairs = [(normed, want), (gradient, total.grad + (bypass if has_residual else 0)), (gain_grad, gain.grad)]
    for got, want in pairs[: 2 + has_residual]:
        assert (got - want).norm() <= TOLERANCE[got.dtype] * want.norm()


@pytest.mark.parametrize("shape", [(2, 3, 2100), (5, 96), (1, 0, 64)])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("size", [2, 60])
@pytest.mark.parametrize("activation, theirs", [("silu", "silu"), ("gelu_tanh", "gelu_new")])
def test_gate(kernels, draw, dtype, shape, size, activation, theirs):
    assert_matches(
        lambda gates, values: elementwise.gate(gates, values, activation),
        lambda gates, values: ACT2FN[theirs](gates) * values,
        [size * draw(*shape), draw(*shape)],
        tolerance=TOLERANCE[dtype],
    )


@pytest.mark.parametrize("heads, key_heads, head_dim", [(12, 3, 80), (1, 1, 2), (8, 8, 128)])
@pytest.mark.parametrize("rows_of_angles", [1, 2])
def test_rotation(kernels, draw, dtype, heads, key_heads, head_dim, rows_of_angles):
    query, key = draw(2, 5, heads, head_dim).transpose(1, 2), draw(2, key_heads, 5, head_dim)
    cos, sin = draw(2, rows_of_angles, 5, head_dim, dtype=torch.float32)
    assert_matches(elementwise.rotate, apply_rotary_pos_emb, [query, key], cos, sin, tolerance=TOLERANCE[dtype])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("heads, key_heads, head_dim", [(6, 2, 16), (2, 2, 64), (2, 1, 128)])
def test_attention(kernels, way, draw, dtype, monkeypatch, heads, key_heads, head_dim):
    """Against each of a pair's two sequences by itself."""
    if way == "torch" or dtype == torch.float32:
        pytest.skip("whole runs cover PyTorch's kernels")
    if way == "interpreter":
        monkeypatch.setattr(segment_attention, "is_hopper", lambda device: True)
    lengths = [(1, 1, 1), (64, 64, 64), (131, 3, 70), (5, 150, 129)]
    query, key, value = (draw(sum(map(sum, lengths)), count, head_dim) for count in (heads, key_heads, key_heads))
    segments = lay_out([Pair(*([0] * n for n in pair)) for pair in lengths], "shared_prompt", query.device).segments

    def one_by_one(*states):
        outputs = []
        for pair, *own in zip(lengths, *(part.split(list(map(sum, lengths))) for part in states), strict=True):
            for answer, skipped in ((1, 0), (2, pair[0])):
                heads = (torch.cat([parts[0], parts[answer]]).transpose(0, 1) for parts in (x.split(pair) for x in own))
                output = torch.nn.functional.scaled_dot_product_attention(
                    *heads, is_causal=True, scale=0.3, enable_gqa=True
                )
                outputs.append(output.transpose(0, 1)[skipped:])
        return torch.cat(outputs)

    rule = segment_attention.AttentionRule(0.3, None, None, 0.0)
    ours = functools.partial(segment_attention.attend_shared, segments=segments, rule=rule)
    # The weights and their gradients are rounded too, as in every flash kernel.
    assert_matches(ours, one_by_one, [query, key, value], tolerance=2 * TOLERANCE[dtype])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision, tolerance", [(torch.float32, 2e-6), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("tokens", [0, 37])
def test_lora(device, precision, tolerance, tokens):
    torch.manual_seed(0)
    shapes = (2, tokens, 48), (4, 48), (72, 4), (72, 48)
    states, down, up, weight = (torch.randn(shape).to(device, precision) for shape in shapes)
    assert_matches(
        lambda states, down, up, weight: adapted_linear(states, Projection(weight, None, down, up, 0.7)),
        lambda states, down, up, weight: states @ (weight + 0.7 * up @ down).T,
        [states, down.float(), up.float()],
        weight,
        tolerance=tolerance,
    )


@pytest.mark.gpu
def test_no_token_count_compiles_anew():
    from dist_pref import token_logps
    from dist_pref.kernels.attention import triton_impl as attention_kernels
    from dist_pref.kernels.head import triton_impl as triton_kernels
    from dist_pref.kernels.layer import gated_matmul as gated_product
    from dist_pref.kernels.layer import mlp
    from dist_pref.kernels.layer import triton_impl as layer_kernels
    from dist_pref.kernels.layer import triton_impl as triton_layers

    def compiled_after(tokens):
        states = torch.randn(1, tokens, 2, 64, device="cuda").bfloat16().requires_grad_()
        gain, head = states.new_ones(128), states.new_ones(300, 128).requires_grad_()
        segments = lay_out([Pair([0] * tokens, [0], [0])], "shared_prompt", states.device).segments
        heads = [torch.cat([states[0], states[0, :1], states[0, :1]])] * 3
        rule = segment_attention.AttentionRule(0.3, None, None, 0.0)
        segment_attention.attend_shared(*heads, segments, rule).sum().backward()
        angles = states.detach()[:, :, 0]
        turned = elementwise.rotate(states.transpose(1, 2), states.transpose(1, 2), angles, angles)
        hidden = elementwise.gate(*(part.transpose(1, 2).flatten(2) for part in turned), "silu")
        triton_layers.norm(hidden, gain, 1e-6, torch.bfloat16, hidden)
        triton_layers.norm_backward(hidden, gain, 1e-6, hidden, hidden, True)
        with torch.no_grad():
            rows, gated = hidden[0], mlp.mlp_for([Projection(head[:128])] * 3, "silu", torch.bfloat16)
            gated.backward(rows, gated(rows, keeps=False))
            triton_layers.split_rotated(rows.repeat(1, 2), 1, *[angles[0].contiguous()] * 2)
        token_logps(hidden, head, torch.zeros(1, tokens, dtype=torch.long, device="cuda")).sum().backward()
        functions = [
            each
            for module in (layer_kernels, triton_kernels, attention_kernels, gated_product)
            for each in vars(module).values()
        ]
        return sum(len(cache[0]) for each in functions for cache in getattr(each, "device_caches", {}).values())

    counts = [compiled_after(tokens) for tokens in (7, 1, 14, 16, 128, 1001)]
    assert counts[0] >= 8 and len(set(counts)) == 1


@pytest.mark.parametrize("way", ["interpreter"])  # test_fusing.py has the other two
def test_whole_layers_through_triton(tmp_path, model_pair, kernels, monkeypatch, log):
    monkeypatch.setattr(block, "elementwise_kernels", lambda *_: kernels)
    rows = tiny.random_rows(3)
    config = run(tmp_path, rows, **model_pair("qwen3"))
    assert "Layers: 2 of 2 fused" in log.text
    assert_equals_oracle(config, rows)
