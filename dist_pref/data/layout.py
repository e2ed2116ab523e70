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
    """In host memory, but for `segments`."""

    # The model's arguments that have an entry for each token: [1, tokens] with a shared prompt, else a row an answer.
    inputs: dict[str, np.ndarray]
    segments: Segments | None
    # One entry per scored token; all the chosen answers, then all the rejected ones.
    sources: np.ndarray  # the position in the flattened input that predicts the token
    targets: np.ndarray
    slots: np.ndarray  # its place in a flattened [2, pairs, longest answer]
    lengths: np.ndarray  # [2, pairs]


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.as_tensor(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def tokens_of(lengths: np.ndarray, layout: Layout) -> np.ndarray:
    """From [pairs, 3] lengths, the positions that each pair takes in a batch of its own."""
    return lengths.sum(1) if layout == "shared_prompt" else 2 * (lengths[:, 0] + lengths[:, 1:].max(1))


def lay_out(pairs: Sequence[Pair], layout: Layout, device: torch.device) -> Batch:
    answers = [pair.chosen_ids for pair in pairs] + [pair.rejected_ids for pair in pairs]
    prompts = np.array([len(pair.prompt_ids) for pair in pairs])
    lengths = np.array([len(answer) for answer in answers]).reshape(2, -1)
    chosen, rejected = lengths

    segments = None
    if layout == "shared_prompt":
        ids = np.concatenate([part for pair in pairs for part in pair])[None]
        starts = _starts(prompts + chosen + rejected)[:-1]
        prompt_starts = np.stack([starts, starts])
        answer_starts = np.stack([starts + prompts, starts + prompts + chosen])
        query_lengths, key_lengths = _interleave(prompts + chosen, rejected), _interleave(*(prompts + lengths))
        positions = _runs(_interleave(0 * prompts, prompts), query_lengths)[None]
        # A mask of ones keeps transformers from searching the positions for packed sequences.
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}
        key_index = _runs(
            _interleave(starts, starts, answer_starts[1]), _interleave(prompts + chosen, prompts, rejected)
        )
        segments = Segments(
            send(key_index, device),
            send(_starts(query_lengths).astype(np.int32), device),
            send(_starts(key_lengths).astype(np.int32), device),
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
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        prompt_starts = np.arange(len(ids)).reshape(2, -1) * ids.shape[1]
        answer_starts = prompt_starts + prompts

    # Each token is predicted by the one before it, except that an answer's first is predicted by the prompt's last.
    sources = _runs(answer_starts.ravel() - 1, lengths.ravel())
    sources[_starts(lengths.ravel())[:-1]] = (prompt_starts + prompts - 1).ravel()
    return Batch(
        inputs=inputs,
        segments=segments,
        sources=sources,
        targets=np.concatenate(answers),
        slots=_runs(np.arange(lengths.size) * lengths.max(), lengths.ravel()),
        lengths=lengths,
    )


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()])


def _runs(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(first, first + length) for each, joined."""
    return np.arange(lengths.sum()) + np.repeat(firsts - _starts(lengths)[:-1], lengths)


def _interleave(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays, axis=1).ravel()
