"""Triton kernels for attention in a row of `prompt chosen rejected` pairs, by FlashAttention-2's method.

Dao 2023, arXiv:2307.08691. They read keys where they lie, so a prompt's are neither copied for the rejected answer nor
summed again in backward. A program takes one block of one segment, `prompt chosen` or `rejected`, and one head.
Scores are in bits, and tensors are [tokens, heads, DIM].
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _block(Blocks: Pointer, HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's head, first token, segment, the prompt that it sees, and the answer that sees it."""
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
    Query: Pointer, Key: Pointer, Value: Pointer, Output: Pointer, LogSums: Pointer, Blocks: Pointer, tokens: tl.tensor,
    scale: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    head, first, start, end, prompt_start, prompt_end, _, _ = _block(Blocks, HEADS)
    key_head, token = head // (HEADS // KEY_HEADS), first + tl.arange(0, ROWS)
    query = _load(Query, first, end, head, ROWS, HEADS, DIM)
    peak, mass = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, DIM), tl.float32)
    in_prompt = tl.cdiv(prompt_end - prompt_start, STEP)
    for index in range(in_prompt + tl.cdiv(tl.minimum(first + ROWS, end) - start, STEP)):
        first_key, key_end = _nth_run(index, in_prompt, prompt_start, prompt_end, start, end, STEP)
        key = _load(Key, first_key, key_end, key_head, STEP, KEY_HEADS, DIM)
        value = _load(Value, first_key, key_end, key_head, STEP, KEY_HEADS, DIM)
        is_visible = tl.arange(0, STEP)[None, :] < (tl.minimum(token + 1, key_end) - first_key)[:, None]
        scores = tl.where(is_visible, tl.dot(query, key.T), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
        weights, fade = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * fade[:, None])
    _store(Output, total * (1 / mass)[:, None], first, end, head, ROWS, HEADS, DIM)
    tl.store(LogSums + head * tokens + token, peak + tl.log2(mass), token < end)


@triton.jit(do_not_specialize=["tokens"])
def query_gradient(
    Query: Pointer, Key: Pointer, Value: Pointer, Output: Pointer, LogSums: Pointer, Upstream: Pointer, Means: Pointer,
    QueryGrad: Pointer, Blocks: Pointer, tokens: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves each query's mean gradient of its weights, for `key_gradients`."""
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
        slopes = weights * (tl.dot(upstream, value.T) - mean[:, None])
        total = tl.dot(slopes.to(key.dtype), key, total)
    _store(QueryGrad, total * scale, first, end, head, ROWS, HEADS, DIM)


@triton.jit(do_not_specialize=["tokens"])
def key_gradients(
    Query: Pointer, Key: Pointer, Value: Pointer, LogSums: Pointer, Upstream: Pointer, Means: Pointer, KeyGrad: Pointer,
    ValueGrad: Pointer, Blocks: Pointer, tokens: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A query past its range is loaded as zeros, and so adds nothing."""
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    key_head, first, _, end, _, _, prompt_end, pair_end = _block(Blocks, KEY_HEADS)
    token = first + tl.arange(0, ROWS)
    key = _load(Key, first, end, key_head, ROWS, KEY_HEADS, DIM)
    value = _load(Value, first, end, key_head, ROWS, KEY_HEADS, DIM)
    key_total, value_total = tl.zeros((ROWS, DIM), tl.float32), tl.zeros((ROWS, DIM), tl.float32)
    in_segment = tl.cdiv(end - first, STEP)
    for index in range(GROUP * (in_segment + tl.cdiv(pair_end - end, STEP))):
        run, head = index // GROUP, key_head * GROUP + index % GROUP
        first_query, query_end = _nth_run(run, in_segment, first, end, end, pair_end, STEP)
        query = _load(Query, first_query, query_end, head, STEP, HEADS, DIM)
        upstream = _load(Upstream, first_query, query_end, head, STEP, HEADS, DIM)
        asker = first_query + tl.arange(0, STEP)
        log_sum = tl.load(LogSums + head * tokens + asker, asker < query_end, 0.0)
        mean = tl.load(Means + head * tokens + asker, asker < query_end, 0.0)
        is_visible = token[:, None] < tl.where(run < in_segment, asker + 1, prompt_end)[None, :]
        weights = tl.where(is_visible, tl.exp2(tl.dot(key, query.T) * (scale * LOG2_E) - log_sum[None, :]), 0.0)
        value_total = tl.dot(weights.to(upstream.dtype), upstream, value_total)
        slopes = weights * (tl.dot(value, upstream.T) - mean[None, :])
        key_total = tl.dot(slopes.to(query.dtype), query, key_total)
    _store(KeyGrad, key_total * scale, first, end, key_head, ROWS, KEY_HEADS, DIM)
    _store(ValueGrad, value_total, first, end, key_head, ROWS, KEY_HEADS, DIM)
