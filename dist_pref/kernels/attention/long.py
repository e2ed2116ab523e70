"""Attention on long sequences with cuDNN, which takes dense blocks only: causal squares and full rectangles.

A row is cut into such tiles. Where two tiles share queries, their outputs are merged by their log-sum-exps. Given the
merged output and sum, each tile's own backward is right, as in ring attention (Liu et al. 2023, arXiv:2310.01889).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from dist_pref import private

# cuDNN compiles a kernel for each new shape. So sizes are multiples of GRAIN, and have only a few significant bits.
GRAIN = 1024
_SQUARE_BITS, _RECTANGLE_BITS = 5, 3

# The output as [tokens, heads, head_dim], and each query's log-sum-exp as [tokens, heads, 1].
Attended = tuple[Tensor, Tensor]


class Tile(NamedTuple):
    """The queries are padded with zeros to `rows`, `front` of them in front. No real query sees a padding key."""

    queries: slice
    keys: tuple[slice, ...]
    front: int
    rows: int
    is_causal: bool

    def of_queries(self, states: Tensor) -> Tensor:
        return _as_batch(states[self.queries], self.front, self.rows)

    def of_keys(self, states: Tensor) -> Tensor:
        joined = torch.cat([states[run] for run in self.keys]) if len(self.keys) > 1 else states[self.keys[0]]
        return _as_batch(joined, 0, self.rows if self.is_causal else len(joined))

    def real_queries(self, batch: Tensor) -> Tensor:
        return batch[0].transpose(0, 1)[self.front : self.front + self.queries.stop - self.queries.start]

    def add_to_keys(self, total: Tensor, batch: Tensor) -> None:
        rows, start = batch[0].transpose(0, 1), 0
        for run in self.keys:
            total[run] += rows[start : (start := start + run.stop - run.start)]


def _as_batch(states: Tensor, front: int, rows: int) -> Tensor:
    if rows > len(states):
        states = functional.pad(states, (0, 0, 0, 0, front, rows - front - len(states)))
    return states.contiguous()[None].transpose(1, 2)


def _rounded(size: int, bits: int, *, up: bool) -> int:
    unit = max(GRAIN, 1 << max(size.bit_length() - bits, 0))
    return (size + (unit - 1) * up) // unit * unit


def tiles_of(example_lengths: np.ndarray, *, skips_prompts: bool = False) -> list[Tile]:
    """The prompt and the first answer make one square. Each other answer gets a rectangle for most of the prompt's
    keys, and a square for the remaining keys and its own. With `skips_prompts`, the first answer and the prompt's last
    token are tiled in that way too."""
    tiles, end = [], 0
    for prompt, first, *others in example_lengths.tolist():
        start, end = end, end + prompt + first
        if skips_prompts:
            tiles += _answer_tiles(start, prompt - 1, slice(end - first - 1, end))
        else:
            whole = slice(start, end)
            tiles.append(Tile(whole, (whole,), 0, _rounded(end - start, _SQUARE_BITS, up=True), True))
        for length in filter(None, others):
            tiles += _answer_tiles(start, prompt, slice(end, end := end + length))
    return tiles


def _answer_tiles(start: int, prompt: int, own: slice) -> list[Tile]:
    most, length = _rounded(prompt, _RECTANGLE_BITS, up=False), own.stop - own.start
    rest, side = slice(start + most, start + prompt), _rounded(prompt - most + length, _SQUARE_BITS, up=True)
    square = Tile(own, (rest, own), prompt - most, side, True)
    rectangle = Tile(own, (slice(start, start + most),), 0, _rounded(length, _RECTANGLE_BITS, up=True), False)
    return [square, rectangle] if most else [square]


def _attend(tiles: Sequence[Tile], scale: float, query: Tensor, key: Tensor, value: Tensor, *sinks: Tensor) -> Attended:
    # Zeros, for the queries that no tile has.
    output, log_sums = query.new_zeros(query.shape), query.new_zeros(*query.shape[:2], 1, dtype=torch.float32)
    for tile in tiles:
        heads = tile.of_queries(query), tile.of_keys(key), tile.of_keys(value)
        part, sums = map(tile.real_queries, private.cudnn_attention(*heads, tile.is_causal, scale))
        if not tile.is_causal:  # the previous tile was the square of the same queries
            both = torch.logaddexp(sums, log_sums[tile.queries])
            part, sums = torch.lerp(output[tile.queries].float(), part.float(), (sums - both).exp()), both
        output[tile.queries], log_sums[tile.queries] = part, sums
    if sinks:
        own_sums, log_sums = log_sums, torch.logaddexp(log_sums, sinks[0].float()[:, None])
        output *= (own_sums - log_sums).exp()
    return output, log_sums


class TiledAttention(torch.autograd.Function):
    """If `kept` is a list, one call stores its result there, and the next call takes that result and skips the work."""

    @staticmethod
    def forward(ctx: Any, tiles: Sequence[Tile], scale: float, kept: list[Attended] | None, *heads: Tensor) -> Tensor:
        if kept:
            output, log_sums = kept.pop()
        else:
            output, log_sums = _attend(tiles, scale, *heads)
            if kept is not None:
                kept.append((output.detach(), log_sums))
        ctx.tiles, ctx.scale = tiles, scale
        ctx.save_for_backward(output, log_sums, *heads)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        output, log_sums, query, key, value, *sinks = ctx.saved_tensors
        totals = [states.new_zeros(states.shape) for states in (query, key, value)]
        for tile in ctx.tiles:
            query_grad, key_grad, value_grad = private.cudnn_attention_backward(
                tile.of_queries(upstream), tile.of_queries(query), tile.of_keys(key), tile.of_keys(value),
                tile.of_queries(output), tile.of_queries(log_sums).contiguous(), tile.is_causal, ctx.scale,
            )  # fmt: skip
            totals[0][tile.queries] += tile.real_queries(query_grad)
            tile.add_to_keys(totals[1], key_grad)
            tile.add_to_keys(totals[2], value_grad)
        if sinks:
            means = (upstream.float() * output).sum(2)
            totals.append(-((sinks[0] - log_sums[..., 0]).exp() * means).sum(0))
        return None, None, None, *totals
