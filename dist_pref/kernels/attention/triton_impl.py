"""Triton kernels for attention in a packed row, by FlashAttention-2's method: Dao 2023, arXiv:2307.08691.

The kernels read K and V in place, so the prompt is not copied for each answer, and no gradients of copies are summed. A
program takes one head and one block of one segment. Scores are base-2 logs, and tensors are [tokens, heads, DIM]. Tile
shapes are tuned for Hopper, and a new token count compiles nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.common.host import to_device
from dist_pref.kernels.attention.segments import Segments, sequence_positions

Pointer: TypeAlias = tl.tensor

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _block(Blocks: Pointer, HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's head, the first of the columns that it writes, and its row of `_list_blocks`."""
    part, whole = tl.program_id(0) % (DIM // COLUMNS), tl.program_id(0) // (DIM // COLUMNS)
    row = Blocks + whole // HEADS * 7
    return (
        whole % HEADS, part * COLUMNS, tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3),
        tl.load(row + 4), tl.load(row + 5), tl.load(row + 6),
    )  # fmt: skip


@triton.jit
def _places(
    Heads: Pointer, first: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    within = tl.arange(0, ROWS)[:, None] * (HEADS * DIM) + tl.arange(0, COLUMNS)[None, :]
    return Heads + (first.to(tl.int64) * HEADS + head) * DIM + within


@triton.jit
def _load(
    Heads: Pointer, first: tl.tensor, end: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    places = _places(Heads, first, head, ROWS, HEADS, DIM, COLUMNS)
    return tl.load(places, tl.arange(0, ROWS)[:, None] < end - first, 0.0)


@triton.jit
def _store(
    Heads: Pointer, values: tl.tensor, first: tl.tensor, end: tl.tensor, head: tl.tensor, HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
    places = _places(Heads, first, head, values.shape[0], HEADS, DIM, values.shape[1])
    tl.store(places, values.to(Heads.dtype.element_ty), tl.arange(0, values.shape[0])[:, None] < end - first)


@triton.jit
def _nth_run(
    index: tl.tensor, count: tl.tensor, start: tl.tensor, end: tl.tensor, later_start: tl.tensor, later_end: tl.tensor,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Walks two ranges in one loop, which keeps its loads in flight. The first range takes `count` steps."""
    is_first = index < count
    return tl.where(is_first, start, later_start - count * STEP) + index * STEP, tl.where(is_first, end, later_end)


@triton.jit
def _first_keys(
    first: tl.tensor, start: tl.tensor, prompt_start: tl.tensor, prompt_end: tl.tensor, window: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first keys that a block of queries sees, in the prompt and in its own segment."""
    if window is not None:
        oldest = first - window + 1
        prompt_start = tl.minimum(tl.maximum(prompt_start, oldest - start + prompt_end), prompt_end)
        start = tl.maximum(start, oldest)
    return prompt_start, start


@triton.jit
def _sees(
    token: tl.tensor, first_key: tl.tensor, key_end: tl.tensor, start: tl.tensor, window: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    is_visible = tl.arange(0, STEP)[None, :] < (tl.minimum(token + 1, key_end) - first_key)[:, None]
    if window is not None:
        other_answers = tl.maximum(start - key_end, 0)  # their tokens lie between the prompt and these queries
        is_visible &= tl.arange(0, STEP)[None, :] > (token - other_answers - window - first_key)[:, None]
    return is_visible


@triton.jit
def _capped(products: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(products / cap)"""
    return products if cap is None else cap - 2 * cap / (1 + tl.exp2(products * (2 * LOG2_E / cap)))


@triton.jit
def _through_cap(gradients: tl.tensor, capped: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return gradients if cap is None else gradients * (1 - capped * capped * (1 / (cap * cap)))


@triton.jit(do_not_specialize=["tokens", "window"], do_not_specialize_on_alignment=["Sinks"])
def forward(
    Query: Pointer, Key: Pointer, Value: Pointer, Sinks: Pointer, Output: Pointer, LogSums: Pointer, Blocks: Pointer,
    tokens: tl.tensor, scale: tl.tensor, cap: tl.tensor, window: tl.tensor, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A sink is one more score in the softmax's sum, so the gradients' kernels need not know of it."""
    head, column, first, start, end, prompt_start, prompt_end, _, _ = _block(Blocks, HEADS, DIM, COLUMNS)
    key_head, token = head // (HEADS // KEY_HEADS), first + tl.arange(0, ROWS)
    query = _load(Query, first, end, head, ROWS, HEADS, DIM, DIM)
    # The peak starts finite, since a window may hide all of a query's first tile.
    peak, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if Sinks is not None:
        peak, mass = mass + tl.load(Sinks + head).to(tl.float32) * LOG2_E, mass + 1
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    prompt_start, own_start = _first_keys(first, start, prompt_start, prompt_end, window)
    in_prompt = tl.cdiv(prompt_end - prompt_start, STEP)
    for index in range(in_prompt + tl.cdiv(tl.minimum(first + ROWS, end) - own_start, STEP)):
        first_key, key_end = _nth_run(index, in_prompt, prompt_start, prompt_end, own_start, end, STEP)
        key = _load(Key, first_key, key_end, key_head, STEP, KEY_HEADS, DIM, DIM)
        value = _load(Value + column, first_key, key_end, key_head, STEP, KEY_HEADS, DIM, COLUMNS)
        is_visible = _sees(token, first_key, key_end, start, window, STEP)
        scores = tl.where(is_visible, _capped(tl.dot(query, key.T), cap), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
        weights, rescale = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * rescale + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None])
    _store(Output + column, total * (1 / mass)[:, None], first, end, head, HEADS, DIM)
    tl.store(LogSums + head * tokens + token, peak + tl.log2(mass), token < tl.where(column == 0, end, 0))


@triton.jit(do_not_specialize=["tokens", "window"])
def query_gradient(
    Query: Pointer, Key: Pointer, Value: Pointer, Output: Pointer, LogSums: Pointer, Upstream: Pointer, Means: Pointer,
    QueryGrad: Pointer, Blocks: Pointer, tokens: tl.tensor, scale: tl.tensor, cap: tl.tensor, window: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also stores each query's sum of dO * O in `Means`, which `key_gradients` reads."""
    head, column, first, start, end, prompt_start, prompt_end, _, _ = _block(Blocks, HEADS, DIM, COLUMNS)
    key_head, token = head // (HEADS // KEY_HEADS), first + tl.arange(0, ROWS)
    upstream = _load(Upstream, first, end, head, ROWS, HEADS, DIM, DIM)
    mean = tl.sum(upstream.to(tl.float32) * _load(Output, first, end, head, ROWS, HEADS, DIM, DIM).to(tl.float32), 1)
    tl.store(Means + head * tokens + token, mean, token < tl.where(column == 0, end, 0))
    query = _load(Query, first, end, head, ROWS, HEADS, DIM, DIM)
    log_sum = tl.load(LogSums + head * tokens + token, token < end, 0.0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    prompt_start, own_start = _first_keys(first, start, prompt_start, prompt_end, window)
    in_prompt = tl.cdiv(prompt_end - prompt_start, STEP)
    for index in range(in_prompt + tl.cdiv(tl.minimum(first + ROWS, end) - own_start, STEP)):
        first_key, key_end = _nth_run(index, in_prompt, prompt_start, prompt_end, own_start, end, STEP)
        key = _load(Key, first_key, key_end, key_head, STEP, KEY_HEADS, DIM, DIM)
        value = _load(Value, first_key, key_end, key_head, STEP, KEY_HEADS, DIM, DIM)
        is_visible = _sees(token, first_key, key_end, start, window, STEP)
        scores = _capped(tl.dot(query, key.T), cap)
        weights = tl.where(is_visible, tl.exp2(scores * (scale * LOG2_E) - log_sum[:, None]), 0.0)
        score_grads = _through_cap(weights * (tl.dot(upstream, value.T) - mean[:, None]), scores, cap)
        if COLUMNS < DIM:
            key = _load(Key + column, first_key, key_end, key_head, STEP, KEY_HEADS, DIM, COLUMNS)
        total = tl.dot(score_grads.to(key.dtype), key, total)
    _store(QueryGrad + column, total * scale, first, end, head, HEADS, DIM)


@triton.jit(do_not_specialize=["tokens", "window"])
def key_gradients(
    Query: Pointer, Key: Pointer, Value: Pointer, LogSums: Pointer, Upstream: Pointer, Means: Pointer, KeyGrad: Pointer,
    ValueGrad: Pointer, Positions: Pointer, Blocks: Pointer, tokens: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    window: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Either gradient may be None. A query past its range is loaded as zeros, and so adds nothing."""
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    key_head, column, first, _, end, _, _, prompt_end, last_query_end = _block(Blocks, KEY_HEADS, DIM, COLUMNS)
    token, own_end = first + tl.arange(0, ROWS), end
    if window is not None:
        unseen_from, reach = tl.load(Positions + first) + tl.arange(0, ROWS) + window, first + ROWS - 1 + window
        own_end, last_query_end = tl.minimum(end, reach), tl.where(reach > prompt_end, last_query_end, end)
    key = _load(Key, first, end, key_head, ROWS, KEY_HEADS, DIM, DIM)
    value = _load(Value, first, end, key_head, ROWS, KEY_HEADS, DIM, DIM)
    key_total, value_total = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    in_segment = tl.cdiv(own_end - first, STEP)
    for index in range(GROUP * (in_segment + tl.cdiv(last_query_end - end, STEP))):
        run, head = index // GROUP, key_head * GROUP + index % GROUP
        first_query, query_end = _nth_run(run, in_segment, first, own_end, end, last_query_end, STEP)
        query = _load(Query, first_query, query_end, head, STEP, HEADS, DIM, DIM)
        upstream = _load(Upstream, first_query, query_end, head, STEP, HEADS, DIM, DIM)
        query_token = first_query + tl.arange(0, STEP)
        log_sum = tl.load(LogSums + head * tokens + query_token, query_token < query_end, 0.0)
        mean = tl.load(Means + head * tokens + query_token, query_token < query_end, 0.0)
        is_visible = token[:, None] < tl.where(run < in_segment, query_token + 1, prompt_end)[None, :]
        if window is not None:
            is_visible &= tl.load(Positions + query_token, query_token < query_end, 0)[None, :] < unseen_from[:, None]
        scores = _capped(tl.dot(key, query.T), cap)
        weights = tl.where(is_visible, tl.exp2(scores * (scale * LOG2_E) - log_sum[None, :]), 0.0)
        if ValueGrad is not None:
            part = upstream
            if COLUMNS < DIM:
                part = _load(Upstream + column, first_query, query_end, head, STEP, HEADS, DIM, COLUMNS)
            value_total = tl.dot(weights.to(part.dtype), part, value_total)
        if KeyGrad is not None:
            score_grads = _through_cap(weights * (tl.dot(value, upstream.T) - mean[None, :]), scores, cap)
            if COLUMNS < DIM:
                query = _load(Query + column, first_query, query_end, head, STEP, HEADS, DIM, COLUMNS)
            key_total = tl.dot(score_grads.to(query.dtype), query, key_total)
    if KeyGrad is not None:
        _store(KeyGrad + column, key_total * scale, first, end, key_head, KEY_HEADS, DIM)
    if ValueGrad is not None:
        _store(ValueGrad + column, value_total, first, end, key_head, KEY_HEADS, DIM)


class Tiling(NamedTuple):
    step: int
    stages: int
    rows: int = 64
    registers: int | None = None  # the most for one thread, so that two programs fit on an SM


# The most float32 sums that one row of a block can hold in registers. Wider heads are split over several programs, and
# so are dK and dV if they do not fit together. Each of those programs computes the scores again.
_MAX_COLUMNS = 256
# By head size, the tilings of the forward, dQ, dK, and dV if it has its own launch. Smaller heads use those of 64.
_TILINGS = {
    64: (Tiling(64, 3), Tiling(64, 3), Tiling(64, 3)),
    128: (Tiling(64, 3), Tiling(32, 3, rows=128, registers=128), Tiling(32, 4)),
    256: (Tiling(64, 2, rows=128), Tiling(16, 3), Tiling(32, 3), Tiling(32, 3)),
    512: (Tiling(32, 3), Tiling(32, 1), Tiling(32, 1), Tiling(32, 3)),
}


def _list_blocks(example_lengths: np.ndarray, rows: int) -> list[tuple[int, ...]]:
    """Each block is: its first token; its segment's start and end; the start and end of the prompt that its queries
    also attend to; and, for its keys' gradients, the prompt's end and the end of the queries that see them."""
    blocks: list[tuple[int, ...]] = []
    start = 0
    for prompt, first_answer, *others in example_lengths.tolist():
        prompt_end, end = start + prompt, start + prompt + first_answer
        for first in range(start, end, rows):
            blocks.append((first, start, end, 0, 0, prompt_end, end + sum(others) if first < prompt_end else end))
        for length in others:
            begin, end = end, end + length
            blocks += [(first, begin, end, start, prompt_end, 0, end) for first in range(begin, end, rows)]
        start = end
    return blocks


def _sorted_blocks(segments: Segments, rows: int) -> list[np.ndarray]:
    """The blocks for queries and for keys, each sorted with the most work first, so that all SMs finish together.

    The lists are padded with empty blocks, so that one CUDA graph's grid serves all rows of the same length.
    """
    listed = _list_blocks(segments.example_lengths, rows)
    blocks = np.zeros((segments.tokens // rows + segments.rounded_count, 7), np.int32)
    blocks[: len(listed)] = listed
    first, start, _, prompt_start, prompt_end, _, last_query = blocks.T
    work = first - start + prompt_end - prompt_start, last_query - first
    return [blocks[np.argsort(-each, kind="stable")] for each in work]


class Launches(NamedTuple):
    """What the kernels need for one row and one kind of layer."""

    tilings: Sequence[Tiling]
    blocks: Sequence[Tensor]  # for each tiling
    window: int | None
    positions: Tensor | None  # each token's position in its sequence, if there is a window
    softcap: float | None

    @classmethod
    def of(cls, segments: Segments, head_dim: int, window: int | None, softcap: float | None) -> "Launches":
        lengths, device, tilings = segments.example_lengths, segments.key_index.device, _TILINGS[max(head_dim, 64)]
        by_rows = {
            rows: [to_device(blocks, device) for blocks in _sorted_blocks(segments, rows)]
            for rows in {tiling.rows for tiling in tilings}
        }
        tables = [by_rows[tiling.rows][stage > 1] for stage, tiling in enumerate(tilings)]
        positions = to_device(sequence_positions(lengths).astype(np.int32), device) if window else None
        return cls(tilings, tables, window, positions, softcap)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.blocks] if self.positions is None else [*self.blocks, self.positions]

    def reading(self, placeholder: Callable[[Tensor], Tensor]) -> "Launches":
        positions = None if self.positions is None else placeholder(self.positions)
        return self._replace(blocks=list(map(placeholder, self.blocks)), positions=positions)


class SharedPromptAttention(NamedTuple):
    """Calling it goes through autograd. `forward` and `backward` bypass autograd, and need contiguous tensors."""

    launches: Launches
    scale: float  # positive

    def __call__(self, *heads: Tensor) -> Tensor:
        return _Attention.apply(self, *(states.contiguous() for states in heads))

    def forward(self, *heads: Tensor, keeps: bool = True) -> tuple[Tensor, ...]:
        query, key, value, *sinks = heads
        output, log_sums = torch.empty_like(query), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
        # The sinks are cast so that the kernel that the trial compiled serves every dtype of weights.
        self._launch(forward, 0, query, key, value, sinks[0].float() if sinks else None, output, log_sums)
        return output, log_sums, *heads

    def backward(self, saved: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        (output, log_sums, *heads), sinks = saved[:5], saved[5:]
        query, key, value, means = map(torch.empty_like, (*heads, log_sums))
        self._launch(query_gradient, 1, *heads, output, log_sums, upstream, means, query)
        passes = [(key, None), (None, value)] if 2 * key.shape[2] > _MAX_COLUMNS else [(key, value)]
        for stage, gradients in enumerate(passes, 2):
            self._launch(key_gradients, stage, *heads, log_sums, upstream, means, *gradients, self.launches.positions)
        sink_weights = ((each.float()[:, None] * LOG2_E.value - log_sums).exp2() for each in sinks)
        return query, key, value, *(-(weights * means).sum(1) for weights in sink_weights)

    def _launch(self, kernel: Any, stage: int, *tensors: Any) -> None:
        (tokens, heads, dim), key_heads, launches = tensors[0].shape, tensors[1].shape[1], self.launches
        step, stages, rows, registers = launches.tilings[stage]
        blocks, columns = launches.blocks[stage], min(dim, _MAX_COLUMNS)
        cap = launches.softcap and launches.softcap / self.scale  # the cap for the unscaled products
        kernel[(blocks.shape[0] * (key_heads if kernel is key_gradients else heads) * dim // columns,)](
            *tensors, blocks, tokens, float(self.scale), cap, launches.window, heads, key_heads, dim, columns, rows,
            step, num_warps=rows // 16, num_stages=stages, maxnreg=registers, enable_fp_fusion=True,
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
