"""One process on one device."""

from collections.abc import Iterator

from torch import Tensor, nn

from dist_pref.backends.autocast import round_on_use
from dist_pref.backends.torch_engine import TorchEngine
from dist_pref.parallel.broadcast import broadcast_parameters
from dist_pref.parallel.wrappers import unwrap


class Single(TorchEngine):
    def _wrap_trained(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        self.wrap_frozen(model, layers)
        trained = {name: weight for name, weight in self._rounded_weights(model).items() if weight.requires_grad}
        in_float32: set[Tensor] = {weight for weight in trained.values() if weight.dtype != self._masters.dtype}
        # The forward does not cast these, so they hold rounded values and have separate masters.
        uncast = in_float32 - round_on_use(model, in_float32, self._masters.dtype)
        for name, weight in trained.items():
            add = self._masters.add_separate if weight in uncast else self._masters.add
            add(name, weight)
        return model

    def wrap_frozen(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        broadcast_parameters(dict(model.named_parameters()), self.world)
        self._round_in_place(self._rounded_weights(model))
        return model

    def _gathered(self, wrapper: nn.Module, *, only_trained: bool, write: bool) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in unwrap(wrapper).named_parameters():
            if parameter.requires_grad or not only_trained:
                yield name, parameter.detach()
