"""Projections that run as one, and the MLP whose gate is inside its product, against autograd in float64."""

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from dist_pref.kernels.attention import dispatch as segment_attention
from dist_pref.kernels.layer import decoder as block
from dist_pref.kernels.layer import elementwise, mlp
from dist_pref.kernels.layer import linear as joined
from dist_pref.kernels.layer.linear import Projection
from tests import tiny
from tests.parity import DEVICES, assert_as_close_as_unfused, assert_equals_oracle, run
from tests.test_fusing import LONG_ROWS, ROWS
from tests.test_layer_kernels import TOLERANCE

UNEVEN_ADAPTER = {
    "target_modules": ["k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"],
    "rank_pattern": {"v_proj": 3, "up_proj": 70},
    "alpha_pattern": {"k_proj": 1},
}


@pytest.fixture
def gated_products(way, kernels, monkeypatch):
    """Counts the kernel's launches, and lets the interpreter run it."""
    if way == "torch":
        pytest.skip("whole runs cover PyTorch's kernels")
    if way == "interpreter":
        monkeypatch.setattr(mlp, "_has_gated_product", lambda *_: True)
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    from dist_pref.kernels.layer import gated_matmul as gated_product

    for dtype in (torch.bfloat16, torch.float16) if way == "cuda" else ():  # its trials launch it too
        assert mlp._has_gated_product(torch.device("cuda", 0), dtype)
    launches, launch = [], gated_product.run
    monkeypatch.setattr(gated_product, "run", lambda *args: launches.append(1) or launch(*args))
    return launches


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("activation, theirs", [("silu", "silu"), ("gelu_tanh", "gelu_new")])
@pytest.mark.parametrize(
    "tokens, width, inner, ranks",
    [(1, 8, 8, (0, 0)), (300, 136, 264, (0, 0)), (130, 64, 200, (3, 70)), (7, 72, 128, (0, 4))],
)
def test_the_gate_inside_its_product(
    gated_products, way, draw, dtype, tokens, width, inner, ranks, activation, theirs, keeps
):
    if way == "cuda" and dtype == torch.float32:
        pytest.skip("it is for 16 bits")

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
    assert len(gated_products) == 2 - keeps

    gate, up, down = (
        part.weight.double() + (0 if part.up is None else part.scale * part.up.double() @ part.down.double())
        for part in parts
    )
    want = (ACT2FN[theirs](rows.double() @ gate.T) * (rows.double() @ up.T)) @ down.T
    want.backward(upstream.double())
    wanted = [None if tensor is None else tensor.grad for part in parts for tensor in part[:4]]
    for got, exact in zip([output, input_grad, *gradients], [want, rows.grad, *wanted], strict=True):
        assert got is exact is None or (got - exact.double()).norm() <= 4 * TOLERANCE[dtype] * exact.double().norm()


@pytest.mark.parametrize("heads, key_heads, head_dim", [(12, 3, 80), (1, 1, 2), (8, 8, 128)])
def test_heads_are_split_and_turned(kernels, draw, dtype, heads, key_heads, head_dim):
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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_adapters_of_other_ranks_and_scales_are_joined(tmp_path, model_pair, log, kind, device):
    adapter = tiny.save_adapter(tmp_path / "adapter", model_pair(kind)["ref_model_name_or_path"], **UNEVEN_ADAPTER)
    config = run(tmp_path, ROWS, device, model_name_or_path=adapter)
    assert "Layers: 2 of 2 fused" in log.text
    assert_equals_oracle(config, ROWS, device)


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("kept_gib", [0, 1])
def test_whole_runs_with_hoppers_kernels(tmp_path, model_pair, gated_products, way, monkeypatch, has_adapter, kept_gib):
    models = model_pair()
    if has_adapter:
        adapter = tiny.save_adapter(tmp_path / "adapter", models["model_name_or_path"], **UNEVEN_ADAPTER)
        models = models | {"model_name_or_path": adapter}
    if way == "cuda":
        config = run(
            tmp_path, LONG_ROWS, way, **models, layer_memory_gib=kept_gib, bf16=True, beta=0.01, learning_rate=0.3
        )
        assert_as_close_as_unfused(config, LONG_ROWS, way)
    else:
        monkeypatch.setattr(segment_attention, "_suits_triton", lambda *_: True)
        monkeypatch.setattr(block, "elementwise_kernels", elementwise.elementwise_kernels)
        config = run(tmp_path, ROWS[:3], **models, layer_memory_gib=kept_gib)
        assert_equals_oracle(config, ROWS[:3])
    assert len(gated_products) >= 4


@pytest.mark.parametrize("rank, times_lowered", [(1, 1), (3, 2)])
def test_a_recomputed_layer_keeps_only_a_low_rank(tmp_path, model_pair, monkeypatch, rank, times_lowered):
    lowered, lower = [], Projection.lower
    monkeypatch.setattr(Projection, "lower", lambda self, rows: lowered.append(self.down) or lower(self, rows))
    base = model_pair()["model_name_or_path"]
    adapter = tiny.save_adapter(tmp_path / "adapter", base, r=rank, target_modules=["down_proj"])
    config = run(tmp_path, ROWS[:3], model_name_or_path=adapter, ref_model_name_or_path=base, layer_memory_gib=0)
    assert sum(down is not None for down in lowered) == 2 * times_lowered
    assert_equals_oracle(config, ROWS[:3])


def test_weights_that_are_run_together_lie_together(tmp_path, policy, loaded):
    run(tmp_path, ROWS, **policy, bf16=True)
    for scorer in (loaded[0].policy, loaded[0].reference):
        attention = scorer.model.model.layers[0].self_attn
        weights = [getattr(attention, f"{name}_proj").weight for name in "qkv"]
        stacked = joined.StackedLinear(list(map(Projection, weights)), weights[0].dtype).projection.weight
        assert stacked.data_ptr() == weights[0].data_ptr() and torch.equal(stacked, torch.cat(weights))


def test_neighbours_in_memory_that_share_no_buffer_are_copied():
    memory = torch.randn(8, 4).numpy()
    weights = [torch.from_numpy(rows) for rows in (memory[:4], memory[4:])]
    with torch.no_grad():
        stacked = joined.StackedLinear(list(map(Projection, weights)), torch.float32).projection.weight
    assert torch.equal(stacked, torch.from_numpy(memory))
