"""The balancing loss of a mixture of experts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from dist_pref.data.batch.device_batch import DeviceBatch
from dist_pref.errors import UsageError
from dist_pref.models.score.backbone import run_model

logger = logging.getLogger(__name__)


class Routing(NamedTuple):
    """The routers' choices, summed over tokens and layers. Unlike the loss itself, these sums add up over ranks."""

    picks: Tensor  # [groups, experts]: how often each expert was among a token's top k
    probabilities: Tensor  # [groups, experts]; only this has a gradient
    tokens: Tensor  # [groups, 1]

    def counts(self) -> Tensor:
        """[groups, experts + 1]: a new tensor of `picks` and `tokens`, to be summed over the parts of each group."""
        return torch.cat([self.picks, self.tokens], 1).detach()

    def balancing_losses(self, counts: Tensor | None = None) -> Tensor:
        """These tokens' part of each group's loss, as in Switch Transformers: Fedus et al. 2021, arXiv:2101.03961.

        `counts` are those of the whole groups, if these tokens are only a part.
        """
        counts = self.counts() if counts is None else counts
        picks, tokens = counts[:, :-1], counts[:, -1:].clamp(min=1)
        return picks.shape[1] * (picks / tokens * self.probabilities / tokens).sum(1)


def sum_routing(router_logits: Sequence[Tensor], batch: DeviceBatch, top_k: int) -> Routing:
    weights, experts = batch.token_weights(), router_logits[0].shape[-1]
    picked, probabilities = weights.new_zeros(2, batch.positions, experts).unbind()
    for logits in router_logits:
        of_layer = logits.flatten(0, -2).softmax(-1)
        picked = picked.scatter_add(1, of_layer.topk(top_k).indices, weights.new_ones(batch.positions, top_k))
        probabilities = probabilities + of_layer
    by_position = torch.cat([picked, probabilities, torch.full_like(picked[:, :1], len(router_logits))], 1)
    # In float64, so that neither autocast nor TF32 rounds the counts.
    sums = (weights.double() @ by_position.double()).float()
    return Routing(*batch.sequence.sum_parts(sums).split([experts, experts, 1], 1))


@contextmanager
def recording_routers(model: PreTrainedModel, routers: Sequence[str] = ()) -> Iterator[list[Tensor]]:
    """Records the logits of the named `routers`, each time that one is called.

    Without names, this records what a forward with `output_router_logits` reports, even if that forward stops at the
    head. Fused layers need the names, since that argument makes transformers put permanent hooks on the layers.
    """
    recorded: list[Tensor] = []

    def note_report(module: nn.Module, args: Any, output: Any) -> None:
        if logits := getattr(output, "router_logits", None):
            recorded[:] = logits

    with ExitStack() as hooks:
        for router in map(model.get_submodule, routers):
            hooks.enter_context(router.register_forward_hook(lambda _, __, output: recorded.append(output[0])))
        if not routers:
            for module in model.modules():
                if isinstance(module, PreTrainedModel):
                    hooks.enter_context(module.register_forward_hook(note_report))
        yield recorded


def router_names(model: nn.Module) -> tuple[str, ...]:
    """The names of the model's routers. This knows only the families whose layers can be fused."""
    blocks = ((name, dict(module.named_children())) for name, module in model.named_modules())
    return tuple(
        f"{name}.{key}" for name, own in blocks for key in ("gate", "router") if {key, "experts"} <= own.keys()
    )


def find_top_k(model: PreTrainedModel, batch: DeviceBatch) -> int | None:
    """The k for which `Routing` gives the model's own balancing loss. None if the model has no such loss."""
    if not hasattr(model.config.get_text_config(), "output_router_logits"):
        return None
    with recording_routers(model) as logits:
        own = getattr(run_model(model, batch, output_router_logits=True), "aux_loss", None)
    shapes = {(layer.shape[:-1].numel(), layer.shape[-1]) if isinstance(layer, Tensor) else None for layer in logits}
    if not isinstance(own, Tensor) or len(shapes) != 1 or shapes != {(batch.positions, logits[0].shape[-1])}:
        return None
    # The model's own sums may round in 16 bits. A k that is off by one would change the loss by 1 / k.
    tolerance = 2e-3 if logits[0].dtype == torch.float32 else 2e-2
    for top_k in range(1, logits[0].shape[-1] + 1):
        if torch.isclose(sum_routing(logits, batch, top_k).balancing_losses()[0], own.float(), rtol=tolerance):
            return top_k
    return None


def asked_balancing_weight(config: PreTrainedConfig, asked: float | None) -> float:
    return getattr(config.get_text_config(), "router_aux_loss_coef", 0) if asked is None else asked


def balancing_weight(model: PreTrainedModel, top_k: int | None, asked: float | None) -> float:
    """The weight of the experts' balancing loss: `asked`, or else the model's own."""
    weight = asked_balancing_weight(model.config, asked)
    if weight and top_k:
        logger.info("The experts' balancing loss counts %g times.", weight)
        return weight
    name = type(model).__name__
    if asked:
        raise UsageError(f"{name} reports no balancing loss of the usual form; remove router_aux_loss_coef.")
    if weight:
        logger.warning("%s reports no balancing loss of the usual form, so none is added.", name)
    return 0.0
