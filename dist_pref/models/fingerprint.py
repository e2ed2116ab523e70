"""Names a model by what it computes, not by where it lies."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

# Config keys that differ between copies of one model.
_INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version", "use_cache"}


def fingerprint(model: nn.Module, config: dict[str, Any]) -> str:
    return _digest(model.state_dict(), {key: value for key, value in config.items() if key not in _INCIDENTAL})


def adapter_fingerprint(model: nn.Module, adapter: str, others: Collection[str]) -> str:
    """`others` are the base model's tensors that the adapter has replaced."""
    weights = {
        name: tensor for name, tensor in model.state_dict().items() if adapter in name.split(".") or name in others
    }
    scales = [vars(module).get("scaling") for module in model.modules()]
    return _digest(weights, [scale.get(adapter) for scale in scales if isinstance(scale, dict)])


def _digest(tensors: Mapping[str, Tensor], settings: object) -> str:
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
    for name, tensor in tensors.items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()
