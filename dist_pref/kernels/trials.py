"""Tries a fast kernel on its real device and dtype before its first use, so that one that fails or differs is not used.

A kernel can be wrong on one kind of GPU alone, need more shared memory than it has, or not compile for want of a C
compiler. A trial makes no collective call, and a kernel and its fallback give their gradients in the same order, so
ranks need not agree on the verdict.
"""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# Relative errors: several times those of rounding, and far below that of one misplaced key or column.
_LIMITS = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# Makes a tensor of a given shape, the same in every trial.
Draw = Callable[..., Tensor]


def passes_trial(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    fast: Callable[[Draw], Sequence[Tensor]],
    plain: Callable[[Draw], Sequence[Tensor]],
) -> bool:
    """Whether `fast` gives the tensors that `plain` gives from the same draws. If not, the log says why."""

    def run(function: Callable[[Draw], Sequence[Tensor]]) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        results = function(lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(device, dtype))
        return [result.detach().float() for result in results]

    # The first use may lie within a checkpointed layer, whose hooks must not see the trial's saved tensors.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), own_hooks:
        expected = run(plain)
        try:
            errors = [(got - want).norm() / want.norm() for got, want in zip(run(fast), expected, strict=True)]
            error = torch.stack(errors).max().item()
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # a compiler's, a driver's or the kernel's own
            fault = f"fails ({type(failure).__name__}: {str(failure).strip()[:300]})"
        else:
            if error < _LIMITS[dtype]:
                return True
            fault = f"differs from plain PyTorch by {error:.1e}"
    logger.warning("%s %s on %s in %s, so a slower kernel runs in its place.", name, fault, device, dtype)
    return False
