"""Selective checkpointing: the last fused layers keep their activations, as far as a budget of memory goes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dist_pref.kernels.block import Block

# Without a budget of the user's: this share of the card, unless too little would be left for the head and backward.
_SHARE_OF_CARD, _LEFT_FREE = 0.04, 16 * 2**30


@dataclass(frozen=True)
class Keeping:
    gib: float | None
    layers: int

    def count(self, block: Block, states: Tensor) -> int:
        """How many layers like `block` keep theirs. Call it at the first, before the others have taken memory."""
        budget = self._default_bytes(states) if self.gib is None else self.gib * 2**30
        return int(min(max(budget, 0) / block.kept_bytes(states), self.layers))

    def _default_bytes(self, states: Tensor) -> float:
        if not states.is_cuda:
            return 0
        card = torch.cuda.get_device_properties(states.device).total_memory
        free = card - torch.cuda.memory_allocated(states.device) - self.layers * states.nbytes
        return min(_SHARE_OF_CARD * card, free - _LEFT_FREE)
