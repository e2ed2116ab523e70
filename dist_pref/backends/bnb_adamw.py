"""bitsandbytes' 8-bit and paged AdamW. Importing this module imports bitsandbytes."""

from collections.abc import Iterator
from typing import Any

import torch
from bitsandbytes.optim import AdamW
from torch import Tensor, nn

from dist_pref.backends.options import OptimizerOptions


class BnbAdamW(AdamW):
    """Its step only replaces each gradient by Adam's direction. Our SGD kernel then applies that to the masters."""

    def __init__(self, groups: list[dict[str, Any]], model: nn.Module, options: OptimizerOptions, remainder: str):
        bits, betas = 8 if options.optim.endswith("8bit") else 32, (options.adam_beta1, options.adam_beta2)
        super().__init__(groups, options.learning_rate, betas, options.adam_epsilon, is_paged="paged" in options.optim)
        # As in transformers, embeddings keep 32 bits: their sparse gradients make 8 unstable.
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        for group, parameter, *place in self._places():
            vars(self.args)["optim_bits"] = 32 if id(parameter) in embeddings else bits
            self.init_state(group, parameter, *place)
            if parameter.dtype == torch.bfloat16:
                self.state[parameter][remainder] = torch.zeros_like(parameter)

    def _places(self) -> Iterator[tuple[dict[str, Any], Tensor, int, int]]:
        for group_index, group in enumerate(self.param_groups):
            yield from ((group, parameter, group_index, index) for index, parameter in enumerate(group["params"]))

    @torch.no_grad()
    def update_step(self, group: dict[str, Any], p: Any, gindex: int, pindex: int) -> None:
        moved = torch.zeros_like(p)
        moved.grad, self.state[moved] = p.grad, self.state[p]
        super().update_step(group | {"lr": 1.0, "weight_decay": 0.0}, moved, gindex, pindex)
        del self.state[moved]
        p.grad.copy_(moved.neg_())
