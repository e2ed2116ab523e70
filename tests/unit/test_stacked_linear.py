"""Projections that run as one, and the MLP whose activation is inside its matmul, against autograd in float64."""

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from dist_pref.kernels.layer import mlp
from dist_pref.kernels.layer.linear import Projection, StackedLinear
from tests.unit.test_layer_kernels import TOLERANCE
from tests.ways import on


@on("interpreter", "hopper", dtypes=[torch.bfloat16, torch.float16])
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize(
    "tokens, width, inner, ranks, activation, theirs",
    [
        (1, 8, 8, (0, 0), "silu", "silu"),
        (130, 136, 136, (0, 0), "gelu_tanh", "gelu_new"),
        (130, 64, 200, (3, 70), "silu", "silu"),
        (7, 72, 128, (0, 4), "gelu_tanh", "gelu_new"),
    ],
)
def test_the_activation_inside_its_matmul(
    gated_matmuls, way, draw, dtype, tokens, width, inner, ranks, activation, theirs, keeps
):
    def projection(outputs, inputs, rank):
        factors = [draw(rank, inputs) / inputs**0.5, draw(outputs, rank) / rank**0.5] if rank else [None, None]
        tensors = [draw(outputs, inputs) / inputs**0.5, None, *factors]
        return Projection(
            *(None if part is None else part.requires_grad_() for part in tensors), 2 if rank < 9 else 0.5
        )

    parts = [projection(inner, width, ranks[0]), projection(inner, width, ranks[1]), projection(width, inner, ranks[1])]
    rows, upstream = draw(tokens, width).requires_grad_(), draw(tokens, width)
    with torch.no_grad():
        ours = mlp.mlp_for(parts, activation, dtype)
        output, (input_grad, gradients) = ours(rows, keeps=keeps), ours.backward(rows, upstream)
    assert len(gated_matmuls) == 2 - keeps

    gate, up, down = (
        part.weight.double() + (0 if part.lora_b is None else part.scale * part.lora_b.double() @ part.lora_a.double())
        for part in parts
    )
    want = (ACT2FN[theirs](rows.double() @ gate.T) * (rows.double() @ up.T)) @ down.T
    want.backward(upstream.double())
    wanted = [None if tensor is None else tensor.grad for part in parts for tensor in part[:4]]
    for got, exact in zip([output, input_grad, *gradients], [want, rows.grad, *wanted], strict=True):
        assert got is exact is None or (got - exact.double()).norm() <= 4 * TOLERANCE[dtype] * exact.double().norm()


@on()
@pytest.mark.parametrize("heads, key_heads, head_dim", [(12, 3, 80), (1, 1, 2), (8, 8, 128)])
def test_heads_are_split_and_rotated(kernels, draw, dtype, heads, key_heads, head_dim):
    counts = heads, key_heads, key_heads
    whole, (cos, sin) = draw(5, sum(counts) * head_dim), draw(2, 5, head_dim, dtype=torch.float32)
    upstream = [draw(5, count, head_dim) for count in counts]
    got = [*kernels.split_rotated(whole, key_heads, cos, sin), kernels.split_rotated_backward(upstream, cos, sin)]

    whole = whole.double().requires_grad_()
    query, key, value = whole.view(5, -1, head_dim).split(counts, 1)
    want = [*apply_rotary_pos_emb(query, key, cos.double(), sin.double()), value]
    want += torch.autograd.grad(want, whole, [part.double() for part in upstream])
    for ours, exact in zip(got, want, strict=True):
        assert ours.shape == exact.shape and (ours - exact).norm() <= TOLERANCE[dtype] * exact.norm()


def test_neighbours_in_memory_that_share_no_buffer_are_copied():
    memory = torch.randn(8, 4).numpy()
    weights = [torch.from_numpy(rows) for rows in (memory[:4], memory[4:])]
    with torch.no_grad():
        stacked = StackedLinear(list(map(Projection, weights)), torch.float32).projection.weight
    assert torch.equal(stacked, torch.from_numpy(memory))
