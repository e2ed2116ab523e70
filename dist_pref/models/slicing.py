"""One rank's part of a batch. Without sequence parallelism it is the whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_pref.data.layout import Layout, lay_out, send
from dist_pref.data.records import Pair
from dist_pref.errors import UsageError
from dist_pref.models.loading import ModelSource
from dist_pref.parallel.sequence import SequenceGroup


class Slice:
    """The backbone runs on an equal slice of the row, and the head on an equal share of the scored tokens.

    The two differ: after a long prompt, all the scored tokens lie in the last slices.
    """

    def __init__(self, pairs: Sequence[Pair], layout: Layout, sequence: SequenceGroup, device: torch.device) -> None:
        batch = lay_out(pairs, layout, device)
        self._sequence, self._grid = sequence, (*batch.lengths.shape, int(batch.lengths.max()))
        self.lengths = send(batch.lengths, device)
        self.inputs: dict[str, Any] = {name: send(self._cut(rows), device) for name, rows in batch.inputs.items()}
        if batch.segments:
            self.inputs |= {"pair_segments": batch.segments, "sequence_group": sequence}

        rank, size, width = sequence.rank, sequence.size, self.inputs["input_ids"].numel()
        order = np.argsort(batch.sources, kind="stable")
        # Where each rank's tokens start in `order`: those that it holds, and those that it scores.
        held = np.searchsorted(batch.sources[order], np.arange(size + 1) * width)
        scored = np.arange(size + 1) * len(order) // size
        self._sent = np.diff(scored.clip(held[rank], held[rank + 1])).tolist()
        self._received = np.diff(held.clip(scored[rank], scored[rank + 1])).tolist()
        self._sources = send(batch.sources[order[held[rank] : held[rank + 1]]] - rank * width, device)
        mine = order[scored[rank] : scored[rank + 1]]
        self._slots, self.targets = send(batch.slots[mine], device), send(batch.targets[mine], device)

    def predictors(self, states: Tensor) -> Tensor:
        """From a state for each of `inputs`' tokens, the one that predicts each of `targets`."""
        held = states.flatten(0, 1).index_select(0, self._sources)
        return self._sequence.exchange(held, self._sent, self._received)

    def by_answer(self, per_target: Tensor) -> Tensor:
        """The whole group's values as [2, pairs, longest answer], with zeros past each answer's end."""
        grid = per_target.new_zeros(self._grid).view(-1).index_copy(0, self._slots, per_target)
        return self._sequence.sum_parts(grid).view(self._grid)

    def _cut(self, rows: np.ndarray) -> np.ndarray:
        """Attention leaves out the padding that makes the slices equal."""
        size = self._sequence.size
        padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % size)), "edge")
        return np.split(padded, size, 1)[self._sequence.rank]


def check_can_slice(source: ModelSource, size: int, processes: int) -> None:
    config = source.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    sizes = [each for each in range(1, processes + 1) if processes % each == heads % each == 0]
    if size not in sizes:
        raise UsageError(
            f"sequence_parallel_size {size} must divide both the {processes} processes and the {heads} attention heads "
            f"of {source.name}; use one of: {', '.join(map(str, sizes))}."
        )
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)}
    if by_length := kinds & {"dynamic", "longrope"}:
        raise UsageError(
            f"{source.name} has {by_length.pop()} RoPE, which depends on the length, and a rank sees only its slice; "
            "remove sequence_parallel_size."
        )
