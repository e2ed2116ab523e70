"""Builds the torch optimizer that every backend steps."""

import re

import torch
from torch import nn

from dist_pref.backends.options import OptimizerOptions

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
