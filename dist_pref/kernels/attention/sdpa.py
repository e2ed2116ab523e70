"""Steers PyTorch's choice of kernel, where a model's own attention runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# cuDNN is worth its planning for a batch with more pairs of a query and a key than this. See docs/benchmarks.md.
WORTH_PLANNING = 2 * 4096**2


@contextmanager
def sdpa_without_cudnn() -> Iterator[None]:
    """For attention whose shapes keep changing.

    From Hopper on, PyTorch prefers cuDNN's kernel. But cuDNN stalls the host while it plans each new shape, and only
    a large batch of long sequences wins that time back.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
