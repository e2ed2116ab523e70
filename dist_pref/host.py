"""Keeps the host from holding up the device."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.as_tensor(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def read_later(tensor: Tensor) -> Callable[[], Any]:
    """Starts the copy. The returned call waits for that alone, and gives `tensor.tolist()`."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device).record_event()

    def read() -> Any:
        copied.synchronize()
        return copy.tolist()

    return read


@contextmanager
def sparing_full_collections(device: torch.device) -> Iterator[None]:
    """Python's collector takes several steps' time to walk the imported libraries and the models. This hides them."""
    if device.type != "cuda":
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
