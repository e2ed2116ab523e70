"""Which kernels serve a device, and in which dtype it multiplies."""

import functools
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from dist_pref.kernels import torch_layers


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """NVIDIA cards from Ampere on."""
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return is_nvidia and find_spec("triton") is not None and torch.cuda.get_device_capability(device)[0] >= 8


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return runs_triton(device) and torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def layer_kernels_for(device: torch.device) -> ModuleType:
    if runs_triton(device):
        from dist_pref.kernels import triton_layers

        return triton_layers
    return torch_layers


def product_dtype(states: Tensor) -> torch.dtype:
    """The dtype in which a linear layer would multiply `states` now."""
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
