"""Which queries attend to which keys in a packed row."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_pref.host import to_device


@dataclass(frozen=True, eq=False)
class Segments:
    """A packed row holds `prompt chosen rejected` for each pair in turn.

    For attention, a pair is two causal segments: queries `prompt chosen` on keys `prompt chosen`, and queries
    `rejected` on keys `prompt rejected`. A segment's last query lines up with its last key.
    """

    # On the host, so that reading them does not wait for the GPU.
    pair_lengths: np.ndarray  # [pairs, 3]
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    # For kernels that need each segment's keys to be contiguous: the position in the row of each such key.
    key_index: Tensor
    # FlashAttention's `cu_seqlens`.
    query_starts: Tensor
    key_starts: Tensor

    @classmethod
    def of(cls, pair_lengths: np.ndarray, device: torch.device) -> "Segments":
        prompts, chosen, rejected = pair_lengths.T
        starts, first = offsets(pair_lengths.sum(1))[:-1], prompts + chosen
        queries, keys = interleave(first, rejected), interleave(first, prompts + rejected)
        key_index = ranges(interleave(starts, starts, starts + first), interleave(first, prompts, rejected))
        return cls(
            pair_lengths,
            tuple(queries.tolist()),
            tuple(keys.tolist()),
            to_device(key_index, device),
            to_device(offsets(queries).astype(np.int32), device),
            to_device(offsets(keys).astype(np.int32), device),
        )

    @property
    def tokens(self) -> int:
        return sum(self.query_lengths)


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each of several consecutive runs starts, and then where the last ends."""
    return np.concatenate([[0], lengths.cumsum()])


def ranges(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(first, first + length)` for each."""
    return np.arange(lengths.sum()) + np.repeat(firsts - offsets(lengths)[:-1], lengths)


def interleave(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays, axis=1).ravel()
