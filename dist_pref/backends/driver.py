"""Tells a machine without a GPU from one whose GPU torch cannot use. `is_available` is false on both."""

import os
import re
from glob import glob

import torch

from dist_pref.errors import UsageError


def refuse_unusable_gpus() -> None:
    if not torch.backends.cuda.is_built() or torch.cuda.is_available():
        return
    try:
        torch.cuda.init()  # for the reason, of which `is_available` only warns, and only once
    except RuntimeError as error:
        # The count comes from NVML, which works with a driver of any age, and leaves out hidden GPUs.
        if torch.cuda.device_count() or _has_uncounted_gpu(str(error)):
            raise UsageError(
                f"This machine has a GPU, but torch {torch.__version__} cannot use it. Update or reload the driver, "
                f"or install a torch that is built for it; to run on the CPU, set use_cpu: true. torch says: {error}"
            ) from error


def _has_uncounted_gpu(reason: str) -> bool:
    """NVML fails after a driver upgrade without a reboot, and torch does not ask it about MIG devices."""
    is_shown = re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    blames_driver = re.search(r"too old|Error 80[234]", reason)
    return bool(is_shown and blames_driver and glob("/dev/nvidia[0-9]*"))
