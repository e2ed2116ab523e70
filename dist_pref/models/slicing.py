"""One rank's part of a row under sequence parallelism."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dist_pref.data.layout import Batch
from dist_pref.errors import UsageError
from dist_pref.models.loading import ModelSource
from dist_pref.parallel.sequence import SequenceGroup


class Slice:
    """The backbone runs on an equal slice of the row, and the head on an equal share of the scored tokens.

    The two differ: after a long prompt, all the scored tokens lie in the last slices.
    """

    def __init__(self, batch: Batch, sequence: SequenceGroup) -> None:
        self._batch, self._sequence = batch, sequence
        self._width = -(-batch.input_ids.shape[1] // sequence.size)
        order = np.argsort(batch.host_sources, kind="stable")
        sources = batch.host_sources[order]
        # Where each rank's tokens start in `order`: those that it holds, and those that it scores.
        held = np.searchsorted(sources, np.arange(sequence.size + 1) * self._width)
        scored = np.arange(sequence.size + 1) * len(order) // sequence.size
        rank, device = sequence.rank, batch.targets.device
        self._sent = np.diff(scored.clip(held[rank], held[rank + 1])).tolist()
        self._received = np.diff(held.clip(scored[rank], scored[rank + 1])).tolist()
        self._sources = torch.from_numpy(sources[held[rank] : held[rank + 1]] - rank * self._width).to(device)
        self._places = torch.from_numpy(order[scored[rank] : scored[rank + 1]]).to(device)
        self.targets = batch.targets[self._places]

    def hidden_states(self, backbone: nn.Module) -> Tensor:
        """The hidden state that predicts each of `targets`."""
        batch, sequence = self._batch, self._sequence
        ids = self._cut(batch.input_ids)
        output = backbone(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            position_ids=self._cut(batch.position_ids),
            pair_segments=batch.segments,
            sequence_group=sequence,
            use_cache=False,
        )
        return sequence.exchange(output[0].flatten(0, 1).index_select(0, self._sources), self._sent, self._received)

    def gather(self, per_token: Tensor) -> Tensor:
        """From one value for each of this rank's `targets`, one for each of the batch's."""
        return self._sequence.gather(per_token, self._places, len(self._batch.targets))

    def _cut(self, row: Any) -> Tensor:
        """Attention leaves the padding out."""
        padded = nn.functional.pad(row, (0, self._width * self._sequence.size - row.shape[1]))
        return padded.chunk(self._sequence.size, 1)[self._sequence.rank]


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
    if size > 1 and (by_length := kinds & {"dynamic", "longrope"}):
        raise UsageError(
            f"{source.name} has {by_length.pop()} RoPE, which depends on the length, and a rank sees only its slice; "
            "remove sequence_parallel_size."
        )
