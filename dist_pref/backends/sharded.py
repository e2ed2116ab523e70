"""What both generations of FSDP share: the device mesh, and sharding a model one layer at a time."""

from abc import abstractmethod
from itertools import pairwise

from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from dist_pref.backends.base import Hold
from dist_pref.backends.options import EngineOptions
from dist_pref.backends.torch_engine import TorchEngine
from dist_pref.errors import UsageError
from dist_pref.parallel.broadcast import broadcast_parameters, sharding_units
from dist_pref.parallel.world import World


class Sharded(TorchEngine):
    shards_weights = casts_weights = True

    def __init__(self, name: str, options: EngineOptions, world: World) -> None:
        super().__init__(name, options, world)
        shards = options.fsdp_shard_size or world.size
        if world.size % shards:
            sizes = ", ".join(str(size) for size in range(2, world.size + 1) if world.size % size == 0)
            raise UsageError(
                f"fsdp_shard_size {shards} does not divide {world.size} processes; remove it, or use one of: {sizes}."
            )
        shape = (shards,) if shards == world.size else (world.size // shards, shards)
        self._mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        self._shard_group = self._mesh.get_group("shard")
        # While a model is wrapped: the layer that is sure to run after a unit, and so is gathered ahead.
        self._next_layer: dict[nn.Module, nn.Module] = {}

    def gather_whole(self, layers: list[nn.Module]) -> None:
        self._next_layer = dict(pairwise(layers))

    @abstractmethod
    def _shard(self, unit: nn.Module, *, is_root: bool, is_frozen: bool) -> nn.Module:
        """Shard those of a module's parameters that no inner unit holds, and return what takes its place."""

    def _wrap_trained(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        return self._distribute(model, layers, is_frozen=False, cast=False)

    def wrap_frozen(self, model: nn.Module, layers: list[nn.Module], *, hold_masters: Hold | None = None) -> nn.Module:
        # Weights that never change need no master copy.
        return self._distribute(model, layers, is_frozen=True, cast=hold_masters is None)

    def _distribute(self, model: nn.Module, layers: list[nn.Module], *, is_frozen: bool, cast: bool) -> nn.Module:
        names = {module: name for name, module in model.named_modules()}
        if len(self._next_layer) == len(layers) - 1 > 0:
            self._next_layer[model] = layers[0]
        for unit, parameters in sharding_units(model, layers):
            broadcast_parameters(parameters, self.world, self.compute_dtype if cast else None)
            sharded = self._shard(unit, is_root=unit is model, is_frozen=is_frozen)
            if unit is not model:
                model.set_submodule(names[unit], sharded)
        self._gather_ahead()
        self._next_layer = {}
        return sharded

    def _gather_ahead(self) -> None:
        """Once all the units are sharded."""
