"""A *trial* runs a fast kernel once on the real device and dtype, and compares the result with plain torch.

A kernel that fails its trial is never used. A kernel can be wrong on one kind of GPU alone, need more shared memory
than the GPU has, or fail to compile because there is no C compiler. A trial makes no collective call.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# Limits of the relative error: several times that of rounding, and far below that of one misplaced key or column.
_LIMITS = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# A cache of the trials that this process has run: why each failed, or None. `choices.py` says which kernels run.
verdicts: dict[Hashable, str | None] = {}


class Draw:
    """Makes random tensors. Each instance gives the same sequence."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._generator = device, dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self.device, self.dtype)


@dataclass(frozen=True)
class Trial:
    name: str
    # Returns the tensors to compare. It takes whether to run the fast kernel, a `Draw`, and the `arguments` of `fault`.
    results: Callable[..., Sequence[Tensor]]

    def fault(self, device: torch.device, dtype: torch.dtype, *arguments: Hashable) -> str | None:
        """Returns why the kernel must not be used, or None. Only the first call runs the trial."""
        key = self.name, device.type, dtype, arguments
        if key not in verdicts:
            verdicts[key] = self._run(device, dtype, arguments)
            if verdicts[key]:
                logger.warning("%s on %s in %s, so a slower kernel runs in its place.", verdicts[key], device, dtype)
        return verdicts[key]

    def _run(self, device: torch.device, dtype: torch.dtype, arguments: Sequence[Hashable]) -> str | None:
        def results(is_fast: bool) -> list[Tensor]:
            return [each.detach().float() for each in self.results(is_fast, Draw(device, dtype), *arguments)]

        # `token_logps` may first be called within a checkpointed layer, whose hooks must not see the trial's tensors.
        own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), own_hooks:
            expected = results(False)
            try:
                errors = [(got - want).norm() / want.norm() for got, want in zip(results(True), expected, strict=True)]
                error = torch.stack(errors).max().item()
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # from the compiler, the driver or the kernel
                return f"{self.name} fails ({type(failure).__name__}: {str(failure).strip()[:300]})"
        return None if error < _LIMITS[dtype] else f"{self.name} differs from plain PyTorch by {error:.1e}"
