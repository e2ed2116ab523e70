"""Which kernels serve a device, and in which dtype it multiplies."""

import functools
from importlib.util import find_spec

import torch
from torch import Tensor


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """NVIDIA cards from Ampere on."""
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return is_nvidia and find_spec("triton") is not None and torch.cuda.get_device_capability(device)[0] >= 8


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return runs_triton(device) and torch.cuda.get_device_capability(device)[0] == 9


def product_dtype(states: Tensor) -> torch.dtype:
    """The dtype in which a linear layer would multiply `states` now."""
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
