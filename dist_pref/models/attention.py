"""Attention for the shared-prompt layout, as transformers calls it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from dist_pref.data.layout import Segments
from dist_pref.errors import UsageError
from dist_pref.kernels.devices import product_dtype
from dist_pref.models.segment_attention import AttentionRule, attend_shared
from dist_pref.parallel.sequence import SequenceGroup

_IMPLEMENTATION = "dist_pref_shared_prompt"

# Arguments that models hand down to attention but that do not change its result.
_BYSTANDERS = {
    "position_ids",
    "cache_position",
    "position_embeddings",
    "return_dict",
    "output_router_logits",
    "logits_to_keep",
}


@dataclass(frozen=True)
class Row:
    """The shared-prompt row that a forward is running."""

    segments: Segments
    sequence: SequenceGroup
    # In a probe: why the model cannot run the layout. Raising in mid-forward would upset a sharding wrapper's hooks.
    objections: list[str] | None = None
    # Of this rank's positions, those whose final states will be read. None is all.
    needed_positions: Tensor | None = None

    def object(self, reason: str) -> None:
        if self.objections is None:
            raise UsageError(f"The model cannot share prompts: {reason}. Set layout: padded.")
        self.objections.append(reason)


_row: ContextVar[Row] = ContextVar("row")


class SharedMask:
    """Stands in for the mask tensor, which reaches attention in every model, and in recomputation too.

    Some models reveal their window only through the mask they ask for.
    """

    def __init__(self, row: Row, window: int | None, *, is_plain: bool) -> None:
        self.row, self.window, self.is_plain = row, window, is_plain


@contextmanager
def running(row: Row) -> Iterator[None]:
    token = _row.set(row)
    try:
        yield
    finally:
        _row.reset(token)


def sharing_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Only for a while, and only in the language model, so that generation and vision towers keep their attention."""
    if "_text_configs" not in vars(model):  # once: a walk through a model with adapters takes milliseconds
        kind = type(model.config.get_text_config())
        modules = [module for module in model.modules() if type(vars(module).get("config")) is kind]
        for module in modules:
            if "_follows_mask" not in vars(module) and not isinstance(module, PreTrainedModel):
                module.forward, module._follows_mask = partial(_following_mask, module.config, module.forward), True
        model._text_configs = list({id(module.config): module.config for module in modules}.values())
    return _switched(model._text_configs)


def _following_mask(config: PreTrainedConfig, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Backward recomputes layers of any earlier forward, ours or not. Each one's mask tells which it was."""
    is_ours = any(isinstance(argument, SharedMask) for argument in (*args, *kwargs.values()))
    if not is_ours or config._attn_implementation == _IMPLEMENTATION:
        return forward(*args, **kwargs)
    with _switched([config]):
        return forward(*args, **kwargs)


@contextmanager
def _switched(configs: Iterable[PreTrainedConfig]) -> Iterator[None]:
    previous = [(config, config._attn_implementation) for config in configs]
    for config, _ in previous:
        config._attn_implementation_internal = _IMPLEMENTATION
    try:
        yield
    finally:
        for config, implementation in previous:
            config._attn_implementation_internal = implementation


def _make_mask(
    *,
    mask_function: Callable[..., Tensor],
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> SharedMask:
    row = _row.get()
    # Only custom overlays need vmap.
    is_plain = not use_vmap and (row.objections is None or _is_plain(mask_function, row, local_size, device))
    return SharedMask(row, local_size, is_plain=is_plain)


def _is_plain(mask_function: Callable[..., Tensor], row: Row, window: int | None, device: torch.device) -> bool:
    zero, index = torch.tensor(0, device=device), torch.arange(sum(row.segments.query_lengths), device=device)
    distance = index[:, None] - index
    is_visible = (distance >= 0) & (distance < (window or len(index)))
    if (mask_function(zero, zero, index[:, None], index) != is_visible).any():
        return False
    # A chunked mask, unlike a window, hides the token just before a chunk, however far past the probe that lies.
    if window is None or window < len(index):
        return True
    try:  # with indices on the host, where one past the row's end cannot harm the device
        return bool(mask_function(*torch.tensor([0, 0, window, window - 1])))
    except IndexError:
        return False


def _attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,  # [1, kv_heads, tokens, head_dim]
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, SharedMask):
        attention_mask = SharedMask(_row.get(), None, is_plain=False)
    row = attention_mask.row
    unknown = [name for name, given in others.items() if given is not None and given is not False]
    if unknown := sorted(set(unknown) - _BYSTANDERS):
        row.object(f"its attention takes {', '.join(unknown)}")
    if is_causal is False or not attention_mask.is_plain:
        row.object("its attention mask is neither causal nor a sliding window")
    slice_tokens = -(-sum(row.segments.query_lengths) // row.sequence.size)
    if any((states.shape[0], states.shape[2]) != (1, slice_tokens) for states in (query, key, value)):
        row.object("some of its attention is not among the row's own tokens")
        # Attending would read out of range, which no probe survives on a GPU.
        return value.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None

    # The mask, not `sliding_window`, is what the model's own eager attention obeys.
    rule = AttentionRule(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap, dropout)
    dtype = product_dtype(value)
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    return attend_row(query, key, value, row, rule)[None], None


def attend_row(query: Tensor, key: Tensor, value: Tensor, row: Row, rule: AttentionRule) -> Tensor:
    """All tensors are [this rank's tokens, heads, head_dim]."""
    query, key, value = map(row.sequence.split_heads, (query, key, value))
    padding = query.shape[0] - sum(row.segments.query_lengths)  # it makes the slices equal
    if not padding:
        return row.sequence.join_heads(attend_shared(query, key, value, row.segments, rule))
    output = attend_shared(query[:-padding], key[:-padding], value[:-padding], row.segments, rule)
    return row.sequence.join_heads(nn.functional.pad(output, (0, 0, 0, 0, 0, padding)))


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, _make_mask)
