"""Builds the torch optimizer that every backend has, and steps it under torch's own backends."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from dist_pref import private
from dist_pref.backends.options import OptimizerOptions
from dist_pref.kernels.adamw import torch_impl
from dist_pref.kernels.devices import why_no_triton
from dist_pref.kernels.trials import Draw, Trial

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)
# In the state of a bfloat16 weight: what its rounding has dropped.
REMAINDER = "remainder"
# On the CPU, torch sums a float32 norm in order, which comes out several percent low for a large tensor.
_NORMED_AT_ONCE_ON_CPU = 2**20

Update = Callable[[Sequence[Sequence[Tensor]], Tensor, dict[str, Any], Tensor, Tensor], None]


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
    if options.uses_bitsandbytes:
        from dist_pref.backends.bnb_adamw import BnbAdamW

        return BnbAdamW(groups, model, options, REMAINDER)
    return torch.optim.AdamW(
        groups,
        lr=options.learning_rate,
        betas=(options.adam_beta1, options.adam_beta2),
        eps=options.adam_epsilon,
        fused=options.optim != "adamw_torch" or None,
    )


def is_torchs(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) in (torch.optim.AdamW, torch.optim.SGD)


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def trained_parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@torch.no_grad()
def gradient_shards(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [local_shard(p.grad) for p in trained_parameters(optimizer) if p.grad is not None]


@torch.no_grad()
def squared_norm(gradients: Sequence[Tensor]) -> Tensor:
    """The sum of all their squares, in float64."""
    if not (gradients := [gradient for gradient in gradients if gradient.numel()]):
        return torch.zeros((), dtype=torch.float64)
    dtype = torch.float32
    if gradients[0].is_cpu:
        gradients = [chunk for gradient in gradients for chunk in gradient.flatten().split(_NORMED_AT_ONCE_ON_CPU)]
        dtype = torch.float64
    return torch.stack(private.foreach_norm(gradients, 2, dtype=dtype)).double().square().sum()


def state_of(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """A weight's state under torch's names, made on first use. SGD on a float32 weight has none."""
    if state := optimizer.state.get(parameter):
        return state
    names = _state_names(optimizer, parameter.dtype)
    if not names:
        return {}
    # Where torch's own AdamW counts steps.
    is_on_device = optimizer.defaults["fused"] or parameter.dtype == torch.bfloat16
    step = torch.zeros((), device=parameter.device if is_on_device else "cpu")
    optimizer.state[parameter] = {"step": step} | {name: torch.zeros_like(parameter) for name in names}
    return optimizer.state[parameter]


def _state_names(optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> list[str]:
    moments = ["exp_avg", "exp_avg_sq"] if isinstance(optimizer, torch.optim.AdamW) else []
    return [*moments, REMAINDER] if dtype == torch.bfloat16 else moments


@torch.no_grad()
def step(optimizer: torch.optim.Optimizer, divisor: Tensor, is_finite: Tensor) -> None:
    """If `is_finite`, update with the gradients divided by `divisor`. Either way, free the gradients.

    Fused AdamW and bfloat16 weights read both tensors on the GPU. In the other cases the host waits for them.
    """
    for group in optimizer.param_groups if is_torchs(optimizer) else ():
        by_dtype: dict[torch.dtype, list[Any]] = {}
        for parameter in group["params"]:
            if parameter.grad is not None and (group["fused"] or parameter.dtype == torch.bfloat16):
                by_dtype.setdefault(parameter.dtype, []).append(parameter)
        for parameters in by_dtype.values():
            _step_alike(optimizer, group, parameters, divisor, is_finite)

    if (left := gradient_shards(optimizer)) and is_finite:
        private.foreach_div_(left, divisor.item())
        optimizer.step()
    optimizer.zero_grad()


def _step_alike(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], parameters: list[Any], divisor: Tensor, is_finite: Tensor
) -> None:
    """Steps weights of one group and dtype."""
    dtype, device = parameters[0].dtype, parameters[0].device
    names, states = _state_names(optimizer, dtype), [state_of(optimizer, parameter) for parameter in parameters]
    tensors = [
        [local_shard(part) for part in (parameter, parameter.grad, *map(state.__getitem__, names))]
        for parameter, state in zip(parameters, states, strict=True)
    ]
    for parameter, state in zip(parameters, states, strict=True):
        parameter.grad = None
        if state["step"].device != device:  # FSDP loads the counters into host memory
            state["step"] = state["step"].to(device)
    counters, divisor, is_finite = [state["step"] for state in states], divisor.to(device), is_finite.to(device)

    is_flat = all(part.is_contiguous() and part.dtype == dtype for parts in tensors for part in parts)
    kernel = _triton_update(device, dtype) if group["fused"] and is_flat else None
    if kernel or dtype == torch.bfloat16:
        private.foreach_add_(counters, [is_finite.float()] * len(counters))
        (kernel or torch_impl.update)(tensors, torch.stack(counters), group, divisor, is_finite)
    else:
        _torch_fused_adamw(tensors, counters, group, divisor, is_finite)


def _torch_fused_adamw(
    tensors: Sequence[Sequence[Tensor]],
    counters: list[Tensor],
    group: dict[str, Any],
    divisor: Tensor,
    is_finite: Tensor,
) -> None:
    """Unlike our kernels, torch's increments `counters` itself."""
    weights, gradients, means, squares = map(list, zip(*tensors, strict=True))
    skips = (~is_finite).float()
    adamw(
        weights, gradients, means, squares, [], counters, fused=True, grad_scale=divisor, found_inf=skips,
        beta1=group["betas"][0], beta2=group["betas"][1], lr=group["lr"], weight_decay=group["weight_decay"],
        eps=group["eps"], amsgrad=False, maximize=False,
    )  # fmt: skip


def _triton_update(device: torch.device, dtype: torch.dtype) -> Update | None:
    if why_no_triton(device) or _TRIAL.fault(device, dtype):
        return None
    from dist_pref.kernels.adamw import triton_impl

    return triton_impl.update


def _trial_results(is_fast: bool, draw: Draw) -> list[Tensor]:
    from dist_pref.kernels.adamw import triton_impl

    group = {"lr": 0.5, "betas": (0.9, 0.99), "eps": 0.1, "weight_decay": 0.1}
    steps, divisor, is_finite = (torch.tensor(value, device=draw.device) for value in ([3.0], 2.0, True))
    (weight, gradient, mean, square), is_bfloat16 = draw(4, 10_000), draw.dtype == torch.bfloat16
    parts = [weight, gradient, mean, square.abs(), *[torch.zeros_like(weight)] * is_bfloat16]
    if is_fast or is_bfloat16:
        (triton_impl if is_fast else torch_impl).update([parts], steps, group, divisor, is_finite)
    else:
        _torch_fused_adamw([parts], [steps[0] - 1], group, divisor, is_finite)
    return [weight, *parts[2:4]]


_TRIAL = Trial("Triton's AdamW", _trial_results)


@contextmanager
def remainders_in_place_of_weights(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Swaps the bfloat16 weights' values with their remainders for a while, so that a backend can gather those."""

    @torch.no_grad()
    def swap() -> None:
        for parameter in trained_parameters(optimizer):
            if parameter.dtype == torch.bfloat16:
                state = optimizer.state.get(parameter) or unstepped.setdefault(parameter, {})
                remainder = local_shard(state.setdefault(REMAINDER, torch.zeros_like(parameter)))
                weight = local_shard(parameter).clone()
                local_shard(parameter).copy_(remainder)
                remainder.copy_(weight)

    unstepped: dict[Tensor, dict[str, Tensor]] = {}
    swap()
    try:
        yield
    finally:
        swap()
