"""One rank's part of a batch. Without sequence parallelism it is the whole."""

from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dist_pref.data.layout import Batch
from dist_pref.errors import UsageError
from dist_pref.host import send
from dist_pref.models.loading import ModelSource
from dist_pref.parallel.sequence import SequenceGroup

# Picking positions takes a few copies of their states, which skipping hardly any would not repay.
_LARGEST_SHARE_TO_PICK = 0.9
# cuBLAS plans each new shape anew, and its tiles have this many rows in any case.
_PICKED_AT_ONCE = 128


class Slice:
    """The backbone runs on an equal slice of the row, and the head on an equal share of the scored tokens.

    The two differ: after a long prompt, all the scored tokens lie in the last slices.
    """

    def __init__(
        self, batch: Batch, device: torch.device, sequence: SequenceGroup | None = None, counted: int | None = None
    ) -> None:
        """Pairs past the first `counted` are stand-ins."""
        self.whole, self.sequence, self._device = batch, sequence or SequenceGroup(), device
        self._counted = batch.lengths.shape[1] if counted is None else counted
        self.lengths = send(batch.lengths, device)
        self.inputs: dict[str, Any] = {name: send(self._cut(rows), device) for name, rows in batch.inputs.items()}
        for name, value in batch.other_inputs.items():
            self.inputs[name] = value.to(device) if isinstance(value, Tensor) else value

        rank, size = self.sequence.rank, self.sequence.size
        self.positions = -(-batch.copies.size // size)
        order = np.argsort(batch.sources, kind="stable")
        # Where each rank's tokens start in `order`: those that it holds, and those that it scores.
        held = np.searchsorted(batch.sources[order], np.arange(size + 1) * self.positions)
        scored = np.arange(size + 1) * len(order) // size
        self._sent = np.diff(scored.clip(held[rank], held[rank + 1])).tolist()
        self._received = np.diff(held.clip(scored[rank], scored[rank + 1])).tolist()
        self._host_sources = batch.sources[order[held[rank] : held[rank + 1]]] - rank * self.positions
        self._sources = send(self._host_sources, device)
        mine = order[scored[rank] : scored[rank + 1]]
        self._slots, self.targets = send(batch.slots[mine], device), send(batch.targets[mine], device)

    @cached_property
    def token_weights(self) -> Tensor:
        """For each position, the number of counted sequences that it is part of."""
        weights = self.whole.copies * (self.whole.owners < self._counted)
        return send(self._cut(weights, "constant").ravel().astype(np.float32), self._device)

    @cached_property
    def needed_positions(self) -> Tensor | None:
        """Distinct positions that include all that `predictors` reads, or None for the whole slice."""
        needed = np.union1d(self._host_sources, [0])  # never empty, though a slice may be all prompt
        if self._device.type == "cuda" and len(needed) > _PICKED_AT_ONCE:
            others = np.setdiff1d(np.arange(self.positions), needed, assume_unique=True)
            needed = np.append(needed, others[: -len(needed) % _PICKED_AT_ONCE])
        return send(needed, self._device) if len(needed) <= _LARGEST_SHARE_TO_PICK * self.positions else None

    def predictors(self, states: Tensor) -> Tensor:
        """From a state for each position, the one that predicts each of `targets`."""
        if states.shape[:-1].numel() != self.positions:
            raise UsageError(f"The model gives {states.shape[:-1].numel()} states for {self.positions} tokens.")
        held = states.flatten(0, -2).index_select(0, self._sources)
        return self.sequence.exchange(held, self._sent, self._received)

    def by_answer(self, per_target: Tensor) -> Tensor:
        """The whole group's values as [2, pairs, longest answer, ...], with zeros past each answer's end."""
        shape = (*self.whole.lengths.shape, int(self.whole.lengths.max()))
        grid = per_target.new_zeros(*shape, *per_target.shape[1:]).flatten(0, 2).index_copy(0, self._slots, per_target)
        return self.sequence.sum_parts(grid).unflatten(0, shape)

    def _cut(self, rows: np.ndarray, filler: Literal["edge", "constant"] = "edge") -> np.ndarray:
        """Attention leaves out the padding that makes the slices equal."""
        size = self.sequence.size
        padding = [(0, 0), (0, -rows.shape[1] % size), *[(0, 0)] * (rows.ndim - 2)]
        return np.split(np.pad(rows, padding, filler), size, 1)[self.sequence.rank]


def check_can_slice(source: ModelSource, size: int, processes: int) -> None:
    config = source.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    sizes = [each for each in range(1, processes + 1) if processes % each == heads % each == 0]
    if processes == 1:
        raise UsageError(
            f"sequence_parallel_size {size} needs that many processes; start them with launch/torchrun.sh."
        )
    if size not in sizes:
        raise UsageError(
            f"sequence_parallel_size {size} must divide both the {processes} processes and the {heads} attention heads "
            f"of {source.name}; use one of: {', '.join(map(str, sizes))}."
        )
