"""Finds what a model does between its backbone and its logits, by watching its forward, not its config."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref.errors import UsageError
from dist_pref.parallel.redirect import replaced_forward

# Powers of two, which no dtype rounds: one far below any soft cap and one far above.
_SMALL, _LARGE = 2.0**-8, 2.0**20


@dataclass(frozen=True)
class HeadShape:
    """logits = softcap * tanh(scale * projection / softcap)"""

    scale: float
    softcap: float | None


def backbone_of(model: PreTrainedModel) -> nn.Module:
    if model.base_model is not model:
        return model.base_model
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model)


@torch.no_grad()
def find_head_shape(model: PreTrainedModel, vocab_size: int) -> HeadShape:
    """Feed known values to the model in place of its projection's, and see which logits it makes of them."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise _refusal(model, f"its output layer is a {type(head).__name__}, not a plain linear layer")
    ids = torch.arange(3, 6, device=model.device)[None] % vocab_size
    ramp = torch.linspace(-256, 256, head.out_features, device=model.device)
    projections = torch.stack([torch.full_like(ramp, _SMALL), torch.full_like(ramp, _LARGE), ramp])[None]
    head_inputs: list[Tensor] = []

    def project(hidden: Tensor) -> Tensor:
        head_inputs.append(hidden.float())
        return projections.clone()

    with replaced_forward(head, project):
        logits = model(input_ids=ids, use_cache=False).logits.float()
    if len(head_inputs) != 1 or logits.shape != projections.shape:
        raise _refusal(model, "its logits are not the result of one call to its output layer")

    hidden = backbone_of(model)(input_ids=ids, use_cache=False)[0].float()
    # Two runs of a 16-bit expert model need not agree to the bit.
    if hidden.shape != head_inputs[0].shape or (hidden - head_inputs[0]).norm() > 0.02 * hidden.norm():
        raise _refusal(model, "it transforms the hidden states between its backbone and its output layer")

    scale, ceiling = logits[0, 0, 0].item() / _SMALL, logits[0, 1, 0].item()
    softcap = ceiling if ceiling < scale * _LARGE / 2 else None
    expected = softcap * torch.tanh(scale * projections / softcap) if softcap else scale * projections
    if not torch.allclose(logits, expected, rtol=1e-4, atol=1e-4):
        raise _refusal(model, "it changes the logits by more than a scale and a soft cap")
    return HeadShape(scale, softcap)


def _refusal(model: PreTrainedModel, cause: str) -> UsageError:
    return UsageError(f"{type(model).__name__} is not supported: {cause}, so the fused head would score it wrongly.")
