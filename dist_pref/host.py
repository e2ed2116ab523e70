"""Reads a device's numbers without holding up the work that is queued after them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def read_later(tensor: Tensor) -> Callable[[], Any]:
    """Starts the copy. The returned call waits for that alone, and gives `tensor.tolist()`."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device).record_event()

    def read() -> Any:
        copied.synchronize()
        return copy.tolist()

    return read
