"""Decides which passes replay CUDA graphs. On a short row, launching a layer's kernels takes longer than running them.

A replay runs the same kernels on the same values, so ranks need not agree on it, and any layer may run without one.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dist_pref.common.host import leave_room_outside_torch
from dist_pref.data.batch.device_batch import DeviceBatch
from dist_pref.kernels.layer.decoder import DecoderLayer
from dist_pref.kernels.layer.graph import GraphedLayer, Pool
from dist_pref.models.fuse.budget import ActivationBudget

logger = logging.getLogger(__name__)

# Beyond either limit the GPU is slower than the launches, so graphs gain nothing. The first limit is on a row's tokens,
# and the second on its tokens times a layer's parameters.
MAX_GRAPHED_TOKENS, _MAX_WORK = 4096, 7e11
_MAX_RECORDINGS = 256
# This share of the GPU's memory stays free, for the graphs themselves and for work between steps.
_SPARE_FRACTION = 0.1
# This much must be free at each capture, in case the pool has to grow.
_CAPTURE_BYTES = 2**32


def longest_graphed_row(largest_layer: int) -> int:
    return min(MAX_GRAPHED_TOKENS, int(_MAX_WORK / largest_layer))


def pool_bytes(layer_bytes: float, cast_bytes: float, largest_layer: int) -> int:
    """`layer_bytes` are for the longest graphed row. Backward also needs copies of a layer's weights, and gradients."""
    return int(layer_bytes + cast_bytes + 8 * largest_layer)


class LayerCall(NamedTuple):
    """What a layer reads, besides its hidden states."""

    weights: Sequence[Tensor]
    row_tensors: Sequence[Tensor]  # new for each row, such as RoPE's angles
    constants: Hashable
    # Makes the layer's ops. Its argument maps each of `row_tensors` to the placeholder that the graph reads instead.
    build: Callable[[Callable[[Tensor], Tensor]], DecoderLayer]

    def signature(self, states: Tensor) -> Hashable:
        """Everything that a graph assumes to be fixed, but that may change between calls."""
        weights = [(each.data_ptr(), each.dtype, each.requires_grad) for each in self.weights]
        given = [(each.shape, each.dtype, each.requires_grad) for each in (states, *self.row_tensors)]
        return *weights, *given, self.constants


class _Recorded(NamedTuple):
    layer: GraphedLayer
    signature: Hashable
    placeholders: list[Tensor]
    trained: list[int]  # the indices in `LayerCall.weights` of those that get a gradient


class Replay:
    """One forward of the model, which replays each layer's graph. If `recording` is empty, it first captures them."""

    def __init__(self, pool: Pool, recording: list[_Recorded], *, keeps_casts: bool) -> None:
        self._pool, self._recording, self._keeps_casts = pool, recording, keeps_casts
        self._captures, self._done = not recording, 0
        self._placeholders: dict[int, Tensor] = {}  # by the id of the row's tensor
        self._filled: set[int] = set()
        self._is_stale = False

    @property
    def is_sound(self) -> bool:
        """Whether the recording has matched the model, and no backward is left to capture."""
        return not self._is_stale and all(each.layer.is_complete for each in self._recording)

    def __call__(self, call: LayerCall, states: Tensor) -> Tensor | None:
        """Returns the layer's output, or None if the layer must run without a graph."""
        if self._captures:
            self._recording.append(self._capture(call, states))
        recorded = self._recording[self._done] if self._done < len(self._recording) else None
        self._done += 1
        if not recorded or recorded.signature != call.signature(states):
            self._is_stale = True
            return None
        for placeholder, tensor in zip(recorded.placeholders, call.row_tensors, strict=True):
            if id(placeholder) not in self._filled:  # several layers share a placeholder
                placeholder.copy_(tensor)
                self._filled.add(id(placeholder))
        return recorded.layer(states, [call.weights[place] for place in recorded.trained])

    def _capture(self, call: LayerCall, states: Tensor) -> _Recorded:
        placeholders = [self._placeholders.setdefault(id(each), torch.empty_like(each)) for each in call.row_tensors]
        layer, places = call.build(lambda each: self._placeholders[id(each)]), list(map(id, call.weights))
        graphed = GraphedLayer(self._pool, layer, states, keeps_casts=self._keeps_casts)
        return _Recorded(graphed, call.signature(states), placeholders, list(map(places.index, layer.tape.inputs)))


class LayerGraphs:
    """A run's recordings. A recording has a graph for each layer, and serves one kind of pass and one shape of row."""

    def __init__(self, budget: ActivationBudget, largest_layer: int, cast_bytes: int, gradient_bytes: int) -> None:
        """`cast_bytes` are the 16-bit copies of weights that a forward keeps for its backward."""
        self._budget, self._gradient_bytes, self._keeps_casts = budget, gradient_bytes, cast_bytes > 0
        self._max_tokens = longest_graphed_row(largest_layer)
        self._pool_bytes = pool_bytes(budget.layer_bytes(self._max_tokens), cast_bytes, largest_layer)
        self._pool: Pool | None = None
        self._met: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, list[_Recorded]] = {}
        self._last: Replay | None = None
        self._has_begun = self._has_ended = False

    @property
    def held_bytes(self) -> int:
        """The size of the pool, which torch does not count as allocated."""
        return self._pool_bytes if self._pool else 0

    def begin(self) -> None:
        """Allows graphs from now on. Call it after a real update, once the optimizer's state has taken its memory."""
        self._has_begun = True

    def replay_for(self, batch: DeviceBatch, model: Hashable, *, trains: bool) -> Replay | None:
        """Returns None if this forward runs without graphs. Call it before every forward: it may free the pool."""
        if self._has_ended or not self._has_begun:
            return None
        if self._last and not self._last.is_sound:
            self._end("the layers have changed")
            return None
        if self._pool and not self._fits(batch.positions, trains=trains):
            self._end("memory is short")
            return None
        if not batch.has_rounded_length or batch.positions > self._max_tokens or batch.attention is None:
            return None
        # A new pool also needs room for the policy's backward. That room may appear later, when the reference is freed.
        if not self._pool and not self._fits(batch.positions, trains=True):
            return None
        self._met[key := (model, trains, batch.attention.shape)] += 1
        if key not in self._recordings:
            if self._met[key] == 1 or len(self._recordings) == _MAX_RECORDINGS:
                return None
            if not self._has_room_to_capture():
                self._end("memory is short")
                return None
            self._recordings[key] = []
        if not self._pool:
            logger.info("Short rows replay CUDA graphs, which hold %.1f GiB.", self._pool_bytes / 2**30)
            self._pool = Pool(self._budget.device, self._pool_bytes)
        self._pool.passes += 1
        self._last = Replay(self._pool, self._recordings[key], keeps_casts=self._keeps_casts)
        return self._last

    def _fits(self, tokens: int, *, trains: bool) -> bool:
        """Whether a pass that keeps every activation fits beside the pool. Gradients reuse the activations' room."""
        in_backward = max(self._budget.layer_bytes(tokens), self._gradient_bytes) if trains else 0
        return self._budget.has_room(tokens, self._pool_bytes + in_backward, _SPARE_FRACTION)

    def _has_room_to_capture(self) -> bool:
        """During a capture, the allocator cannot flush its cache to make room."""
        if not self._pool:  # needed too if the process may use only a share of the GPU
            torch.cuda.empty_cache()
        needed = self._pool_bytes - self.held_bytes + _CAPTURE_BYTES
        return leave_room_outside_torch(self._budget.device, needed) >= needed

    def _end(self, reason: str) -> None:
        self._has_ended = True
        if self._pool:
            logger.info("CUDA graphs are given up, since %s.", reason)
            self._recordings.clear()
            self._pool.free()
            self._pool = self._last = None
