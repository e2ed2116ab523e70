"""Lays a micro-batch of pairs out for the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dist_pref.data.batch.plan import Layout
from dist_pref.data.example import Pair
from dist_pref.data.read.images import ImagePrompt, extend_over_answer, process
from dist_pref.kernels.attention.segments import interleave, offsets, ranges

IGNORED = -100


@dataclass(frozen=True, kw_only=True)
class HostBatch:
    """A rank's pairs as the model's inputs, in host memory."""

    # The model's arguments that have an entry for each token: [1, tokens] with a shared prompt, else a row an answer.
    inputs: dict[str, np.ndarray]
    other_inputs: dict[str, Any] = field(default_factory=dict)
    # [pairs, 3] lengths of prompt, chosen and rejected, if the pairs are packed into one row with shared prompts.
    packed_lengths: np.ndarray | None = None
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
        return ranges(np.arange(self.lengths.size) * self.lengths.max(), self.lengths.ravel())


def lay_out(pairs: Sequence[Pair], layout: Layout, images: Sequence[ImagePrompt | None] = ()) -> HostBatch:
    """`images` is empty, or has an entry for each pair."""
    images = images or [None] * len(pairs)
    if layout == "shared_prompt":
        return _share_prompts(pairs, images)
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
) -> HostBatch:
    """A padded batch, its chosen half first. `targets` has the token that each position predicts, or IGNORED."""
    is_scored = targets != IGNORED
    return HostBatch(
        inputs=inputs,
        other_inputs=others or {},
        owners=np.broadcast_to(np.arange(len(mask))[:, None] % (len(mask) // 2), mask.shape),
        copies=mask.astype(np.int64),
        sources=np.flatnonzero(is_scored),
        targets=targets[is_scored],
        lengths=is_scored.sum(1).reshape(2, -1),
    )


def _share_prompts(pairs: Sequence[Pair], images: Sequence[ImagePrompt | None]) -> HostBatch:
    parts = np.array([list(map(len, pair)) for pair in pairs])
    prompts, chosen, rejected = parts.T
    lengths, starts = parts.T[1:], offsets(parts.sum(1))[:-1]
    answer_starts = np.stack([starts + prompts, starts + prompts + chosen])

    per_token, others = process(images)
    sequences = [(pair.prompt_ids, pair.chosen_ids + pair.rejected_ids) for pair in pairs]
    inputs = {name: np.concatenate(rows)[None] for name, rows in _token_inputs(sequences, per_token).items()}
    inputs["position_ids"] = ranges(interleave(0 * prompts, prompts), interleave(prompts + chosen, rejected))[None]
    # A mask of ones keeps transformers from searching the positions for packed sequences.
    inputs["attention_mask"] = np.ones_like(inputs["input_ids"])

    # Each token is predicted by the one before it, except that an answer's first is predicted by the prompt's last.
    sources = ranges(answer_starts.ravel() - 1, lengths.ravel())
    sources[offsets(lengths.ravel())[:-1]] = np.tile(starts + prompts - 1, 2)
    return HostBatch(
        inputs=inputs,
        other_inputs=others,
        packed_lengths=parts,
        owners=np.arange(len(pairs)).repeat(parts.sum(1))[None],
        copies=np.tile([2, 1, 1], len(pairs)).repeat(parts.ravel())[None],
        sources=sources,
        targets=inputs["input_ids"][0, ranges(answer_starts.ravel(), lengths.ravel())],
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
                extend_over_answer(
                    outputs.get(name, np.zeros_like(example[:1]).repeat(len(prompt), 0)), len(prompt), len(rest)
                )
                for outputs, (prompt, rest) in zip(per_token, sequences, strict=True)
            ]
    return inputs


def _pad(rows: Sequence[Any], filler: int = 0) -> np.ndarray:
    tensors = [torch.as_tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler).numpy()
