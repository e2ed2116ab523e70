"""Takes work for each parameter out of ZeRO's step. A LoRA adapter has hundreds, and the GPU would wait for the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dist_pref import private
from dist_pref.backends.optimizer import squared_norm


def norm_gradients_together(engine: Any) -> None:
    """ZeRO would copy each gradient to float64 for its norm, and read it twice more to look for an overflow."""

    def norm(gradients: Sequence[Tensor]) -> Tensor:
        return squared_norm(gradients).to(engine.device).sqrt()

    private.replace_zero_gradient_norms(engine.optimizer, norm)


def remember_members(module: nn.Module) -> None:
    """ZeRO-3 walks a leaf's modules whenever it gathers or frees it, and the whole model several times a step.

    It has hooked the members by now, and could not take others, so they are listed once.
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

    ZeRO-3 records the order of modules in one pass, and prefetches for as long as later ones follow it. With LoRA the
    reference is the same engine. Recorded on that, the trace would be dropped in every backward.
    """

    def __init__(self, engine: Any) -> None:
        self._optimizer, self._has_backward = engine.optimizer, False

    def __call__(self, *_: Any) -> None:
        if torch.is_grad_enabled() and not self._has_backward:
            private.drop_zero3_trace(self._optimizer)
        if not private.has_zero3_trace(self._optimizer):  # so this pass is recorded
            self._has_backward = torch.is_grad_enabled()
