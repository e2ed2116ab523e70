"""Registers our attention with transformers, and switches a model to it while it runs a packed row."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from dist_pref import private
from dist_pref.errors import UsageError
from dist_pref.kernels.attention.dispatch import AttentionKind, Kernel, RowAttention
from dist_pref.kernels.devices import matmul_dtype
from dist_pref.kernels.recurrent.forks import Forks, MixerKind
from dist_pref.parallel.sequence import SequenceGroup

_IMPLEMENTATION = "dist_pref_shared_prompt"

# Arguments that models hand down to attention but that do not change its result.
_IRRELEVANT_ARGUMENTS = {
    "position_ids",
    "cache_position",
    "position_embeddings",
    "return_dict",
    "output_router_logits",
    "logits_to_keep",
}


@dataclass
class ProbeNotes:
    """What a probe learns about a model's attention."""

    kinds: list[AttentionKind] = field(default_factory=list)
    # Why the model cannot run a packed row. Raising in mid-forward would upset a sharding wrapper's hooks.
    objections: list[str] = field(default_factory=list)


class Keeps(Enum):
    """What a fused layer keeps for backward. It recomputes the rest."""

    INPUT = auto()
    ATTENTION = auto()  # its input, and on a long row attention's output
    EVERYTHING = auto()


@dataclass(frozen=True)
class PackedRow:
    """What attention, recurrent layers and fused layers need to know about the running forward."""

    attention: RowAttention
    sequence: SequenceGroup = field(default_factory=SequenceGroup)
    forks: Mapping[MixerKind, Forks] = field(default_factory=dict)
    notes: ProbeNotes | None = None
    # This rank's positions whose final states will be read. None is all.
    needed_positions: Tensor | None = None
    # From this row and the number of fused layers that follow one. None if there will be no backward.
    keeps: "Callable[[PackedRow, int], Keeps] | None" = None
    # If given, fused layers run as its CUDA graphs. It is a `graphs.Replay`.
    replay: Callable[[Any, Tensor], Tensor | None] | None = None
    # If given, fused layers add their routers' logits to it.
    router_logits: list[Tensor] | None = None
    # RoPE's angles as fused layers take them, by the id of the model's.
    angles: dict[int, tuple[Any, list[Tensor]]] = field(default_factory=dict)

    def object(self, reason: str) -> None:
        if self.notes is None:
            raise UsageError(f"The model cannot share prompts: {reason}. Set layout: padded.")
        self.notes.objections.append(reason)

    def attend(self, kernel: Kernel, scale: float, dropout: float, *heads: Tensor) -> Tensor:
        """Q, K, V and the result are [this rank's tokens, heads, head_dim]. Any sinks follow V."""
        split = (self.sequence.split_heads(states, kernel.segments.tokens) for states in heads[:3])
        sinks = map(self.sequence.own_heads, heads[3:])
        return self.sequence.join_heads(kernel(*split, *sinks, scale=scale, dropout=dropout))


# None outside our own forward, and in the padded layout.
running_row: ContextVar[PackedRow | None] = ContextVar("row", default=None)


class PackedMask:
    """Takes the place of the mask tensor, which reaches attention in every model, and during recomputation too.

    Some models reveal their sliding window only through the mask that they ask for.
    """

    def __init__(self, row: PackedRow, window: int | None, *, is_plain: bool) -> None:
        self.row, self.window, self.is_plain = row, window, is_plain

    def __getitem__(self, index: tuple[slice, ...]) -> "PackedMask":
        """Gemma 4 cuts its masks to the queries whose logits are wanted, which here are all."""
        is_whole = all(each in (slice(None), slice(0, None)) for each in index)
        return PackedMask(self.row, self.window, is_plain=self.is_plain and is_whole)


@contextmanager
def running_packed(model: PreTrainedModel, row: PackedRow) -> Iterator[None]:
    """Only the language model is switched, and only meanwhile, so generation and vision towers keep their attention."""
    if "_text_configs" not in vars(model):  # cached: walking a model with adapters takes milliseconds
        vars(model)["_text_configs"] = list({id(each.config): each.config for each in _text_modules(model)}.values())
    token = running_row.set(row)
    try:
        with _switched(vars(model)["_text_configs"]):
            yield
    finally:
        running_row.reset(token)


def switch_in_recomputation(model: PreTrainedModel) -> None:
    """Checkpointing recomputes layers after `running_packed` has ended. This makes each go by the mask it is given."""
    for module in _text_modules(model):
        if "_follows_mask" not in vars(module) and not isinstance(module, PreTrainedModel):
            vars(module).update(forward=partial(_following_mask, module.config, module.forward), _follows_mask=True)


def _text_modules(model: PreTrainedModel) -> list[Any]:
    kind = type(model.config.get_text_config())
    return [module for module in model.modules() if type(vars(module).get("config")) is kind]


def _following_mask(config: PreTrainedConfig, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_packed = any(isinstance(argument, PackedMask) for argument in (*args, *kwargs.values()))
    if not is_packed or private.attention_implementation(config) == _IMPLEMENTATION:
        return forward(*args, **kwargs)
    with _switched([config]):
        return forward(*args, **kwargs)


@contextmanager
def _switched(configs: Iterable[PreTrainedConfig]) -> Iterator[None]:
    previous = [(config, private.attention_implementation(config)) for config in configs]
    for config, _ in previous:
        private.set_attention_implementation(config, _IMPLEMENTATION)
    try:
        yield
    finally:
        for config, implementation in previous:
            private.set_attention_implementation(config, implementation)


def _make_mask(
    *,
    mask_function: Callable[..., Tensor],
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> PackedMask:
    row = running_row.get()
    assert row
    # Only custom overlays need vmap.
    is_plain = not use_vmap and (row.notes is None or _is_plain(mask_function, row, local_size, device))
    return PackedMask(row, local_size, is_plain=is_plain)


def _is_plain(mask_function: Callable[..., Tensor], row: PackedRow, window: int | None, device: torch.device) -> bool:
    zero, index = torch.tensor(0, device=device), torch.arange(row.attention.segments.tokens, device=device)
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
    s_aux: Tensor | None = None,  # sinks
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, PackedMask):
        row = running_row.get()
        assert row
        attention_mask = PackedMask(row, None, is_plain=False)
    row = attention_mask.row
    unknown = [name for name, given in others.items() if given is not None and given is not False]
    if unknown := sorted(set(unknown) - _IRRELEVANT_ARGUMENTS):
        row.object(f"its attention takes {', '.join(unknown)}")
    if is_causal is False or not attention_mask.is_plain:
        row.object("its attention mask is neither causal nor a sliding window")
    slice_tokens = -(-row.attention.segments.tokens // row.sequence.size)
    if any((states.shape[0], states.shape[2]) != (1, slice_tokens) for states in (query, key, value)):
        row.object("some of its attention is not among the row's own tokens")
        # Attending would read out of range, which no probe survives on a GPU.
        return value.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None

    dtype = matmul_dtype(value)
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    # The window is the mask's, not `sliding_window`: the model's own eager attention obeys only the mask.
    sizes, sinks = (query.shape[1], key.shape[1], key.shape[2], value.shape[2]), [] if s_aux is None else [s_aux]
    kind = AttentionKind(dtype, *sizes, attention_mask.window, softcap or None, bool(sinks))
    if row.notes:
        row.notes.kinds.append(kind)
    kernel = row.attention.kernel(kind, with_dropout=dropout > 0)
    return row.attend(kernel, scaling or kind.head_dim**-0.5, dropout, query, key, value, *sinks)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, _make_mask)
