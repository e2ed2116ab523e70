"""Builds the torch optimizer that every backend has, and steps it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from dist_pref import private
from dist_pref.backends.masters import Masters, local_shard
from dist_pref.backends.options import OptimizerOptions
from dist_pref.kernels.adamw import torch_impl
from dist_pref.kernels.devices import why_no_triton
from dist_pref.kernels.rounding import Run, shift_
from dist_pref.kernels.trials import Draw, Trial

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)
# The key, in a bfloat16 weight's optimizer state, of the part of its master that rounding has dropped.
REMAINDER = "remainder"
# On the CPU, torch sums a float32 norm in order, which comes out several percent low for a large tensor.
_NORMED_AT_ONCE_ON_CPU = 2**20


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
    """Whether the optimizer is torch's own, and not bitsandbytes'."""
    return type(optimizer) in (torch.optim.AdamW, torch.optim.SGD)


def trained_parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@torch.no_grad()
def gradient_shards(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [local_shard(p.grad) for p in trained_parameters(optimizer) if p.grad is not None]


@torch.no_grad()
def squared_norm(gradients: Sequence[Tensor]) -> Tensor:
    """Returns the sum of the squares of all the gradients' values, in float64."""
    if not (gradients := [gradient for gradient in gradients if gradient.numel()]):
        return torch.zeros((), dtype=torch.float64)
    dtype = torch.float32
    if gradients[0].is_cpu:
        gradients = [chunk for gradient in gradients for chunk in gradient.flatten().split(_NORMED_AT_ONCE_ON_CPU)]
        dtype = torch.float64
    return torch.stack(private.foreach_norm(gradients, 2, dtype=dtype)).double().square().sum()


def state_of(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """Returns a weight's optimizer state, with torch's keys, and creates it on first use. Float32 SGD has none."""
    if state := optimizer.state.get(parameter):
        return state
    names = _state_names(optimizer, parameter.dtype)
    if not names:
        return {}
    # The step counter goes on the device where torch's own AdamW would put it.
    is_on_device = optimizer.defaults["fused"] or parameter.dtype == torch.bfloat16
    step = torch.zeros((), device=parameter.device if is_on_device else "cpu")
    optimizer.state[parameter] = {"step": step} | {name: torch.zeros_like(parameter) for name in names}
    return optimizer.state[parameter]


def _state_names(optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> list[str]:
    moments = ["exp_avg", "exp_avg_sq"] if isinstance(optimizer, torch.optim.AdamW) else []
    return [*moments, REMAINDER] if dtype == torch.bfloat16 else moments


@torch.no_grad()
def step(optimizer: torch.optim.Optimizer, masters: Masters, divisor: Tensor, is_finite: Tensor) -> None:
    """Updates the weights with the gradients divided by `divisor`, but only if `is_finite`.

    Our kernels and torch's fused AdamW read those two tensors on the GPU. Any other optimizer makes the CPU wait.
    """
    if not is_torchs(optimizer):
        if not is_finite or not (gradients := gradient_shards(optimizer)):
            return
        private.foreach_div_(gradients, divisor.item())
        optimizer.step()
        divisor = torch.ones_like(divisor)
    for group in optimizer.param_groups:
        by_kind: dict[tuple[torch.dtype, bool], list[Any]] = {}
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_kind.setdefault((parameter.dtype, parameter in masters.runs), []).append(parameter)
        for parameters in by_kind.values():
            _step_alike(optimizer, masters, group, parameters, divisor, is_finite)
            masters.round_into_weights(parameters)


def _step_alike(
    optimizer: torch.optim.Optimizer,
    masters: Masters,
    group: dict[str, Any],
    parameters: list[Any],
    divisor: Tensor,
    is_finite: Tensor,
) -> None:
    """Updates parameters that share a group and a dtype, and that are either all rounded for the forward or none."""
    dtype, device, is_rounded = parameters[0].dtype, parameters[0].device, parameters[0] in masters.runs
    names, states = _state_names(optimizer, dtype), [state_of(optimizer, parameter) for parameter in parameters]
    tensors = [
        [masters.stepped(parameter), *map(local_shard, (parameter.grad, *map(state.__getitem__, names)))]
        for parameter, state in zip(parameters, states, strict=True)
    ]
    divisor, is_finite = divisor.to(device), is_finite.to(device)
    is_flat = all(part.is_contiguous() and part.dtype == dtype for parts in tensors for part in parts)
    kernel = _triton_update(device, dtype) if is_flat and (is_rounded or group.get("fused")) else None
    if not kernel and dtype == torch.float32:
        with masters.unshifted(parameters):
            counters = [state["step"] for state in states] if names else []
            _torch_update(
                tensors, _counters_on(device, states) if group.get("fused") else counters, group, divisor, is_finite
            )
        return
    if is_torchs(optimizer) and names:
        private.foreach_add_(counters := _counters_on(device, states), [is_finite.float()] * len(counters))
        steps = torch.stack(counters)
    else:  # bitsandbytes has counted the step, and SGD on float32 needs no count
        steps = torch.tensor([state.get("step", 1) for state in states], device=device)
    runs = [
        masters.runs.get(parameter) or (Run(0, parts[0].numel(), 0),)
        for parameter, parts in zip(parameters, tensors, strict=True)
    ]
    if kernel:
        kernel(tensors, runs, steps, group, divisor, is_finite, masters.dtype if is_rounded else None)
    else:
        torch_impl.update(tensors, runs, steps, group, divisor, is_finite)


def _counters_on(device: torch.device, states: list[dict[str, Tensor]]) -> list[Tensor]:
    """Returns the step counters, after moving them to `device`. FSDP loads them into host memory."""
    for state in states:
        if state["step"].device != device:
            state["step"] = state["step"].to(device)
    return [state["step"] for state in states]


def _torch_update(
    tensors: Sequence[Sequence[Tensor]],
    counters: list[Tensor],
    group: dict[str, Any],
    divisor: Tensor,
    is_finite: Tensor,
) -> None:
    """Runs torch's own AdamW or SGD. Unlike our kernels, torch increments `counters` itself."""
    weights, gradients, *moments = map(list, zip(*tensors, strict=True))
    settings = {"lr": group["lr"], "weight_decay": group["weight_decay"], "maximize": False}
    if group.get("fused"):
        settings |= {"fused": True, "grad_scale": divisor, "found_inf": (~is_finite).float()}
    elif is_finite:
        private.foreach_div_(gradients, divisor.item())
    else:
        return
    if moments:
        (beta1, beta2), (means, squares) = group["betas"], moments
        adamw(
            weights, gradients, means, squares, [], counters,
            beta1=beta1, beta2=beta2, eps=group["eps"], amsgrad=False, **settings,
        )  # fmt: skip
    else:
        sgd(weights, gradients, [None] * len(weights), momentum=0, dampening=0, nesterov=False, **settings)


def _triton_update(device: torch.device, dtype: torch.dtype) -> Callable[..., None] | None:
    """Returns our Triton kernel, or None if it cannot run on this device or fails its trial."""
    if why_no_triton(device) or _TRIAL.fault(device, dtype):
        return None
    from dist_pref.kernels.adamw import triton_impl

    return triton_impl.update


def _trial_results(is_fast: bool, draw: Draw) -> list[Tensor]:
    """Returns a weight and its moments after one update, by the Triton kernel if `is_fast` and otherwise by torch."""
    from dist_pref.kernels.adamw import triton_impl

    group = {"lr": 0.5, "betas": (0.9, 0.99), "eps": 0.1, "weight_decay": 0.1, "fused": True}
    steps, divisor, is_finite = (torch.tensor(value, device=draw.device) for value in ([3.0], 2.0, True))
    (weight, gradient, mean, square), run = draw(4, 10_000), Run(0, 10_000, 16)
    parts = [weight, gradient, mean, square.abs()]
    if draw.dtype == torch.bfloat16:
        parts.append(torch.zeros_like(weight))
    if is_fast or draw.dtype == torch.bfloat16:
        (triton_impl.update if is_fast else torch_impl.update)([parts], [(run,)], steps, group, divisor, is_finite)
    else:
        shift_(weight, run.phase, torch.bfloat16, undo=True)
        _torch_update([parts], [steps[0] - 1], group, divisor, is_finite)
        shift_(weight, run.phase, torch.bfloat16)
    return [weight, *parts[2:4]]


_TRIAL = Trial("Triton's AdamW", _trial_results)
