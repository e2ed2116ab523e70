"""Which queries attend to which keys in a packed row."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_pref.common.host import to_device
from dist_pref.common.ragged import offsets, ranges


@dataclass(frozen=True, eq=False)
class Segments:
    """A packed row holds each example in turn: its prompt, and then its answers.

    For attention, each answer makes a causal segment. The first has queries `prompt answer` on keys `prompt answer`,
    and each other has queries `answer` on keys `prompt answer`. A segment's last query lines up with its last key.
    """

    # These three are on the host, so that reading them does not wait for the GPU.
    example_lengths: np.ndarray  # [examples, 1 + answers], with 0 for an answer that is absent
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    # For kernels that need each segment's keys to be contiguous: the position in the row of each such key.
    key_index: Tensor
    # FlashAttention's `cu_seqlens`.
    query_starts: Tensor
    key_starts: Tensor

    @classmethod
    def of(cls, example_lengths: np.ndarray, device: torch.device) -> "Segments":
        prompts, answers = example_lengths[:, :1], example_lengths[:, 1:]
        is_first = np.arange(answers.shape[1]) == 0
        exists = is_first | (answers > 0)
        queries, borrowed = (answers + prompts * is_first)[exists], (prompts * ~is_first)[exists]
        prompt_starts, keys = offsets(example_lengths.sum(1))[exists.nonzero()[0]], borrowed + queries
        key_index = ranges(interleave(prompt_starts, offsets(queries)[:-1]), interleave(borrowed, queries))
        return cls(
            example_lengths,
            tuple(queries.tolist()),
            tuple(keys.tolist()),
            to_device(key_index, device),
            to_device(offsets(queries).astype(np.int32), device),
            to_device(offsets(keys).astype(np.int32), device),
        )

    @property
    def tokens(self) -> int:
        return sum(self.query_lengths)

    @property
    def rounded_count(self) -> int:
        """The number of segments, rounded up to the next multiple of 8, so that similar rows agree on it."""
        return len(self.query_lengths) // 8 * 8 + 8

    @property
    def varlen_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        return self.query_starts, self.key_starts, max(self.query_lengths), max(self.key_lengths)


def sequence_positions(example_lengths: np.ndarray) -> np.ndarray:
    """Each token's position in its sequence. Every answer's positions continue from the prompt's end."""
    firsts = example_lengths[:, :1] * (np.arange(example_lengths.shape[1]) > 0)
    return ranges(firsts.ravel(), example_lengths.ravel())


def interleave(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays, axis=1).ravel()
