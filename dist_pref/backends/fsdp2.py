"""FSDP2 (`fully_shard`): each parameter is sharded by itself, as a DTensor."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor

from dist_pref import private
from dist_pref.backends.sharded import Sharded
from dist_pref.parallel.world import on_own_cores


class Fsdp2(Sharded):
    def _shard(self, unit: nn.Module, *, is_root: bool, is_frozen: bool) -> nn.Module:
        offloads = self.options.cpu_offload == "all"
        packed = _as_plain_parameters(unit, self.compute_dtype or torch.float32)
        fully_shard(
            unit,
            mesh=self._mesh,
            # A trained root holds the head, which backward needs at once.
            reshard_after_forward=is_frozen or not is_root,
            # The inputs are in the right dtype already, or in float32 for a reason.
            mp_policy=MixedPrecisionPolicy(self.compute_dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=self.options.on_gpu) if offloads else OffloadPolicy(),
        )
        if packed:  # after FSDP's own hook, which puts the gathered weights in place
            unit.register_forward_pre_hook(partial(_attach_scales, packed))
        return unit

    def _host_threads(self) -> AbstractContextManager[None]:
        return on_own_cores() if self.options.cpu_offload == "all" else nullcontext()

    def full_parameters(
        self, wrapper: Any, *, only_trained: bool = False, write: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        wrapper.reshard()  # after a forward with no backward, the root shows its gathered 16-bit copies
        for name, parameter in wrapper.named_parameters():
            if parameter.requires_grad or not only_trained:
                shard = parameter.detach()
                whole = shard.to(self.world.device).full_tensor()
                yield name, whole
                if write:
                    mine = distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
                    shard.to_local().copy_(mine.to_local())


def _as_plain_parameters(unit: nn.Module, dtype: torch.dtype) -> list[tuple[nn.Module, Any]]:
    """The packed bytes of 4-bit weights are viewed as `dtype`, which FSDP does not cast. Their scales stay whole."""
    packed = []
    for module in unit.modules():
        if private.is_instance(module, "bitsandbytes.nn.Linear4bit") and hasattr(module.weight, "quant_state"):
            weight: Any = module.weight
            packed.append((module, weight.quant_state))
            module.weight = nn.Parameter(weight.data.flatten().view(dtype)[:, None], requires_grad=False)
    return packed


def _attach_scales(packed: list[tuple[nn.Module, Any]], *_: Any) -> None:
    for module, scales in packed:
        vars(module.weight)["quant_state"] = scales
