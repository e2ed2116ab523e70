"""bitsandbytes' 8-bit and paged AdamW. Importing this module imports bitsandbytes."""

from collections.abc import Iterator
from typing import Any

import torch
from bitsandbytes.optim import AdamW
from torch import Tensor, nn

from dist_pref.backends.options import OptimizerOptions


class BnbAdamW(AdamW):
    """A bfloat16 weight is stepped in float32 and keeps its remainder, or rounding would erase a small update."""

    def __init__(self, groups: list[dict[str, Any]], model: nn.Module, options: OptimizerOptions, remainder: str):
        bits, betas = 8 if options.optim.endswith("8bit") else 32, (options.adam_beta1, options.adam_beta2)
        super().__init__(groups, options.learning_rate, betas, options.adam_epsilon, is_paged="paged" in options.optim)
        self._remainder = remainder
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
        if (remainder := self.state[p].get(self._remainder)) is None:
            super().update_step(group, p, gindex, pindex)
            return
        exact = p.float().add_(remainder)
        exact.grad, self.state[exact] = p.grad.float(), self.state[p]
        super().update_step(group, exact, gindex, pindex)
        del self.state[exact]
        p.copy_(exact)
        remainder.copy_(exact.sub_(p))
