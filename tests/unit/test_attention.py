"""The shared-prompt row, and its attention against one plain causal attention per sequence."""

import functools

import numpy as np
import pytest
import torch

from dist_pref.data.batch.layout import lay_out
from dist_pref.data.example import Example
from dist_pref.kernels.attention import dispatch, long
from dist_pref.kernels.attention.segments import Segments
from tests.parity import DEVICES
from tests.unit.test_layer_kernels import TOLERANCE, assert_matches
from tests.ways import on


def test_no_padding_and_each_prompt_once():
    batch = lay_out([Example([1, 2], [[3, 4, 5], [6]]), Example([7], [[0], [8, 9]])], "shared_prompt")
    assert batch.inputs["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 7, 0, 8, 9]]
    assert batch.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 2, 0, 1, 1, 2]]
    assert batch.sources.tolist() == [1, 2, 3, 6, 1, 6, 8]
    assert batch.targets.tolist() == [3, 4, 5, 0, 6, 8, 9] and batch.slots.tolist() == [0, 1, 2, 6, 3, 9, 10]


def plain_attention(query, key, value, window, softcap, sinks=None):
    key, value = (states.repeat_interleave(2, 1) for states in (key, value))
    scores = 0.2 * torch.einsum("qhd,khd->hqk", query, key)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    distance = (torch.arange(len(query))[:, None] - torch.arange(len(query))).to(query.device)
    scores = scores.masked_fill((distance < 0) | (distance >= (window or len(query))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


@pytest.mark.each_value
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize(
    "head_dim, softcap, has_sinks",
    [(32, None, False), (32, 2.0, False), (32, None, True), (256, None, False), (512, None, False)],
)
def test_attention(device, dtype, tolerance, head_dim, softcap, has_sinks):
    # Several lengths and windows in one process, as a compiled kernel meets them in a run.
    for seed, window in enumerate([None, 7, 150]):
        lengths = np.random.default_rng(seed).integers(1, 200, (4, 4))
        lengths[0], lengths[1, 1], lengths[2, 2] = (1, 90, 1, 0), 0, 0  # some answers are absent
        segments = Segments.of(lengths, torch.device(device))
        torch.manual_seed(seed)
        states = [
            torch.randn(sum(segments.query_lengths), heads, head_dim).to(device, dtype).requires_grad_()
            for heads in (4, 2, 2)
        ] + [(3 + torch.randn(4)).to(device, dtype).requires_grad_()] * has_sinks
        kind = dispatch.AttentionKind(dtype, 4, 2, head_dim, head_dim, window, softcap, has_sinks)
        plans = {each: dispatch.plan_attention(each, states[0].device) for each in (kind, kind._replace(window=None))}
        got = dispatch.RowAttention(segments, plans).kernel(kind)(*states, scale=0.2)
        assert_equals_each_sequence_alone(got, states, lengths, tolerance, window, softcap)


def assert_equals_each_sequence_alone(got, states, lengths, tolerance, window=None, softcap=None, rows=slice(None)):
    exact = [tensor.detach().double().requires_grad_() for tensor in states]
    outputs, start = [], 0
    for prompt, *answers in lengths:
        own = list(range(start, start := start + prompt))
        for number, length in enumerate(answers):
            sequence = own + list(range(start, start := start + length))
            output = plain_attention(*(tensor[sequence] for tensor in exact[:3]), window, softcap, *exact[3:])
            outputs.append(output[prompt if number else 0 :])
    got, want = got[rows], torch.cat(outputs)[rows]

    upstream = torch.randn_like(got)
    grads = torch.autograd.grad(got, states, upstream), torch.autograd.grad(want, exact, upstream.double())
    for ours, theirs in [(got, want), *zip(*grads, strict=True)]:
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("has_sinks", [False, True])
def test_tiles_of_long_rows(cudnn_in_plain_torch, has_sinks):
    lengths = np.array([[64, 16, 8, 0], [1, 1, 1, 0], [91, 3, 70, 9], [5, 150, 0, 129], [43, 0, 3, 0], [16, 5, 0, 0]])
    torch.manual_seed(0)
    states = [torch.randn(lengths.sum(), heads, 8) for heads in (4, 2, 2)] + [3 + torch.randn(4)] * has_sinks
    states = [tensor.requires_grad_() for tensor in states]
    kernel = dispatch.Cudnn(
        dispatch.AttentionKind(torch.float32, 4, 2, 8, 8), Segments.of(lengths, torch.device("cpu"))
    )
    assert_equals_each_sequence_alone(kernel(*states, scale=0.2), states, lengths, 1e-5)


def test_the_last_layer_attends_only_from_each_prompts_last_token_on(cudnn_in_plain_torch):
    lengths = np.array([[65, 16, 8], [1, 1, 1], [91, 0, 70], [5, 150, 0]])
    torch.manual_seed(0)
    states = [torch.randn(lengths.sum(), heads, 8) for heads in (4, 2, 2)] + [3 + torch.randn(4)]
    states = [tensor.requires_grad_() for tensor in states]
    kind = dispatch.AttentionKind(torch.float32, 4, 2, 8, 8, has_sinks=True)
    got = dispatch.Cudnn(kind, Segments.of(lengths, torch.device("cpu"))).skipping_prompts()(*states, scale=0.2)
    is_read = torch.cat([torch.arange(sum(example)) >= example[0] - 1 for example in lengths])
    assert not got[~is_read].any()
    assert_equals_each_sequence_alone(got, states, lengths, 1e-5, rows=is_read)


def test_long_rows_come_in_few_shapes():
    lengths = np.random.default_rng(0).integers([8000, 1, 1], [64000, 2000, 2000], (5000, 3))
    tiles = long.tiles_of(lengths)
    shapes = {(tile.rows, tile.is_causal or tile.keys[0].stop - tile.keys[0].start) for tile in tiles}
    assert len(shapes) < 100


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("head_dim, has_sinks", [(64, True), (128, False), (256, False)])
def test_cudnn_attention(head_dim, has_sinks):
    lengths = np.array([[7300, 1000, 300], [30, 100, 1200]])
    torch.manual_seed(0)
    states = [torch.randn(lengths.sum(), heads, head_dim) for heads in (4, 2, 2)] + [3 + torch.randn(4)] * has_sinks
    states = [tensor.to("cuda", torch.bfloat16).requires_grad_() for tensor in states]
    kind = dispatch.AttentionKind(torch.bfloat16, 4, 2, head_dim, head_dim, has_sinks=has_sinks)
    plans = {kind: dispatch.plan_attention(kind, states[0].device)}
    kernel = dispatch.RowAttention(Segments.of(lengths, states[0].device), plans).kernel(kind)
    assert kernel.name == "cuDNN"
    assert_equals_each_sequence_alone(kernel(*states, scale=0.2), states, lengths, 1e-2)
    skipping = kernel.skipping_prompts()(*states, scale=0.2)
    assert_equals_each_sequence_alone(skipping, states, lengths, 1e-2, rows=slice(7299, 8600))


@on("interpreter", "hopper", dtypes=[torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("heads, key_heads, head_dim", [(6, 2, 16), (2, 2, 64), (2, 1, 128)])
def test_triton_attention(draw, dtype, heads, key_heads, head_dim):
    """Against each of an example's sequences by itself."""
    lengths = [(1, 1, 1, 0), (64, 64, 64, 0), (131, 3, 70, 9), (5, 150, 0, 129), (7, 0, 3, 0)]
    query, key, value = (draw(sum(map(sum, lengths)), count, head_dim) for count in (heads, key_heads, key_heads))
    segments = Segments.of(np.array(lengths), query.device)

    def one_by_one(*states):
        outputs = []
        for pair, *own in zip(lengths, *(part.split(list(map(sum, lengths))) for part in states), strict=True):
            for answer, skipped in ((1, 0), (2, pair[0]), (3, pair[0])):
                heads = (torch.cat([parts[0], parts[answer]]).transpose(0, 1) for parts in (x.split(pair) for x in own))
                output = torch.nn.functional.scaled_dot_product_attention(
                    *heads, is_causal=True, scale=0.3, enable_gqa=True
                )
                outputs.append(output.transpose(0, 1)[skipped:])
        return torch.cat(outputs)

    kind = dispatch.AttentionKind(dtype, heads, key_heads, head_dim, head_dim)
    ours = functools.partial(dispatch.Triton(kind, segments), scale=0.3)
    # The weights and their gradients are rounded too, as in every flash kernel.
    assert_matches(ours, one_by_one, [query, key, value], tolerance=2 * TOLERANCE[dtype])


@on("interpreter", "hopper", dtypes=[torch.float16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_triton_attention_with_sinks(draw, dtype):
    heads = [draw(70, count, 16) for count in (4, 2, 2)] + [draw(4) + 2]
    segments = Segments.of(np.array([[3, 67]]), heads[0].device)
    kernel = dispatch.Triton(dispatch.AttentionKind(dtype, 4, 2, 16, 16, has_sinks=True), segments)

    def exact(query, key, value, sinks):
        return plain_attention(query, key, value, None, None, sinks)

    assert_matches(functools.partial(kernel, scale=0.2), exact, heads, tolerance=3 * TOLERANCE[dtype])


@on("interpreter", "hopper", dtypes=[torch.float16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "head_dim, window, softcap, has_sinks",
    [
        (16, 2, None, False),
        (64, 65, 2.0, True),
        (256, 100, None, False),
        (256, None, 2.0, False),
        (512, 70, None, True),
    ],
)
def test_triton_attention_with_wide_heads_windows_and_caps(draw, dtype, head_dim, window, softcap, has_sinks):
    lengths = np.array([(1, 1, 1, 0), (195, 3, 70, 9), (5, 150, 0, 129), (64, 0, 3, 0)])
    states = [draw(lengths.sum(), heads, head_dim) for heads in (2, 1, 1)] + [draw(2) + 2] * has_sinks
    states = [tensor.requires_grad_() for tensor in states]
    kind = dispatch.AttentionKind(dtype, 2, 1, head_dim, head_dim, window, softcap, has_sinks)
    got = dispatch.Triton(kind, Segments.of(lengths, states[0].device))(*states, scale=0.2)
    assert_equals_each_sequence_alone(got, states, lengths, 4e-3, window, softcap)


def test_flex_attention_falls_back_to_small_tiles(monkeypatch):
    monkeypatch.setattr(dispatch.Flex, "why_unusable", staticmethod(lambda *_: None))
    monkeypatch.setattr(dispatch, "trial_fault", lambda kernel, *_: "out of resource" * (kernel is dispatch.Flex))
    plan = dispatch.plan_attention(
        dispatch.AttentionKind(torch.bfloat16, 4, 2, 256, 256, None, 50.0), torch.device("cpu")
    )
    reasons = "our Triton kernels need an NVIDIA GPU from Ampere on", "out of resource"
    assert plan == ((dispatch.FlexInSmallTiles,), reasons)
