"""One process on one device."""

from collections.abc import Iterator

from torch import Tensor, nn

from dist_pref.backends.base import Hold
from dist_pref.backends.torch_engine import TorchEngine
from dist_pref.parallel.broadcast import broadcast_parameters
from dist_pref.parallel.wrappers import unwrap


class Single(TorchEngine):
    def _wrap_trained(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        return self.wrap_frozen(model, layers)

    def wrap_frozen(self, model: nn.Module, layers: list[nn.Module], *, hold_masters: Hold | None = None) -> nn.Module:
        broadcast_parameters(list(model.parameters()), self.world)
        return model

    def full_parameters(
        self, wrapper: nn.Module, *, only_trained: bool = False, write: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in unwrap(wrapper).named_parameters():
            if parameter.requires_grad or not only_trained:
                yield name, parameter.detach()
