"""Attention for the shared-prompt layout, as transformers calls it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from dist_pref.data.layout import Segments
from dist_pref.errors import UsageError
from dist_pref.models.segment_attention import AttentionRule, attend_segments
from dist_pref.parallel.sequence import SequenceGroup

IMPLEMENTATION = "dist_pref_shared_prompt"

# Arguments that models hand down to attention but that do not change its result.
_BYSTANDERS = {"position_ids", "cache_position", "position_embeddings", "return_dict"}


@dataclass(frozen=True)
class _MaskSummary:
    """Stands in for the mask tensor. Some models reveal their window only through the mask they ask for."""

    window: int | None
    is_plain: bool


def _summarise_mask(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> _MaskSummary:
    def sees(query: int, key: int) -> bool:
        return bool(mask_function(*torch.tensor([0, 0, query, key])))

    # Only custom overlays need vmap. A chunked mask, unlike a window, hides the token just before a chunk.
    is_plain = not use_vmap and not sees(0, 1) and (local_size is None or sees(local_size, local_size - 1))
    return _MaskSummary(local_size, is_plain)


def _attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,  # [1, kv_heads, tokens, head_dim]
    value: Tensor,
    attention_mask: Any,
    *,
    pair_segments: Segments | None = None,
    sequence_group: SequenceGroup | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, given in others.items() if given is not None and given is not False]
    if unknown := sorted(set(unknown) - _BYSTANDERS):
        raise UsageError(f"its attention takes {', '.join(unknown)}")
    if pair_segments is None or sequence_group is None:
        raise UsageError("it does not pass extra arguments on to its attention")
    if not isinstance(attention_mask, _MaskSummary) or not attention_mask.is_plain or is_causal is False:
        raise UsageError("its attention mask is neither causal nor a sliding window")

    # The mask, not `sliding_window`, is what the model's own eager attention obeys.
    rule = AttentionRule(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap, dropout)
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    query = sequence_group.split_heads(query)
    key, value = (
        sequence_group.split_heads(states).index_select(0, pair_segments.key_index) for states in (key, value)
    )
    padding = len(query) - sum(pair_segments.query_lengths)  # it makes the slices equal
    output = attend_segments(query[:-padding] if padding else query, key, value, pair_segments, rule)
    if padding:
        output = nn.functional.pad(output, (0, 0, 0, 0, 0, padding))
    return sequence_group.join_heads(output)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _summarise_mask)
