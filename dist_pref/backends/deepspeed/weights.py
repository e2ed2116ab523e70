"""Reads the weights of a ZeRO checkpoint in one process. It needs no DeepSpeed, and runs no code from the files."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dist_pref.backends.upgrade import has_deepspeeds_round_robin
from dist_pref.kernels.rounding import is_rounding_of

# The subfolder that holds DeepSpeed's files, which DeepSpeed calls the checkpoint's tag.
FOLDER = "zero"


class _Unread:
    """A placeholder that is unpickled in place of DeepSpeed's own objects, such as its loss scaler."""

    def __init__(self, *_: Any) -> None:
        pass


def _load(file: Path) -> dict[str, Any]:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals([(_Unread, name) for name in names if name.startswith("deepspeed.")]):
        return torch.load(file, "cpu", weights_only=True, mmap=True)


def read(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields the buffers, and the float32 masters of the trained weights."""
    model = _load([*sorted(folder.glob("*model_states.pt")), folder / "mp_rank_00_model_states.pt"][0])
    files = sorted(folder.glob("*optim_states.pt"), key=lambda file: int(re.findall(r"\d+", file.stem)[-2]))
    ranks = [_load(file)["optimizer_state_dict"] for file in files]
    yield from ((name, model["module"][name]) for name in model["buffer_names"] if name in model["module"])
    if "fp32_flat_groups" in ranks[0]:
        yield from _stage_3(model["param_shapes"], [rank["fp32_flat_groups"] for rank in ranks])
        return
    for name, master in _stage_1_or_2(model["param_shapes"], ranks):
        if not is_rounding_of(master, name, model["module"][name]):
            raise RuntimeError(f"its {name} differs from its float32 master")
        yield name, master
    if has_deepspeeds_round_robin(model["ds_config"], len(ranks)):
        raise RuntimeError("it was written with round_robin_gradients; CHANGELOG.md says what to do")


def _stage_1_or_2(groups: list[dict[str, torch.Size]], ranks: list[dict[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    """Each group of weights is one flat buffer, of which each rank has a slice."""
    for index, shapes in enumerate(groups):
        flat, start = [rank["single_partition_of_fp32_groups"][index] for rank in ranks], 0
        gaps = paddings[index] if (paddings := ranks[0].get("param_alignment_paddings")) else [0] * len(shapes)
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            yield name, torch.cat(_range_of(flat, start, shape.numel())).view(shape)
            start += shape.numel() + gap


def _stage_3(groups: list[dict[str, torch.Size]], flats: list[list[Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Each rank's flat buffer has an equal slice of every weight."""
    start = 0
    for name, shape in (entry for shapes in groups for entry in shapes.items()):
        size = -(-shape.numel() // len(flats))
        slices = [piece for flat in flats for piece in _range_of(flat, start, size)]
        yield name, torch.cat(_range_of(slices, 0, shape.numel())).view(shape)
        start += size
    if start != sum(map(len, flats[0])):
        raise RuntimeError("its flat buffers do not have the size of its weights")


def _range_of(pieces: list[Tensor], start: int, size: int) -> list[Tensor]:
    """Returns views of the `size` values from `start` on, in the buffer that the pieces would make if joined."""
    offsets = itertools.accumulate(map(len, pieces), initial=0)
    return [
        piece.detach()[max(start - offset, 0) : max(start + size - offset, 0)]
        for piece, offset in zip(pieces, offsets, strict=False)
    ]
