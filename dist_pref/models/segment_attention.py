"""Causal attention within variable-length segments, each one's last query lined up with its last key."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from dist_pref.data.layout import Segments, lay_out
from dist_pref.data.records import Pair
from dist_pref.host import send
from dist_pref.kernels.block import Attention
from dist_pref.kernels.devices import is_hopper
from dist_pref.kernels.trials import Draw, passes_trial

# Below this, plain maths is cheaper than compiling FlexAttention.
_FEWEST_FLEX_TOKENS = 256
# Our kernels are tuned for sequences up to this long, where PyTorch's spends much of its time outside the products.
_MOST_TRITON_KEYS = 8192
# For GPUs with 99 KB of shared memory, where FlexAttention's own tiles may not fit.
_SMALL_FLEX_TILES = dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), 32)
# A trial's pairs. Each rejected answer has more keys than queries, and the window hides some of them.
_TRIAL_LENGTHS, _TRIAL_WINDOW = ((150, 70, 35), (9, 20, 75)), 100


class AttentionRule(NamedTuple):
    scale: float
    window: int | None  # keys that a query sees, its own included
    softcap: float | None
    dropout: float


# Takes queries, keys and values.
Kernel = Callable[[Tensor, Tensor, Tensor, Segments, AttentionRule], Tensor]
# The heads and head size of queries, of keys and of values.
HeadShapes = tuple[tuple[int, ...], ...]


def attend_shared(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    """All tensors are [the row's tokens, heads, head_dim]; keys and values may have fewer heads."""
    if key.shape == value.shape and _suits_triton(query.device, query.dtype, query.shape[-1], segments, rule):
        return _triton(query, key, value, segments, rule)
    if rule.window is not None and rule.window >= max(segments.key_lengths):
        rule = rule._replace(window=None)
    shapes = tuple(tuple(states.shape[1:]) for states in (query, key, value))
    kernels = (
        each for each in _candidates(query, value, rule) if _is_right(each, query.device, query.dtype, shapes, rule)
    )
    return _with_gathered_keys(next(kernels, _one_by_one), query, key, value, segments, rule)


def _candidates(query: Tensor, value: Tensor, rule: AttentionRule) -> list[Kernel]:
    """The fast kernels that take such attention, the fastest first."""
    head_dim = query.shape[-1]
    if rule.softcap:
        suits = query.is_cuda and len(query) >= _FEWEST_FLEX_TOKENS and head_dim >= 16 and not rule.dropout
        return [_flex, _flex_in_small_tiles] * suits
    has_usual_heads = head_dim % 8 == 0 and value.shape[-1] <= head_dim <= 256
    return [_flash] * (_has_flash(query.device) and query.dtype != torch.float32 and has_usual_heads)


def _with_gathered_keys(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule
) -> Tensor:
    """All kernels but ours need each segment to have its own copy of its prompt's keys and values."""
    key, value = (states.index_select(0, segments.key_index) for states in (key, value))
    return kernel(query, key, value, segments, rule)


@functools.cache
def _is_right(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, shapes: HeadShapes, rule: AttentionRule
) -> bool:
    """Tries the kernel's output and gradients against plain attention in float32."""
    rule = rule._replace(window=rule.window and _TRIAL_WINDOW, dropout=0.0)

    def results(attend: Kernel, cast_to: torch.dtype, draw: Draw) -> list[Tensor]:
        pairs = [Pair(*([0] * length for length in lengths)) for lengths in _TRIAL_LENGTHS]
        segments: Any = lay_out(pairs, "shared_prompt", device).segments
        heads = [draw(sum(segments.query_lengths), *shape).to(cast_to).requires_grad_() for shape in shapes]
        output = attend(heads[0], heads[1], heads[2], segments, rule)
        return [output, *torch.autograd.grad(output, heads, draw(*output.shape).to(cast_to))]

    fast = kernel if kernel is _triton else functools.partial(_with_gathered_keys, kernel)
    plain = functools.partial(_with_gathered_keys, _one_by_one)
    trials = functools.partial(results, fast, dtype), functools.partial(results, plain, torch.float32)
    return passes_trial(f"Attention ({kernel.__name__.strip('_').replace('_', ' ')})", device, dtype, *trials)


def _triton(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    from dist_pref.kernels.triton_attention import attend_pairs

    return attend_pairs(query, key, value, rule.scale, functools.partial(_triton_blocks, segments))


def bare_attention(
    device: torch.device, dtype: torch.dtype, head_dim: int, segments: Segments, rule: AttentionRule
) -> Attention | None:
    """`attend_shared` without autograd, where it runs our own kernels."""
    if not _suits_triton(device, dtype, head_dim, segments, rule):
        return None
    from dist_pref.kernels.triton_attention import PairAttention

    return PairAttention(rule.scale, functools.partial(_triton_blocks, segments))


def _suits_triton(
    device: torch.device, dtype: torch.dtype, head_dim: int, segments: Segments, rule: AttentionRule
) -> bool:
    return (
        is_hopper(device)
        and dtype != torch.float32
        and head_dim in (16, 32, 64, 128)
        and max(segments.key_lengths) <= min(rule.window or _MOST_TRITON_KEYS, _MOST_TRITON_KEYS)
        and not (rule.softcap or rule.dropout or rule.scale <= 0)
        and _is_right(_triton, device, dtype, ((4, head_dim), (2, head_dim), (2, head_dim)), rule._replace(window=None))
    )


def _triton_blocks(segments: Segments, *shape: Any) -> Tensor:
    if shape not in segments.cache:
        from dist_pref.kernels.triton_attention import list_blocks

        first, rejected = np.reshape(segments.query_lengths, (-1, 2)).T
        prompts = segments.key_lengths[1::2] - rejected
        parts = np.stack([prompts, first - prompts, rejected], 1)
        segments.cache[shape] = send(list_blocks(parts, *shape), segments.key_index.device)
    return segments.cache[shape]


@functools.cache
def _has_flash(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device)[0] >= 8


def _flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    """The operator behind torch.nn.attention.varlen, whose wrapper has no dropout and changes between releases."""
    missing = query.shape[-1] - value.shape[-1]  # latent attention has narrower values
    # On ROCm, any window argument lines the causal mask up with the first key, so none is given without need.
    window = {} if rule.window is None else {"window_size_left": rule.window - 1, "window_size_right": 0}
    output = torch.ops.aten._flash_attention_forward(
        query, key, functional.pad(value, (0, missing)) if missing else value,
        segments.query_starts, segments.key_starts, max(segments.query_lengths), max(segments.key_lengths),
        rule.dropout, True, False, scale=rule.scale, **window,
    )[0]  # fmt: skip
    return output[..., :-missing] if missing else output


def _one_by_one(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    group = query.shape[1] // key.shape[1]
    queries = query.transpose(0, 1)[None].split(segments.query_lengths, 2)
    keys, values = (
        states.repeat_interleave(group, 1).transpose(0, 1)[None].split(segments.key_lengths, 2)
        for states in (key, value)
    )
    outputs = [_one_segment(*states, rule) for states in zip(queries, keys, values, strict=True)]
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def _one_segment(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
    # SDPA's own is_causal lines up the first query with the first key.
    shift = key.shape[2] - query.shape[2]
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril_(shift)
    if rule.window is not None:
        visible.triu_(shift - rule.window + 1)
    if not rule.softcap:
        return functional.scaled_dot_product_attention(query, key, value, visible, rule.dropout, scale=rule.scale)
    scores = rule.softcap * torch.tanh((query @ key.mT).float() * (rule.scale / rule.softcap))
    weights = functional.dropout(scores.masked_fill(~visible, -torch.inf).softmax(-1), rule.dropout)
    return weights.to(value.dtype) @ value


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


@functools.cache
def _cap_scores(softcap: float, device: torch.device) -> Callable[..., Tensor]:
    cap = torch.tensor(softcap, dtype=torch.float32, device=device)
    return lambda score, *_: cap * torch.tanh(score / cap)


def _flex_in_small_tiles(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    return _flex(query, key, value, segments, rule, _SMALL_FLEX_TILES | {"num_stages": 1})


def _flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    rule: AttentionRule,
    tiles: dict[str, int] | None = None,
) -> Tensor:
    if rule.window not in segments.cache:
        segments.cache[rule.window] = _block_mask(segments, len(query), len(key), rule.window)
    output = _compiled(flex_attention)(
        *(states.transpose(0, 1)[None] for states in (query, key, value)),
        score_mod=_cap_scores(rule.softcap, query.device),
        block_mask=segments.cache[rule.window],
        scale=rule.scale,
        enable_gqa=True,
        kernel_options=tiles,
    )
    return output[0].transpose(0, 1)


def _block_mask(segments: Segments, queries: int, keys: int, window: int | None) -> BlockMask:
    """Each query sees one unbroken range of the keys."""
    index = torch.arange(queries, dtype=torch.int32, device=segments.key_index.device)
    next_segment = torch.searchsorted(segments.query_starts, index, right=True)
    last = index + (segments.key_starts - segments.query_starts)[next_segment]
    first = segments.key_starts[next_segment - 1]
    if window is not None:
        first = torch.maximum(first, last - window + 1)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= last[query])

    return _compiled(create_block_mask)(is_visible, None, None, queries, keys, device=index.device)
