"""Bounds the host memory that a model's weights take on their way to or from the GPUs."""

import ctypes
import logging
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

logger = logging.getLogger(__name__)

# A file of spilled weights has a name only while it is being written.
SPILL_PREFIX = ".weights-"


def host_budget(gib: float | None) -> float:
    """Returns `gib` in bytes or, if `gib` is None, half of the host memory that is free now."""
    return _free_bytes() / 2 if gib is None else gib * 2**30


def _free_bytes() -> int:
    """Returns the free host memory, within the limits of any container or Slurm job that this process is in."""
    free, root = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    own = Path()
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # this cgroup has no limit
            used = int((root / group / "memory.stat").read_text().split()[1])  # `anon`, which omits the page cache
            free = min(free, int((root / group / "memory.max").read_text()) - used)
    return free


def nearest_folder(path: str | Path) -> Path:
    """Returns the innermost folder of `path` that exists, and so is on the disk that `path` will be on."""
    return next(filter(Path.is_dir, (Path(path).resolve(), *Path(path).resolve().parents)))


def return_freed_memory() -> None:
    """Gives freed memory back to the system. glibc would keep the blocks of spilled weights under 32 MiB."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Spiller:
    """Holds tensors in host memory up to a budget, and the rest in nameless files that the system pages in and out."""

    def __init__(self, gib: float | None, folder: str) -> None:
        self.budget, self._held = host_budget(gib), 0
        self._folder = nearest_folder(folder)

    def hold(self, tensor: Tensor) -> Tensor:
        """Returns the tensor to keep in place of `tensor`: that same one, or past the budget a copy in a file."""
        # A storage that cannot be resized is already mapped from a file.
        if not tensor.is_cpu or not tensor.numel() or not tensor.untyped_storage().resizable():
            return tensor
        if self._held + tensor.nbytes > self.budget:
            try:
                return self._mapped(tensor)
            except OSError as error:
                logger.warning("Weights stay in host memory, since %s cannot take them: %s", self._folder, error)
                self.budget = float("inf")
        self._held += tensor.nbytes
        return tensor

    def hold_writable(self, tensor: Tensor) -> Tensor:
        """Copies a tensor that is mapped from a model's file, since pages that are written would stay in memory."""
        storage = tensor.untyped_storage()
        return tensor if storage.resizable() or storage.filename else self.hold(tensor.clone())

    @contextmanager
    def holding_new_weights(self) -> Iterator[None]:
        """Within this context, `hold` is applied to the weights of each module that a library puts into a model."""

        def hold_own(parent: nn.Module, name: str, module: nn.Module | None) -> None:
            for parameter in module.parameters(recurse=False) if module is not None else ():
                parameter.data = self.hold(parameter.data)

        with register_module_module_registration_hook(hold_own):
            yield

    def _mapped(self, tensor: Tensor) -> Tensor:
        return_freed_memory()
        with tempfile.NamedTemporaryFile(dir=self._folder, prefix=SPILL_PREFIX) as file:
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
