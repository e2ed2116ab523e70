"""Lays a micro-batch out for the model."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dist_pref.data.batch.plan import Layout
from dist_pref.data.example import Example
from dist_pref.data.read.images import ImagePrompt, extend_over_answer, process
from dist_pref.kernels.attention.segments import offsets, ranges, sequence_positions

IGNORED = -100
# Among an encoder-decoder's inputs: for each row of `labels`, the row of `input_ids` that it answers.
PROMPT_OF_ROW = "prompt_of_row"
# A model's `get_rope_index`. From a processor's outputs, it gives [axes, rows, tokens] positions, and one more value.
ImagePositions = Callable[..., tuple[torch.Tensor, Any]]


@dataclass(frozen=True, kw_only=True)
class HostBatch:
    """A rank's examples as the model's inputs, in host memory."""

    # The model's arguments that have an entry for each token: [1, tokens] with a shared prompt, else a row an answer.
    inputs: dict[str, np.ndarray]
    other_inputs: dict[str, Any] = field(default_factory=dict)
    # [examples, 1 + answers]: the lengths of each prompt and its answers, if they are packed into one row.
    packed_lengths: np.ndarray | None = None
    # For each position that the head receives: its example, and how many of the example's sequences it is part of.
    owners: np.ndarray
    copies: np.ndarray
    # One entry per scored token: all the examples' first answers, then all their second ones, and so on.
    sources: np.ndarray  # the flattened position that predicts the token
    targets: np.ndarray
    lengths: np.ndarray  # [answers, examples], in scored tokens

    @property
    def slots(self) -> np.ndarray:
        """Each scored token's place in a flattened [answers, examples, longest answer]."""
        return ranges(np.arange(self.lengths.size) * self.lengths.max(), self.lengths.ravel())


def lay_out(
    examples: Sequence[Example],
    layout: Layout,
    images: Sequence[ImagePrompt | None] = (),
    image_positions: ImagePositions | None = None,
) -> HostBatch:
    """`images` is empty, or has an entry for each example."""
    images = images or [None] * len(examples)
    lengths = np.array(list(itertools.zip_longest(*(example.lengths for example in examples), fillvalue=0))).T
    if layout == "shared_prompt":
        return _share_prompts(examples, lengths, images, image_positions)
    is_present = lengths[:, 1:].T > 0
    rows = [(examples[owner], answer) for answer, owner in np.argwhere(is_present)]
    sequences = [(example.prompt_ids, example.answers[answer]) for example, answer in rows]
    scored = [np.where(example.mask(answer), example.answers[answer], IGNORED).tolist() for example, answer in rows]
    owners = is_present.nonzero()[1]
    if layout == "encoder_decoder":
        prompts, labels = [example.prompt_ids for example in examples], _pad([ids for _, ids in sequences], IGNORED)
        inputs = {"input_ids": _pad(prompts), "attention_mask": _pad([[1] * len(prompt) for prompt in prompts])}
        inputs |= {"labels": labels, PROMPT_OF_ROW: owners}
        return from_rows(inputs, _pad(scored, IGNORED), labels >= 0, is_present=is_present)

    per_token, others = process([images[owner] for owner in owners.tolist()])
    inputs = {name: _pad(values) for name, values in _token_inputs(sequences, per_token).items()}
    inputs["attention_mask"] = _pad([[1] * (len(prompt) + len(answer)) for prompt, answer in sequences])
    targets = [
        [IGNORED] * (len(prompt) - 1) + ids + [IGNORED] for (prompt, _), ids in zip(sequences, scored, strict=True)
    ]
    return from_rows(inputs, _pad(targets, IGNORED), inputs["attention_mask"], others, is_present)


def from_rows(
    inputs: dict[str, np.ndarray],
    targets: np.ndarray,
    mask: np.ndarray,
    others: dict[str, Any] | None = None,
    is_present: np.ndarray | None = None,
) -> HostBatch:
    """A padded batch. `targets` has the token that each position predicts, or IGNORED.

    There is a row for each answer that `is_present`, [answers, examples]. By default the rows are pairs, chosen first.
    """
    is_present = np.ones((2, len(mask) // 2), bool) if is_present is None else is_present
    is_scored, lengths = targets != IGNORED, np.zeros(is_present.shape, np.int64)
    lengths[is_present] = is_scored.sum(1)
    return HostBatch(
        inputs=inputs,
        other_inputs=others or {},
        owners=np.broadcast_to(is_present.nonzero()[1][:, None], mask.shape),
        copies=mask.astype(np.int64),
        sources=np.flatnonzero(is_scored),
        targets=targets[is_scored],
        lengths=lengths,
    )


def _share_prompts(
    examples: Sequence[Example],
    parts: np.ndarray,
    images: Sequence[ImagePrompt | None],
    image_positions: ImagePositions | None,
) -> HostBatch:
    """`parts` has the length of each example's prompt and answers, which follow one another in the row."""
    lengths = parts[:, 1:].T
    starts, is_answer = offsets(parts.ravel())[:-1].reshape(parts.shape), np.arange(parts.shape[1]) > 0

    per_token, others = process(images)
    sequences = [(example.prompt_ids, [*itertools.chain(*example.answers)]) for example in examples]
    inputs = {name: np.concatenate(rows)[None] for name, rows in _token_inputs(sequences, per_token).items()}
    inputs["position_ids"] = sequence_positions(parts)[None]
    if image_positions and any(images):
        grids = others["image_grid_thw"].split([len(prompt.images) if prompt else 0 for prompt in images])
        others["position_ids"] = _on_several_axes(inputs, parts, grids, image_positions)
        del inputs["position_ids"]
    # A mask of ones keeps transformers from searching the positions for packed sequences.
    inputs["attention_mask"] = np.ones_like(inputs["input_ids"])

    # Each token is predicted by the one before it, except that an answer's first is predicted by the prompt's last.
    places = ranges(starts[:, 1:].T.ravel(), lengths.ravel())
    sources, is_present = places - 1, lengths.ravel() > 0
    sources[offsets(lengths.ravel())[:-1][is_present]] = np.tile(starts[:, 1] - 1, len(lengths))[is_present]
    if any(example.masks for example in examples):
        masks = [examples[owner].mask(answer) for answer, owner in np.argwhere(lengths)]
        is_scored, lengths = np.concatenate(masks).astype(bool), lengths.copy()
        lengths[lengths > 0] = list(map(sum, masks))
        places, sources = places[is_scored], sources[is_scored]
    sequences_of_part = np.where(is_answer, 1, (parts[:, 1:] > 0).sum(1, keepdims=True))
    return HostBatch(
        inputs=inputs,
        other_inputs=others,
        packed_lengths=parts,
        owners=np.arange(len(examples)).repeat(parts.sum(1))[None],
        copies=sequences_of_part.ravel().repeat(parts.ravel())[None],
        sources=sources,
        targets=inputs["input_ids"][0, places],
        lengths=lengths,
    )


def _on_several_axes(
    inputs: dict[str, np.ndarray], parts: np.ndarray, grids: Sequence[torch.Tensor], image_positions: ImagePositions
) -> torch.Tensor:
    """Qwen's M-RoPE positions. The model gives each prompt's, and every answer counts on from the prompt's last."""
    positions = []
    for start, (prompt, *answers), grid in zip(offsets(parts.sum(1)), parts.tolist(), grids, strict=False):
        own = {
            name: torch.as_tensor(inputs[name][:, start : start + prompt])
            for name in ("input_ids", "mm_token_type_ids")
        }
        of_prompt = image_positions(**own, image_grid_thw=grid)[0]
        positions += [of_prompt, *(of_prompt[..., -1:] + 1 + torch.arange(length) for length in answers)]
    return torch.cat(positions, 2)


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
