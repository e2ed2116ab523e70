"""RoPE that changes with the sequence's length, as `longrope` and `dynamic` do past the length a model was built for.

transformers chooses the RoPE by a batch's longest sequence, so a pair's log-probs would depend on its neighbours. Here
each sequence gets the RoPE for its own length.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dist_pref.errors import UsageError
from dist_pref.models.layers import decoder_layers
from dist_pref.parallel.wrappers import replaced_forward
from dist_pref.private import tree_leaves, tree_map, tree_map_only

_FARTHEST = 2**24


class RotaryCall(NamedTuple):
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def takes_positions(self) -> bool:
        return any(map(_is_positions, tree_leaves(self[1:])))

    @property
    def positions(self) -> Tensor:
        return next(filter(_is_positions, tree_leaves(self[1:])))

    def at(self, positions: Tensor) -> Any:
        """Repeats the call with other positions."""
        # `dynamic` RoPE remembers the longest sequence that it has met. A short call first makes it forget.
        for given in (torch.zeros_like(positions[..., :1]), positions):
            args, kwargs = tree_map(lambda leaf, given=given: given if _is_positions(leaf) else leaf, self[1:])
            result = self.forward(*args, **kwargs)
        return result


def _is_positions(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int64 and value.ndim >= 2


def _rotaries(model: nn.Module) -> list[nn.Module]:
    """The language model's rotary embeddings. Those of a vision tower take patch coordinates, not positions."""
    typed = ((module, type(module).__name__) for module in model.modules() if hasattr(module, "rope_type"))
    return [module for module, name in typed if "Rotary" in name and "VisionRotary" not in name]


@contextmanager
def watching_rotaries(model: nn.Module) -> Iterator[list[RotaryCall]]:
    calls: list[RotaryCall] = []

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = RotaryCall(module.forward, args, kwargs)
        if call.takes_positions:
            calls.append(call)

    with ExitStack() as hooks:
        for module in _rotaries(model):
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield calls


def longest_with_fixed_rope(calls: Sequence[RotaryCall]) -> int | None:
    """The length past which a sequence's early tokens are rotated differently; None if there is none."""

    def changes(call: RotaryCall, length: int) -> bool:
        near = torch.ones_like(call.positions[..., :2])
        far = near * torch.tensor([1, length - 1], device=near.device)
        both = zip(tree_leaves(call.at(far)), tree_leaves(call.at(near)), strict=True)
        return any(not torch.equal(one[..., 0, :], other[..., 0, :]) for one, other in both)

    limits = [
        bisect.bisect(range(_FARTHEST), False, 3, key=partial(changes, call)) - 1
        for call in calls
        if changes(call, _FARTHEST)
    ]
    return min(limits, default=None)


@contextmanager
def rope_by_row(model: nn.Module, lengths: Sequence[int] | None, limit: int) -> Iterator[None]:
    """Gives each row of a padded batch the RoPE for its own length. `lengths` is None for a packed row."""
    if lengths and max(lengths) > limit and any(map(_rotaries, decoder_layers(model))):
        # Backward would recompute those layers' RoPE outside this context.
        raise UsageError(
            f"{type(model).__name__} changes its RoPE within each layer past {limit} tokens; set max_length to that."
        )
    with ExitStack() as stack:
        for module in _rotaries(model):
            stack.enter_context(replaced_forward(module, partial(_by_row, module.forward, lengths)))
        yield


def _by_row(forward: Callable[..., Any], lengths: Sequence[int] | None, *args: Any, **kwargs: Any) -> Any:
    call = RotaryCall(forward, args, kwargs)
    if not call.takes_positions:
        return forward(*args, **kwargs)
    positions = call.positions
    if lengths is None:
        return call.at(positions)
    *axes, _, width = positions.shape
    rows = positions.expand(*axes, len(lengths), width).split(1, -2)
    results = [
        tree_map_only(Tensor, partial(nn.functional.pad, pad=(0, 0, 0, width - length)), call.at(row[..., :length]))
        for row, length in zip(rows, lengths, strict=True)
    ]
    return tree_map(lambda *parts: torch.cat(parts, -3), *results)
