"""Lays a micro-batch of pairs out for the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dist_pref.data.records import Pair

Layout = Literal["shared_prompt", "padded"]


@dataclass(frozen=True, eq=False)
class Segments:
    """Who attends to whom in a shared-prompt row.

    A pair is two segments: queries `prompt chosen` on keys `prompt chosen`, and queries `rejected` on keys
    `prompt rejected`. A segment's last query lines up with its last key.
    """

    key_index: Tensor  # where in the row each key comes from
    query_starts: Tensor  # int32, one per segment and then the end
    key_starts: Tensor
    # On the host, so that nothing waits for the device to read them.
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    # For what an attention kernel builds once and all layers use.
    cache: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Batch:
    input_ids: Tensor  # [1, tokens] with a shared prompt, [2 * pairs, longest] when padded
    attention_mask: Tensor
    position_ids: Tensor | None
    segments: Segments | None
    # One entry per scored token; all the chosen answers, then all the rejected ones.
    sources: Tensor  # the position in the flattened input that predicts the token
    host_sources: np.ndarray  # the same, to plan with
    targets: Tensor
    slots: Tensor  # its place in a flattened [2, pairs, longest_answer]
    lengths: Tensor  # [2, pairs]
    longest_answer: int

    def by_answer(self, per_token: Tensor) -> Tensor:
        """[scored tokens] to [2, pairs, longest_answer], with zeros past each answer's end."""
        grid = per_token.new_zeros(self.lengths.numel() * self.longest_answer)
        return grid.index_copy(0, self.slots, per_token).view(2, -1, self.longest_answer)


def lay_out(pairs: Sequence[Pair], layout: Layout, device: torch.device) -> Batch:
    def send(array: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        tensor = torch.as_tensor(array, dtype=dtype)
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    answers = [pair.chosen_ids for pair in pairs] + [pair.rejected_ids for pair in pairs]
    prompts = np.array([len(pair.prompt_ids) for pair in pairs])
    lengths = np.array([len(answer) for answer in answers]).reshape(2, -1)
    chosen, rejected = lengths

    positions = segments = None
    if layout == "shared_prompt":
        ids = np.concatenate([part for pair in pairs for part in pair])[None]
        mask = np.ones_like(ids)
        starts = _starts(prompts + chosen + rejected)[:-1]
        prompt_starts = np.stack([starts, starts])
        answer_starts = np.stack([starts + prompts, starts + prompts + chosen])
        query_lengths, key_lengths = _interleave(prompts + chosen, rejected), _interleave(*(prompts + lengths))
        positions = send(_runs(_interleave(0 * prompts, prompts), query_lengths)[None])
        key_index = _runs(
            _interleave(starts, starts, answer_starts[1]), _interleave(prompts + chosen, prompts, rejected)
        )
        segments = Segments(
            send(key_index),
            send(_starts(query_lengths), torch.int32),
            send(_starts(key_lengths), torch.int32),
            tuple(query_lengths.tolist()),
            tuple(key_lengths.tolist()),
        )
    else:
        totals = (prompts + lengths).reshape(-1, 1)
        mask = np.arange(totals.max()) < totals
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(
            [pair.prompt_ids + answer for pair, answer in zip([*pairs] * 2, answers, strict=True)]
        )
        prompt_starts = np.arange(len(ids)).reshape(2, -1) * ids.shape[1]
        answer_starts = prompt_starts + prompts

    # Each token is predicted by the one before it, except that an answer's first is predicted by the prompt's last.
    sources = _runs(answer_starts.ravel() - 1, lengths.ravel())
    sources[_starts(lengths.ravel())[:-1]] = (prompt_starts + prompts - 1).ravel()
    longest = int(lengths.max())
    return Batch(
        input_ids=send(ids),
        attention_mask=send(mask),
        position_ids=positions,
        segments=segments,
        sources=send(sources),
        host_sources=sources,
        targets=send(np.concatenate(answers)),
        slots=send(_runs(np.arange(lengths.size) * longest, lengths.ravel())),
        lengths=send(lengths),
        longest_answer=longest,
    )


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()])


def _runs(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(first, first + length) for each, joined."""
    return np.arange(lengths.sum()) + np.repeat(firsts - _starts(lengths)[:-1], lengths)


def _interleave(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays, axis=1).ravel()
