"""Makes sure that, under autocast, a model computes with 16-bit values of all its weights.

Autocast casts a linear layer's weight, and leaves most others in float32. Embeddings and stacked experts are too large
for a second, rounded copy, so this module rounds them each time that they are used.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from dist_pref.common.forwards import wrap_forward
from dist_pref.parallel.wrappers import replaced

_EXPERTS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")


def round_on_use(model: Any, trained: set[Tensor], dtype: torch.dtype) -> set[Tensor]:
    """Patches embeddings and experts. Returns the `trained` weights that a forward now rounds whenever it uses them."""
    # A table of tokens is only ever looked up. A model may read a small table, such as of positions, directly.
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    fewest_rows = max((table.num_embeddings for table in tables), default=0) / 2
    cast, uncast = set[Tensor](), set[Tensor]()
    for module in model.modules():
        own = {name: weight for name, weight in module.named_parameters(recurse=False) if weight in trained}
        experts = [name for name in _EXPERTS if name in own and own[name].ndim == 3]
        is_table = isinstance(module, nn.Embedding) and module.num_embeddings > fewest_rows and "weight" in own
        if is_table:
            wrap_forward(module, _with_rounded_lookups, dtype)
        elif experts:  # fused layers do not call this module, and cast the weights themselves
            wrap_forward(module, _with_rounded_weights, module, experts, dtype)
        names = ["weight"] if is_table or isinstance(module, nn.Linear | Conv1D) else experts
        for name, weight in own.items():
            (cast if name in names else uncast).add(weight)
    return cast - uncast


class _RoundedLookups(TorchFunctionMode):
    """Rounds the rows as they are looked up, since an embedding's forward may scale them before it returns."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return _rounded_(result, self._dtype) if function is nn.functional.embedding else result


def _with_rounded_lookups(dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _RoundedLookups(dtype):
        return forward(*args, **kwargs)


def _with_rounded_weights(
    module: nn.Module, names: list[str], dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(replaced(module, name, _rounded_(getattr(module, name).clone(), dtype)))
        return forward(*args, **kwargs)


def _rounded_(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds in place, unseen by autograd, so that the gradient passes through in float32."""
    values.detach().copy_(values.detach().to(dtype))
    return values
