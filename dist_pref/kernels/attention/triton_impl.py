"""Triton kernels for attention in a packed row, by FlashAttention-2's method: Dao 2023, arXiv:2307.08691.

They read K and V in place, so a prompt's are not copied for each answer, nor their gradients summed afterwards.
A program takes one head and one block of one segment. Scores are base-2 logs, and tensors are [tokens, heads, DIM].
Tile shapes are tuned for Hopper, and a new token count compiles nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.host import to_device

Pointer: TypeAlias = tl.tensor

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _block(Blocks: Pointer, HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's head, and its row of `_list_blocks`."""
    row = Blocks + tl.program_id(0) // HEADS * 7
    return (
        tl.program_id(0) % HEADS, tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4),
        tl.load(row + 5), tl.load(row + 6),
    )  # fmt: skip


@triton.jit
def _places(
    Heads: Pointer, first: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    within = tl.arange(0, ROWS)[:, None] * (HEADS * DIM) + tl.arange(0, DIM)[None, :]
    return Heads + (first.to(tl.int64) * HEADS + head) * DIM + within


@triton.jit
def _load(
    Heads: Pointer, first: tl.tensor, end: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return tl.load(_places(Heads, first, head, ROWS, HEADS, DIM), tl.arange(0, ROWS)[:, None] < end - first, 0.0)


@triton.jit
def _store(
    Heads: Pointer, values: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor, ROWS: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    places = _places(Heads, first, head, ROWS, HEADS, DIM)
    tl.store(places, values.to(Heads.dtype.element_ty), tl.arange(0, ROWS)[:, None] < end - first)


@triton.jit
def _nth_run(
    index: tl.tensor, count: tl.tensor, start: tl.tensor, end: tl.tensor, later_start: tl.tensor, later_end: tl.tensor,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Walks two ranges in one loop, which keeps its loads in flight. The first range takes `count` steps."""
    is_first = index < count
    return tl.where(is_first, start, later_start - count * STEP) + index * STEP, tl.where(is_first, end, later_end)


@triton.jit(do_not_specialize=["tokens"])
def forward(
    Query: Pointer, Key: Pointer, Value: Pointer, Sinks: Pointer, Output: Pointer, LogSums: Pointer, Blocks: Pointer,
    tokens: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A sink is one more score in the softmax's sum, so the gradients' kernels need not know of it."""
    head, first, start, end, prompt_start, prompt_end, _, _ = _block(Blocks, HEADS)
    key_head, token = head // (HEADS // KEY_HEADS), first + tl.arange(0, ROWS)
    query = _load(Query, first, end, head, ROWS, HEADS, DIM)
    peak, mass = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    if Sinks is not None:
        peak, mass = mass + tl.load(Sinks + head).to(tl.float32) * LOG2_E, mass + 1
    total = tl.zeros((ROWS, DIM), tl.float32)
    in_prompt = tl.cdiv(prompt_end - prompt_start, STEP)
    for index in range(in_prompt + tl.cdiv(tl.minimum(first + ROWS, end) - start, STEP)):
        first_key, key_end = _nth_run(index, in_prompt, prompt_start, prompt_end, start, end, STEP)
        key = _load(Key, first_key, key_end, key_head, STEP, KEY_HEADS, DIM)
        value = _load(Value, first_key, key_end, key_head, STEP, KEY_HEADS, DIM)
        is_visible = tl.arange(0, STEP)[None, :] < (tl.minimum(token + 1, key_end) - first_key)[:, None]
        scores = tl.where(is_visible, tl.dot(query, key.T), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
        weights, rescale = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * rescale + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None])
    _store(Output, total * (1 / mass)[:, None], first, end, head, ROWS, HEADS, DIM)
    tl.store(LogSums + head * tokens + token, peak + tl.log2(mass), token < end)


@triton.jit(do_not_specialize=["tokens"])
def query_gradient(
    Query: Pointer, Key: Pointer, Value: Pointer, Output: Pointer, LogSums: Pointer, Upstream: Pointer, Means: Pointer,
    QueryGrad: Pointer, Blocks: Pointer, tokens: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also stores each query's sum of dO * O in `Means`, which `key_gradients` reads."""
    head, first, start, end, prompt_start, prompt_end, _, _ = _block(Blocks, HEADS)
    key_head, token = head // (HEADS // KEY_HEADS), first + tl.arange(0, ROWS)
    query = _load(Query, first, end, head, ROWS, HEADS, DIM)
    upstream = _load(Upstream, first, end, head, ROWS, HEADS, DIM)
    mean = tl.sum(upstream.to(tl.float32) * _load(Output, first, end, head, ROWS, HEADS, DIM).to(tl.float32), 1)
    tl.store(Means + head * tokens + token, mean, token < end)
    log_sum = tl.load(LogSums + head * tokens + token, token < end, 0.0)
    total = tl.zeros((ROWS, DIM), tl.float32)
    in_prompt = tl.cdiv(prompt_end - prompt_start, STEP)
    for index in range(in_prompt + tl.cdiv(tl.minimum(first + ROWS, end) - start, STEP)):
        first_key, key_end = _nth_run(index, in_prompt, prompt_start, prompt_end, start, end, STEP)
        key = _load(Key, first_key, key_end, key_head, STEP, KEY_HEADS, DIM)
        value = _load(Value, first_key, key_end, key_head, STEP, KEY_HEADS, DIM)
        is_visible = tl.arange(0, STEP)[None, :] < (tl.minimum(token + 1, key_end) - first_key)[:, None]
        weights = tl.where(is_visible, tl.exp2(tl.dot(query, key.T) * (scale * LOG2_E) - log_sum[:, None]), 0.0)
        score_grads = weights * (tl.dot(upstream, value.T) - mean[:, None])
        total = tl.dot(score_grads.to(key.dtype), key, total)
    _store(QueryGrad, total * scale, first, end, head, ROWS, HEADS, DIM)


@triton.jit(do_not_specialize=["tokens"])
def key_gradients(
    Query: Pointer, Key: Pointer, Value: Pointer, LogSums: Pointer, Upstream: Pointer, Means: Pointer, KeyGrad: Pointer,
    ValueGrad: Pointer, Blocks: Pointer, tokens: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A query past its range is loaded as zeros, and so adds nothing."""
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    key_head, first, _, end, _, _, prompt_end, last_query_end = _block(Blocks, KEY_HEADS)
    token = first + tl.arange(0, ROWS)
    key = _load(Key, first, end, key_head, ROWS, KEY_HEADS, DIM)
    value = _load(Value, first, end, key_head, ROWS, KEY_HEADS, DIM)
    key_total, value_total = tl.zeros((ROWS, DIM), tl.float32), tl.zeros((ROWS, DIM), tl.float32)
    in_segment = tl.cdiv(end - first, STEP)
    for index in range(GROUP * (in_segment + tl.cdiv(last_query_end - end, STEP))):
        run, head = index // GROUP, key_head * GROUP + index % GROUP
        first_query, query_end = _nth_run(run, in_segment, first, end, end, last_query_end, STEP)
        query = _load(Query, first_query, query_end, head, STEP, HEADS, DIM)
        upstream = _load(Upstream, first_query, query_end, head, STEP, HEADS, DIM)
        query_token = first_query + tl.arange(0, STEP)
        log_sum = tl.load(LogSums + head * tokens + query_token, query_token < query_end, 0.0)
        mean = tl.load(Means + head * tokens + query_token, query_token < query_end, 0.0)
        is_visible = token[:, None] < tl.where(run < in_segment, query_token + 1, prompt_end)[None, :]
        weights = tl.where(is_visible, tl.exp2(tl.dot(key, query.T) * (scale * LOG2_E) - log_sum[None, :]), 0.0)
        value_total = tl.dot(weights.to(upstream.dtype), upstream, value_total)
        score_grads = weights * (tl.dot(value, upstream.T) - mean[None, :])
        key_total = tl.dot(score_grads.to(query.dtype), query, key_total)
    _store(KeyGrad, key_total * scale, first, end, key_head, ROWS, KEY_HEADS, DIM)
    _store(ValueGrad, value_total, first, end, key_head, ROWS, KEY_HEADS, DIM)


class Tiling(NamedTuple):
    step: int
    warps: int
    stages: int


_BLOCK_TOKENS = 64
# For the forward, dQ, and dK with dV. The first set is for heads up to 64 wide.
_NARROW = Tiling(64, 4, 3), Tiling(64, 4, 3), Tiling(64, 4, 3)
_WIDE = Tiling(64, 4, 3), Tiling(32, 4, 4), Tiling(32, 4, 4)


def _list_blocks(example_lengths: np.ndarray) -> list[tuple[int, ...]]:
    """For each block: its first token, its segment's start and end, the start and end of the prompt that it also
    attends to, and, for its keys, where the prompt ends and where the last query that sees them ends."""
    blocks: list[tuple[int, ...]] = []
    start = 0
    for prompt, first_answer, *others in example_lengths.tolist():
        prompt_end, end = start + prompt, start + prompt + first_answer
        for first in range(start, end, _BLOCK_TOKENS):
            blocks.append((first, start, end, 0, 0, prompt_end, end + sum(others) if first < prompt_end else end))
        for length in others:
            begin, end = end, end + length
            blocks += [(first, begin, end, start, prompt_end, 0, end) for first in range(begin, end, _BLOCK_TOKENS)]
        start = end
    return blocks


class Blocks(NamedTuple):
    """A row's blocks, sorted with the most work first, so that all SMs finish at about the same time."""

    of_queries: Tensor
    of_keys: Tensor

    @classmethod
    def of(cls, example_lengths: np.ndarray, device: torch.device) -> "Blocks":
        blocks = np.array(_list_blocks(example_lengths), np.int32)
        first, start, _, prompt_start, prompt_end, _, last_query = blocks.T
        work = first - start + prompt_end - prompt_start, last_query - first
        return cls(*(to_device(blocks[np.argsort(-each, kind="stable")], device) for each in work))


class SharedPromptAttention(NamedTuple):
    """Calling it is differentiable. `forward` and `backward` are its halves, for contiguous tensors."""

    blocks: Blocks
    scale: float  # positive

    def __call__(self, *heads: Tensor) -> Tensor:
        return _Attention.apply(self, *(states.contiguous() for states in heads))

    def forward(self, *heads: Tensor, keeps: bool = True) -> tuple[Tensor, ...]:
        query, key, value, *sinks = heads
        output, log_sums = torch.empty_like(query), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
        self._launch(forward, 0, query, key, value, sinks[0] if sinks else None, output, log_sums)
        return output, log_sums, *heads

    def backward(self, saved: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        (output, log_sums, *heads), sinks = saved[:5], saved[5:]
        query, key, value, means = map(torch.empty_like, (*heads, log_sums))
        self._launch(query_gradient, 1, *heads, output, log_sums, upstream, means, query)
        self._launch(key_gradients, 2, *heads, log_sums, upstream, means, key, value)
        sink_weights = ((each.float()[:, None] * LOG2_E.value - log_sums).exp2() for each in sinks)
        return query, key, value, *(-(weights * means).sum(1) for weights in sink_weights)

    def _launch(self, kernel: Any, stage: int, *tensors: Any) -> None:
        (tokens, heads, dim), key_heads = tensors[0].shape, tensors[1].shape[1]
        tiling, is_for_keys = (_NARROW if dim <= 64 else _WIDE)[stage], kernel is key_gradients
        blocks = self.blocks.of_keys if is_for_keys else self.blocks.of_queries
        kernel[(blocks.shape[0] * (key_heads if is_for_keys else heads),)](
            *tensors, blocks, tokens, float(self.scale), heads, key_heads, dim, _BLOCK_TOKENS, tiling.step,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: SharedPromptAttention, *heads: Tensor) -> Tensor:
        with torch.cuda.device_of(heads[0]):
            saved = attention.forward(*heads)
        ctx.attention = attention
        ctx.save_for_backward(*saved)
        return saved[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.attention.backward(ctx.saved_tensors, upstream.contiguous())
