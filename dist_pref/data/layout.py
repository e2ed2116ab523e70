"""Lays a micro-batch of pairs out for the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dist_pref.data.images import ImagePrompt, process, spread_over
from dist_pref.data.records import Pair
from dist_pref.host import send

Layout = Literal["shared_prompt", "padded", "encoder_decoder"]
IGNORED = -100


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
    other_inputs: dict[str, Any] = field(default_factory=dict)
    segments: Segments | None = None
    # For each position that the head receives: its pair, and how many of the pair's two sequences it is part of.
    owners: np.ndarray
    copies: np.ndarray
    # One entry per scored token; all the chosen answers, then all the rejected ones.
    sources: np.ndarray  # the flattened position that predicts the token
    targets: np.ndarray
    lengths: np.ndarray  # [2, pairs]

    @property
    def slots(self) -> np.ndarray:
        """Each scored token's place in a flattened [2, pairs, longest answer]."""
        return _runs(np.arange(self.lengths.size) * self.lengths.max(), self.lengths.ravel())


def tokens_of(lengths: np.ndarray, layout: Layout) -> np.ndarray:
    """From [pairs, 3] lengths, the positions that each pair takes alone: a column for each part padded by itself."""
    prompts, answers = lengths[:, :1], lengths[:, 1:].max(1, keepdims=True)
    if layout == "shared_prompt":
        return lengths.sum(1, keepdims=True)
    return 2 * (prompts + answers) if layout == "padded" else np.hstack([prompts, 2 * answers])


def lay_out(
    pairs: Sequence[Pair], layout: Layout, device: torch.device, images: Sequence[ImagePrompt | None] = ()
) -> Batch:
    """`images` is empty, or has an entry for each pair."""
    images = images or [None] * len(pairs)
    if layout == "shared_prompt":
        return _share_prompts(pairs, images, device)
    answers = [pair.chosen_ids for pair in pairs] + [pair.rejected_ids for pair in pairs]
    prompts = [pair.prompt_ids for pair in pairs]
    if layout == "encoder_decoder":
        labels = _pad(answers, IGNORED)
        mask = _pad([[1] * len(prompt) for prompt in prompts])
        return from_rows({"input_ids": _pad(prompts), "attention_mask": mask, "labels": labels}, labels, labels >= 0)

    sequences = list(zip(prompts * 2, answers, strict=True))
    per_token, others = process([*images] * 2)
    inputs = {name: _pad(rows) for name, rows in _token_inputs(sequences, per_token).items()}
    inputs["attention_mask"] = _pad([[1] * (len(prompt) + len(answer)) for prompt, answer in sequences])
    targets = _pad([[IGNORED] * (len(prompt) - 1) + answer + [IGNORED] for prompt, answer in sequences], IGNORED)
    return from_rows(inputs, targets, inputs["attention_mask"], others)


def from_rows(
    inputs: dict[str, np.ndarray], targets: np.ndarray, mask: np.ndarray, others: dict[str, Any] | None = None
) -> Batch:
    """A padded batch, its chosen half first. `targets` has the token that each position predicts, or IGNORED."""
    is_scored = targets != IGNORED
    return Batch(
        inputs=inputs,
        other_inputs=others or {},
        owners=np.broadcast_to(np.arange(len(mask))[:, None] % (len(mask) // 2), mask.shape),
        copies=mask.astype(np.int64),
        sources=np.flatnonzero(is_scored),
        targets=targets[is_scored],
        lengths=is_scored.sum(1).reshape(2, -1),
    )


def _share_prompts(pairs: Sequence[Pair], images: Sequence[ImagePrompt | None], device: torch.device) -> Batch:
    parts = np.array([list(map(len, pair)) for pair in pairs])
    prompts, chosen, rejected = parts.T
    lengths, starts = parts.T[1:], _starts(parts.sum(1))[:-1]
    answer_starts = np.stack([starts + prompts, starts + prompts + chosen])
    query_lengths, key_lengths = _interleave(prompts + chosen, rejected), _interleave(*(prompts + lengths))
    key_index = _runs(_interleave(starts, starts, answer_starts[1]), _interleave(prompts + chosen, prompts, rejected))

    per_token, others = process(images)
    sequences = [(pair.prompt_ids, pair.chosen_ids + pair.rejected_ids) for pair in pairs]
    inputs = {name: np.concatenate(rows)[None] for name, rows in _token_inputs(sequences, per_token).items()}
    inputs["position_ids"] = _runs(_interleave(0 * prompts, prompts), query_lengths)[None]
    # A mask of ones keeps transformers from searching the positions for packed sequences.
    inputs["attention_mask"] = np.ones_like(inputs["input_ids"])

    # Each token is predicted by the one before it, except that an answer's first is predicted by the prompt's last.
    sources = _runs(answer_starts.ravel() - 1, lengths.ravel())
    sources[_starts(lengths.ravel())[:-1]] = np.tile(starts + prompts - 1, 2)
    return Batch(
        inputs=inputs,
        other_inputs=others,
        segments=Segments(
            send(key_index, device),
            send(_starts(query_lengths).astype(np.int32), device),
            send(_starts(key_lengths).astype(np.int32), device),
            tuple(query_lengths.tolist()),
            tuple(key_lengths.tolist()),
        ),
        owners=np.arange(len(pairs)).repeat(parts.sum(1))[None],
        copies=np.tile([2, 1, 1], len(pairs)).repeat(parts.ravel())[None],
        sources=sources,
        targets=inputs["input_ids"][0, _runs(answer_starts.ravel(), lengths.ravel())],
        lengths=lengths,
    )


def _token_inputs(
    sequences: Sequence[tuple[list[int], list[int]]], per_token: list[dict[str, np.ndarray]]
) -> dict[str, list[np.ndarray]]:
    """Each (prompt, rest) as token ids, and as whatever else the processor gives for each token."""
    inputs = {"input_ids": [np.array(prompt + rest, np.int64) for prompt, rest in sequences]}
    for name, example in max(per_token, key=len).items():
        if name != "input_ids":
            inputs[name] = [
                spread_over(
                    outputs.get(name, np.zeros_like(example[:1]).repeat(len(prompt), 0)), len(prompt), len(rest)
                )
                for outputs, (prompt, rest) in zip(per_token, sequences, strict=True)
            ]
    return inputs


def _pad(rows: Sequence[Any], filler: int = 0) -> np.ndarray:
    tensors = [torch.as_tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler).numpy()


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()])


def _runs(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(first, first + length) for each, joined."""
    return np.arange(lengths.sum()) + np.repeat(firsts - _starts(lengths)[:-1], lengths)


def _interleave(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays, axis=1).ravel()
