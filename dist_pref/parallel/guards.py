"""Refuses a head weight that was read behind its wrapper's back."""

import gc

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_pref.errors import UsageError
from dist_pref.parallel.gather import is_partitioned

_FIX = "Run the backbone and the loss inside dist_pref.redirect_forward(model, fn), and look the weight up within fn"


def check_reachable(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if not dist.is_available() or not dist.is_initialized():
        return
    if is_partitioned(weight) or (bias is not None and is_partitioned(bias)):
        raise UsageError(
            f"The head is partitioned by ZeRO-3. {_FIX}; or use dist_pref.gather_parameters(weight, bias)."
        )
    if type(weight).__name__ == "DTensor" or weight.ndim == 1:
        raise UsageError(
            f"The head is sharded by FSDP. {_FIX}. If the head is an FSDP unit of its own, "
            "put the loss in a second redirect_forward, on the head."
        )
    is_training = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    if is_training and isinstance(weight, nn.Parameter) and dist.get_world_size() > 1 and _is_behind_idle_ddp(weight):
        raise UsageError(
            f"The model's DDP wrapper was never called, so each rank would keep its own gradients. {_FIX}."
        )


def _is_behind_idle_ddp(weight: nn.Parameter) -> bool:
    """DDP leaves no mark on its parameters, so search for it, once per weight."""
    if "_is_past_ddp_check" in vars(weight):
        return False
    wrappers = (thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel))
    owners = [ddp for ddp in wrappers if "_lazy_init_ran" in vars(ddp) and any(p is weight for p in ddp.parameters())]
    if owners and not any(ddp._lazy_init_ran for ddp in owners):
        return True
    vars(weight)["_is_past_ddp_check"] = True
    return False
