"""Makes ZeRO-3's partitioned parameters whole, outside any forward."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from dist_pref.errors import UsageError
from dist_pref.parallel.redirect import is_redirecting

# DeepSpeed refuses to gather a parameter twice, and contexts may nest.
_gathered_ids: set[int] = set()


def is_zero3(parameter: Tensor | None) -> bool:
    return hasattr(parameter, "ds_id")


def is_partitioned(parameter: Tensor) -> bool:
    return is_zero3(parameter) and parameter.numel() == 0


@contextmanager
def gather_parameters(*params: Tensor | None) -> Iterator[None]:
    """A context in which ZeRO-3-partitioned parameters are whole, to be read. Every rank must enter it.

    Any other tensor, and None, is left alone. Around a trained head that is not tied to the embedding, keep it open
    through backward.
    """
    if strays := [param for param in params if param is not None and not isinstance(param, Tensor)]:
        raise UsageError(
            f"gather_parameters takes tensors, but got a {type(strays[0]).__name__}; "
            "write gather_parameters(head.weight, head.bias) or gather_parameters(*module.parameters())."
        )
    wanted = {id(param): param for param in params if param is not None and is_zero3(param)}
    wanted = {key: param for key, param in wanted.items() if key not in _gathered_ids}
    if is_redirecting.get():
        # Looking a parameter up there has gathered it, and releasing it here would break the engine's bookkeeping.
        if any(map(is_partitioned, wanted.values())):
            raise UsageError("Inside redirect_forward, look the parameter up within the function, as in head.weight.")
        wanted = {}
    if not wanted:
        yield
        return

    import deepspeed

    _gathered_ids.update(wanted)
    try:
        with deepspeed.zero.GatheredParameters(list(wanted.values())):
            for param in wanted.values():
                if param.requires_grad and "_explains_late_gradient" not in vars(param):
                    vars(param)["_explains_late_gradient"] = param.register_hook(
                        partial(_need_whole, weakref.ref(param))
                    )
            yield
    finally:
        _gathered_ids.difference_update(wanted)


def _need_whole(reference: "weakref.ref[Tensor]", gradient: Tensor) -> None:
    parameter = reference()
    if parameter is not None and is_partitioned(parameter):
        raise UsageError(
            "A gradient arrived for a parameter that ZeRO-3 has partitioned again. "
            "Call backward inside the gather_parameters block, or use redirect_forward."
        )
