"""What a model's weight files tell that the loaded model does not: the stored dtypes, and tensors left unloaded."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from dist_pref import private
from dist_pref.models.folder import folder_of
from dist_pref.models.source import ModelSource

# An export in float32, which is for further training, notes the original model's dtypes in this file.
DTYPES_FILE = "dist_pref_dtypes.json"
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FP8_SCALE = "_scale_inv"


@dataclass(frozen=True)
class Dtypes:
    """`main` is the dtype of most of a model's weights. `others` has the remaining weights' dtypes, by name."""

    main: torch.dtype
    others: dict[str, torch.dtype] = field(default_factory=dict)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Dtypes":
        floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype in _FLOATS.values()}
        sizes = Counter[torch.dtype]()
        for tensor in floats.values():
            sizes[tensor.dtype] += tensor.numel()
        main = max(sizes, key=sizes.__getitem__)
        return cls(main, {name: tensor.dtype for name, tensor in floats.items() if tensor.dtype != main})

    def __getitem__(self, name: str) -> torch.dtype:
        return self.others.get(name, self.main)

    def with_main(self, dtype: torch.dtype) -> "Dtypes":
        """Changes the main dtype. Tensors that are kept in float32 beside 16-bit ones stay in float32."""
        return Dtypes(dtype, {name: own for name, own in self.others.items() if own == torch.float32})

    def write(self, folder: Path) -> None:
        names = {name: dtype_name(dtype) for name, dtype in ({"": self.main} | self.others).items()}
        (folder / DTYPES_FILE).write_text(json.dumps(names, indent=2))

    @classmethod
    def read(cls, folder: Path) -> "Dtypes | None":
        if not (folder / DTYPES_FILE).is_file():
            return None
        dtypes = {name: getattr(torch, each) for name, each in json.loads((folder / DTYPES_FILE).read_bytes()).items()}
        return cls(dtypes.pop(""), dtypes)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class StoredWeights:
    """Matches the keys in the files of `source` with the names in `model`, as transformers does when it loads them."""

    def __init__(self, source: ModelSource, model: PreTrainedModel) -> None:
        self._source, self._model, self._folder = source, model, folder_of(source.base)
        self._files: dict[str, Path] = {}
        self._placeholders: dict[str, Tensor] = {}
        for file in weight_files(source):
            for key, placeholder in _placeholders_in(file):
                self._files[key], self._placeholders[key] = file, placeholder
        self._names = _names_in(model, sorted(self._files))

    def dtypes(self) -> Dtypes | None:
        """The stored dtypes, by the model's names. A quantised weight counts as having the main dtype."""
        # Several keys may load into one tensor. The first key wins: a quantised weight sorts before its scales.
        tensors = {name: self._placeholders[key] for key, name in reversed(self._names.items())}
        return Dtypes.of(tensors) if any(tensor.is_floating_point() for tensor in tensors.values()) else None

    def original_dtypes(self) -> Dtypes | None:
        return Dtypes.read(self._folder) or self.dtypes()

    def unloaded(self, *, is_as_stored: bool) -> dict[str, Tensor]:
        """Reads the stored tensors that the model has no place for, such as a head for multi-token prediction.

        If the model is not `is_as_stored`, the user may have cut parts out on purpose. Then only those tensors are read
        that the model's class is known to skip.
        """
        keys, quantisation = self._files.keys() - self._names.keys(), self._source.stored_quantisation
        # If some weight has no matching key, an unmatched key may hold it. Saving that key would undo the training.
        tensors = self._model.state_dict(keep_vars=True)
        found = {id(tensors[name]) for name in self._names.values()}
        if quantisation or not is_as_stored or not all(id(weight) in found for weight in self._model.parameters()):
            patterns = private.skipped_tensor_patterns(self._model)
            keys = {key for key in keys if any(re.search(pattern, key) for pattern in patterns)}
        unloaded: dict[str, Tensor] = {}
        for file in {self._files[key] for key in keys}:
            unloaded |= _read(file, [key for key in keys if self._files[key] == file])
        dtypes = self.dtypes()
        return _dequantised(unloaded, quantisation, dtypes.main) if quantisation and dtypes else unloaded


def weight_files(source: ModelSource) -> list[Path]:
    """The weight files of the model, or of an adapter's base model. Empty if they are not on this machine."""
    folder = folder_of(source.base)
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            files = [folder / shard for shard in set(json.loads(index.read_bytes())["weight_map"].values())]
            return files if all(map(Path.is_file, files)) else []
    return []


def _placeholders_in(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields each key with a meta tensor of its shape and dtype. Any dtype but a plain float becomes uint8."""
    if file.suffix != ".safetensors":
        yield from load_state_dict(file, map_location="meta").items()
        return
    with safe_open(file, "pt") as stored:
        for key in stored.keys():  # noqa: SIM118  (it is no dict)
            entry = stored.get_slice(key)
            yield key, torch.empty(entry.get_shape(), dtype=_FLOATS.get(entry.get_dtype(), torch.uint8), device="meta")


def _read(file: Path, keys: list[str]) -> dict[str, Tensor]:
    """Returns copies of the tensors, since the file may change during the run."""
    if file.suffix != ".safetensors":
        tensors = load_state_dict(file)
        return {key: tensors[key].clone() for key in keys}
    with safe_open(file, "pt") as stored:
        return {key: stored.get_tensor(key).clone() for key in keys}


def _names_in(model: PreTrainedModel, keys: list[str]) -> dict[str, str]:
    """For each key that `model` loads, the name of the tensor that it goes into."""
    tensors, conversions = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    names = {key: rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)[0] for key in keys}
    return {key: name if name in tensors else key for key, name in names.items() if name in tensors or key in tensors}


def _dequantised(tensors: dict[str, Tensor], settings: dict[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
    """Applies the scales to FP8 tensors. The saved config names no quantisation, so loaders would ignore the scales."""
    plain = {key: tensor for key, tensor in tensors.items() if not key.endswith(_FP8_SCALE)}
    for key, weight in plain.items():
        if (scales := tensors.get(key + _FP8_SCALE)) is not None:
            scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
            for dim, size in zip((-2, -1), settings.get("weight_block_size") or (), strict=False):
                scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
            plain[key] = (weight.float() * scales).to(dtype)
    return plain
