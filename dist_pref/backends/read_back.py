"""Checks that a backend returns the weights that it was given, by reading them the way that saving will."""

import torch
from torch import Tensor, nn

from dist_pref.backends.base import Backend
from dist_pref.errors import UsageError
from dist_pref.kernels.rounding import for_forward

_ELEMENTS_AT_ONCE = 2**22


class LoadedWeights:
    """Checksums of rank 0's parameters, taken before the backend wraps them."""

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self._backend, device = backend, backend.world.device
        parameters = dict(model.named_parameters()) if backend.world.is_main else {}
        # A frozen weight is compared in the compute dtype, since a backend may keep no more. A trained one is exact.
        self._dtypes = {
            name: parameter.dtype if parameter.requires_grad else backend.compute_dtype or parameter.dtype
            for name, parameter in parameters.items()
            if parameter.is_floating_point()
        }
        self._checksums = {
            name: _checksum(parameters[name], name, dtype, device) for name, dtype in self._dtypes.items()
        }

    def check_held_by(self, wrapper: nn.Module) -> None:
        """Raises `UsageError` if any rank reads other weights from `wrapper`. Every rank must call it."""
        backend, world = self._backend, self._backend.world
        dtypes, expected = world.on_main(lambda: (self._dtypes, self._checksums))
        held = {
            name: _checksum(weight, name, dtypes[name], world.device)
            for name, weight in backend.full_parameters(wrapper)
            if name in dtypes
        }

        def compare() -> None:
            if wrong := [name for name in expected if held.get(name) != expected[name]]:
                raise UsageError(
                    f"Under {backend.name}, {len(wrong)} of {len(expected)} weights do not read back as they were "
                    f"loaded, such as {wrong[0]}, so the model would be wrong. "
                    "Remove any settings of your own from the backend, or use another."
                )

        world.on_all(compare)


@torch.no_grad()
def _checksum(weight: Tensor, name: str, dtype: torch.dtype, device: torch.device) -> int:
    """Returns a sum of the values' bits, weighted by position. An integer sum is the same on every device."""
    total = torch.zeros((), dtype=torch.int64, device=device)
    for number, chunk in enumerate(for_forward(weight.to(device), name, dtype).flatten().split(_ELEMENTS_AT_ONCE)):
        # ZeRO gathers a weight by summing its shards with zeros, which turns -0.0 into 0.0. So does this addition.
        bits = (chunk.float() + 0.0).view(torch.int32)
        start = number * _ELEMENTS_AT_ONCE + 1
        total += (bits * torch.arange(start, start + len(chunk), device=device)).sum()
    return int(total)
