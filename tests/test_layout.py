"""The shared-prompt row, and its attention against one plain causal attention per sequence."""

import pytest
import torch

from dist_pref.data.batch.layout import lay_out
from dist_pref.data.example import Pair
from dist_pref.kernels.attention.dispatch import AttentionRule, attend_shared
from tests import tiny
from tests.parity import DEVICES


def test_no_padding_and_each_prompt_once():
    batch = lay_out([Pair([1, 2], [3, 4, 5], [6]), Pair([7], [0], [8, 9])], "shared_prompt", torch.device("cpu"))
    assert batch.inputs["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 7, 0, 8, 9]]
    assert batch.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 2, 0, 1, 1, 2]]
    assert batch.sources.tolist() == [1, 2, 3, 6, 1, 6, 8]
    assert batch.targets.tolist() == [3, 4, 5, 0, 6, 8, 9] and batch.slots.tolist() == [0, 1, 2, 3, 6, 9, 10]


def plain_attention(query, key, value, window, softcap):
    key, value = (states.repeat_interleave(2, 1) for states in (key, value))
    scores = 0.2 * torch.einsum("qhd,khd->hqk", query, key)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    distance = (torch.arange(len(query))[:, None] - torch.arange(len(query))).to(query.device)
    scores = scores.masked_fill((distance < 0) | (distance >= (window or len(query))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_attention(device, dtype, tolerance, softcap):
    # Several lengths and windows in one process, as a compiled kernel meets them in a run.
    for seed, window in enumerate([None, 7, 150]):
        pairs = [Pair(**row) for row in tiny.random_rows(4, longest=200, seed=seed)]
        segments = lay_out(pairs, "shared_prompt", torch.device(device)).segments
        torch.manual_seed(seed)
        states = [
            torch.randn(sum(segments.query_lengths), heads, 32).to(device, dtype).requires_grad_()
            for heads in (4, 2, 2)
        ]
        got = attend_shared(*states, segments, AttentionRule(0.2, window, softcap, 0.0))

        exact = [tensor.detach().double().requires_grad_() for tensor in states]
        outputs, start = [], 0
        for prompt, chosen, rejected in (map(len, pair) for pair in pairs):
            middle, end = start + prompt + chosen, start + prompt + chosen + rejected
            outputs.append(plain_attention(*(tensor[start:middle] for tensor in exact), window, softcap))
            second = [*range(start, start + prompt), *range(middle, end)]
            outputs.append(plain_attention(*(tensor[second] for tensor in exact), window, softcap)[prompt:])
            start = end
        want = torch.cat(outputs)

        upstream = torch.randn_like(got)
        grads = torch.autograd.grad(got, states, upstream), torch.autograd.grad(want, exact, upstream.double())
        for ours, theirs in [(got, want), *zip(*grads, strict=True)]:
            assert (ours - theirs).norm() < tolerance * theirs.norm()
