"""Registers our attention with transformers, and switches a model to it while it runs a packed row."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from dist_pref import private
from dist_pref.common.forwards import wrap_forward
from dist_pref.kernels.attention.dispatch import AttentionKind
from dist_pref.kernels.devices import matmul_dtype
from dist_pref.models.score.row import PackedRow, running_row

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


class PackedMask:
    """Our placeholder for the mask tensor. It carries the row, since a mask reaches attention even in recomputation.

    It also carries the sliding window, which some models reveal only through the mask that they ask for.
    """

    def __init__(self, row: PackedRow, window: int | None, *, is_plain: bool) -> None:
        self.row, self.window, self.is_plain = row, window, is_plain

    def __getitem__(self, index: tuple[slice, ...]) -> "PackedMask":
        """Gemma 4 slices its masks to the queries whose logits are wanted. Here that must be all queries."""
        is_whole = all(each in (slice(None), slice(0, None)) for each in index)
        return PackedMask(self.row, self.window, is_plain=self.is_plain and is_whole)


@contextmanager
def running_packed(model: PreTrainedModel, row: PackedRow) -> Iterator[None]:
    """Switches the language model to our attention within this context. Vision towers keep their own."""
    if "_dist_pref_configs" not in vars(model):  # cached: walking a model with adapters takes milliseconds
        configs = {id(each.config): each.config for each in _text_modules(model)}
        vars(model)["_dist_pref_configs"] = list(configs.values())
    token = running_row.set(row)
    try:
        with _switched(vars(model)["_dist_pref_configs"]):
            yield
    finally:
        running_row.reset(token)


def switch_in_recomputation(model: PreTrainedModel) -> None:
    """Makes modules use our attention whenever they get a `PackedMask`, as when checkpointing recomputes them."""
    for module in _text_modules(model):
        if "_dist_pref_follows_mask" not in vars(module) and not isinstance(module, PreTrainedModel):
            vars(module)["_dist_pref_follows_mask"] = True
            wrap_forward(module, _following_mask, module.config)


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
    # transformers asks for vmap only if the model lays a custom mask over the causal one.
    is_plain = not use_vmap and (row.notes is None or _is_plain(mask_function, row, local_size, device))
    return PackedMask(row, local_size, is_plain=is_plain)


def _is_plain(mask_function: Callable[..., Tensor], row: PackedRow, window: int | None, device: torch.device) -> bool:
    zero, index = torch.tensor(0, device=device), torch.arange(row.attention.segments.tokens, device=device)
    distance = index[:, None] - index
    is_visible = (distance >= 0) & (distance < (window or len(index)))
    if (mask_function(zero, zero, index[:, None], index) != is_visible).any():
        return False
    # A chunk may be longer than the probe's row. Unlike a window, a chunked mask hides the token just before a chunk.
    if window is None or window < len(index):
        return True
    try:  # the indices are on the CPU, where one past the row's end raises a harmless error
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
        row.refuse(f"its attention takes {', '.join(unknown)}")
    if is_causal is False or not attention_mask.is_plain:
        row.refuse("its attention mask is neither causal nor a sliding window")
    slice_tokens = -(-row.attention.segments.tokens // row.sequence.size)
    if any((states.shape[0], states.shape[2]) != (1, slice_tokens) for states in (query, key, value)):
        row.refuse("some of its attention is not among the row's own tokens")
        # Attending would read out of range, which on a GPU would end the process.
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
