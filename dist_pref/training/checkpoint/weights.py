"""Reads the weights of any backend's checkpoint in one process, without that backend.

A checkpoint may be given where a model is expected, so nothing in it gets to run code.
"""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from dist_pref.backends.optimizer import REMAINDER
from dist_pref.backends.torch_engine import failing_as
from dist_pref.errors import UsageError

_IN_METADATA = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.([A-Z]\w+|_MEM_FORMAT_ENCODING)|filesystem\._StorageInfo)"
    r"|torch\.(Size|serialization\._get_layout)|pathlib(\._local)?\.PosixPath"
)


def read_weights(engine: Path) -> dict[str, Tensor]:
    """The trained weights, with all the bits that the run had, and the buffers."""
    try:
        return _read_zero(engine / "zero") if (engine / "zero").is_dir() else _read_torch(engine)
    except (OSError, LookupError, RuntimeError, pickle.UnpicklingError) as error:
        raise UsageError(f"Cannot read the weights in {engine}: {error}") from error


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if "." in name or not (is_dtype or _IN_METADATA.fullmatch(f"{module}.{name}")):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint of dist_pref's does")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()


def _read_torch(engine: Path) -> dict[str, Tensor]:
    reader = _Reader(engine)
    stored = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in reader.read_metadata().state_dict_metadata.items()
        if isinstance(entry, dcp.TensorStorageMetadata) and (key.startswith("model.") or key.endswith(f".{REMAINDER}"))
    }
    with failing_as(OSError):
        dcp.load(stored, storage_reader=reader, no_dist=True)
    weights = {key.removeprefix("model."): stored.pop(key) for key in list(stored) if key.startswith("model.")}
    for name in weights:
        if (remainder := stored.pop(f"optimizer.state.{name}.{REMAINDER}", None)) is not None:
            weights[name] = weights[name].float().add_(remainder)
    return weights


class _Unread:
    """Stands for DeepSpeed's own objects, such as its loss scaler."""

    def __init__(self, *_: Any) -> None:
        pass


def _load(file: Path) -> dict[str, Any]:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals([(_Unread, name) for name in names if name.startswith("deepspeed.")]):
        return torch.load(file, "cpu", weights_only=True, mmap=True)


def _read_zero(folder: Path) -> dict[str, Tensor]:
    model = _load([*sorted(folder.glob("*model_states.pt")), folder / "mp_rank_00_model_states.pt"][0])
    files = sorted(folder.glob("*optim_states.pt"), key=lambda file: int(re.findall(r"\d+", file.stem)[-2]))
    ranks = [_load(file)["optimizer_state_dict"] for file in files]
    if "fp32_flat_groups" in ranks[0]:
        masters = dict(_stage_3(model["param_shapes"], [torch.cat(rank["fp32_flat_groups"]) for rank in ranks]))
    else:
        masters = dict(_stage_1_or_2(model["param_shapes"], ranks))
        for name, master in masters.items():
            rounded = model["module"][name]
            if not torch.allclose(master.to(rounded.dtype), rounded, rtol=0, atol=0, equal_nan=True):
                raise RuntimeError(f"its {name} differs from its float32 master")
        if model["ds_config"]["zero_optimization"].get("round_robin_gradients") and len(ranks) > 1:
            raise RuntimeError("it was written with round_robin_gradients; CHANGELOG.md says what to do")
    return {name: model["module"][name] for name in model["buffer_names"] if name in model["module"]} | masters


def _stage_1_or_2(groups: list[dict[str, torch.Size]], ranks: list[dict[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    """Each group of weights is one flat buffer, of which each rank has a slice."""
    for index, shapes in enumerate(groups):
        flat, start = torch.cat([rank["single_partition_of_fp32_groups"][index] for rank in ranks]).detach(), 0
        gaps = paddings[index] if (paddings := ranks[0].get("param_alignment_paddings")) else [0] * len(shapes)
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            yield name, flat[start : start + shape.numel()].view(shape).clone()
            start += shape.numel() + gap


def _stage_3(groups: list[dict[str, torch.Size]], flats: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each rank's flat buffer has an equal slice of every weight."""
    start = 0
    for name, shape in (entry for shapes in groups for entry in shapes.items()):
        size = -(-shape.numel() // len(flats))
        yield name, torch.cat([flat.detach()[start : start + size] for flat in flats])[: shape.numel()].view(shape)
        start += size
    if start != len(flats[0]):
        raise RuntimeError("its flat buffers do not have the size of its weights")
