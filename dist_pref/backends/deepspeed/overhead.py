"""Removes CPU work that ZeRO does for each parameter. With LoRA's hundreds of them, the GPU would wait for it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dist_pref import private
from dist_pref.backends.optimizer import squared_norm


def norm_gradients_together(engine: Any) -> None:
    """Replaces ZeRO's norm, which copies each gradient to float64 and reads it twice more to look for an overflow."""

    def norm(gradients: Sequence[Tensor]) -> Tensor:
        return squared_norm(gradients).to(engine.device).sqrt()

    private.replace_zero_gradient_norms(engine.optimizer, norm)


def remember_members(module: nn.Module) -> None:
    """Caches the module's lists of parameters and submodules. They cannot change once ZeRO-3 has hooked them.

    ZeRO-3 walks a leaf whenever it gathers or frees the leaf, and walks the whole model several times a step.
    """
    parameters, modules = list(module.named_parameters()), list(module.modules())
    walk_parameters, walk_modules = module.named_parameters, module.modules

    def named_parameters(*args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(parameters) if not args and kwargs == {"recurse": True} else walk_parameters(*args, **kwargs)

    def members(*args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        return walk_modules(*args, **kwargs) if args or kwargs else iter(modules)

    vars(module).update(named_parameters=named_parameters, modules=members)


class TraceOfTraining:
    """A hook that has ZeRO-3 plan its prefetching from a pass with a backward.

    ZeRO-3 records the order of modules in one pass, its trace, and prefetches as long as later passes follow that
    order. With LoRA the reference runs on the same engine. A trace of the reference's pass has no backward, so every
    backward would invalidate it.
    """

    def __init__(self, engine: Any) -> None:
        self._optimizer, self._has_backward = engine.optimizer, False

    def __call__(self, *_: Any) -> None:
        if torch.is_grad_enabled() and not self._has_backward:
            private.drop_zero3_trace(self._optimizer)
        if not private.has_zero3_trace(self._optimizer):  # ZeRO-3 will record this pass
            self._has_backward = torch.is_grad_enabled()
