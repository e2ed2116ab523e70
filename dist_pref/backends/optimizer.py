"""Builds the torch optimizer that every backend steps, and steps a fused AdamW."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dist_pref.backends.options import OptimizerOptions
from dist_pref.kernels.devices import runs_triton

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def build_optimizer(model: nn.Module, options: OptimizerOptions) -> torch.optim.Optimizer:
    in_norms = {id(p) for module in model.modules() if isinstance(module, nn.LayerNorm) for p in module.parameters()}
    by_decay: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_exempt = id(parameter) in in_norms or _NO_DECAY.search(name)
            by_decay.setdefault(0.0 if is_exempt else options.weight_decay, []).append(parameter)
    groups = [{"params": parameters, "weight_decay": decay} for decay, parameters in by_decay.items()]
    if options.optim == "sgd":
        return torch.optim.SGD(groups, lr=options.learning_rate)
    return torch.optim.AdamW(
        groups,
        lr=options.learning_rate,
        betas=(options.adam_beta1, options.adam_beta2),
        eps=options.adam_epsilon,
        fused=options.optim != "adamw_torch" or None,
    )


def step_fused(
    optimizer: torch.optim.Optimizer, local: Callable[[Tensor], Tensor], divisor: Tensor, is_finite: Tensor
) -> None:
    """Steps with the gradients over `divisor`, if `is_finite`, and waits for neither. `local` gives a rank's shard."""
    launches = _launches(optimizer, local) if runs_triton(divisor.device) else None
    if launches is None:
        vars(optimizer).update(grad_scale=divisor, found_inf=(~is_finite).float())  # as torch's GradScaler does
        optimizer.step()
        vars(optimizer).update(grad_scale=None, found_inf=None)
        return
    from dist_pref.kernels import adamw

    for group, tensors, counters in launches:
        torch._foreach_add_(counters, [is_finite.float()] * len(counters))
        adamw.update(tensors, torch.stack(counters), group, divisor, is_finite)


def _launches(optimizer: torch.optim.Optimizer, local: Callable[[Tensor], Tensor]) -> list[Any] | None:
    """Our kernel's work, by group and dtype. None leaves the step to torch, which also makes the first moments."""
    launches: dict[Any, Any] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if not (state := optimizer.state.get(parameter)):
                return None
            four = list(map(local, (parameter, gradient, state["exp_avg"], state["exp_avg_sq"])))
            dtype, size = four[0].dtype, four[0].numel()
            if not all(part.is_contiguous() and part.dtype == dtype and part.numel() == size for part in four):
                return None
            _, tensors, counters = launches.setdefault((id(group), dtype), (group, [], []))
            tensors.append(four)
            counters.append(state["step"])
    return list(launches.values())
