"""Mixtures of experts: the balancing loss, and experts that only some ranks use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref.models.forward import run_model
from dist_pref.models.slicing import Slice


class Routing(NamedTuple):
    """Sums over tokens and layers. They add up over ranks, which the loss itself does not."""

    picks: Tensor  # [experts]: how often each was among a token's top k
    probabilities: Tensor  # [experts]; only this has a gradient
    tokens: Tensor

    def balancing_loss(self, sum_over_ranks: Callable[[Tensor], Tensor] = lambda own: own) -> Tensor:
        """This rank's part of the loss of Switch Transformers: Fedus et al. 2021, arXiv:2101.03961."""
        totals = sum_over_ranks(torch.cat([self.picks, self.tokens[None]]).detach())
        picks, tokens = totals[:-1], totals[-1].clamp(min=1)
        return len(picks) * (picks / tokens * self.probabilities / tokens).sum()


def sum_routing(router_logits: Sequence[Tensor], batch: Slice, top_k: int) -> Routing:
    weights, sums = batch.token_weights, []
    for logits in router_logits:
        probabilities = logits.flatten(0, -2).softmax(-1)
        picked = torch.zeros_like(probabilities, dtype=torch.float32).scatter_(1, probabilities.topk(top_k).indices, 1)
        parts = (picked, probabilities.float(), torch.ones_like(picked))
        sums.append(torch.stack([(part * weights[:, None]).sum(0) for part in parts]))
    picks, probabilities, tokens = batch.sequence.sum_parts(torch.stack(sums).sum(0))
    return Routing(picks, probabilities, tokens[0])


@contextmanager
def recording_routers(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """The router logits that a forward with `output_router_logits` reports, even if it stops at the head."""
    recorded: list[Tensor] = []

    def note(module: nn.Module, args: Any, output: Any) -> None:
        if logits := getattr(output, "router_logits", None):
            recorded[:] = logits

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                hooks.enter_context(module.register_forward_hook(note))
        yield recorded


def find_top_k(model: PreTrainedModel, batch: Slice) -> int | None:
    """The k with which `Routing` gives the model's own balancing loss. None if it has none, or another."""
    if not hasattr(model.config.get_text_config(), "output_router_logits"):
        return None
    with recording_routers(model) as logits:
        own = getattr(run_model(model, batch, output_router_logits=True), "aux_loss", None)
    shapes = {(layer.shape[:-1].numel(), layer.shape[-1]) if isinstance(layer, Tensor) else None for layer in logits}
    if not isinstance(own, Tensor) or len(shapes) != 1 or shapes != {(batch.positions, logits[0].shape[-1])}:
        return None
    # The model's own sums round in 16 bits. One expert more or less changes the loss by 1 / k.
    tolerance = 2e-3 if logits[0].dtype == torch.float32 else 2e-2
    for top_k in range(1, logits[0].shape[-1] + 1):
        if torch.isclose(sum_routing(logits, batch, top_k).balancing_loss(), own.float(), rtol=tolerance):
            return top_k
    return None


def blocks_of_separate_experts(model: nn.Module) -> list[nn.Module]:
    """Modules that call only the experts that their tokens chose. Most models stack all experts in one weight."""
    containers = (nn.ModuleList, nn.ModuleDict)
    return [module for module in model.modules() if isinstance(module._modules.get("experts"), containers)]


def give_every_expert_a_gradient(block: nn.Module) -> None:
    """Backends reduce gradients in the order they appear, so every rank must produce all, in one order."""
    block.forward = partial(_touching, block, block.forward)


def _touching(block: nn.Module, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    trained = (parameter for parameter in block.parameters() if parameter.requires_grad)
    return forward(_Touch.apply(hidden, *trained), *args, **kwargs)


class _Touch(torch.autograd.Function):
    """The identity. Its backward, the block's last, adds zeros to each weight's gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.kinds = [(weight.shape, weight.dtype) for weight in weights]
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.kinds)
