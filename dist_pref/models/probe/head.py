"""Finds what a model does between its output layer and its logits, by watching its forward, not its config."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from dist_pref.data.batch.device_batch import DeviceBatch
from dist_pref.models.score.backbone import run_model
from dist_pref.models.score.head import FusedHead, Head, UnfusedHead, why_not_linear
from dist_pref.parallel.wrappers import replaced_forward, unwrap
from dist_pref.private import tree_leaves

# Powers of two, which no dtype rounds: one far below any soft cap and one far above.
_SMALL, _LARGE = 2.0**-8, 2.0**20


class _WeightWatch(TorchFunctionMode):
    """Notes whether any weight is used once `is_armed`. The logits would not reveal, say, a bias that is still zero."""

    is_armed = saw_weight = False

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if self.is_armed and isinstance(result, Tensor):
            tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
            self.saw_weight |= any(isinstance(tensor, nn.Parameter) or tensor.requires_grad for tensor in tensors)
        return result


def find_head(model: PreTrainedModel, batch: DeviceBatch) -> Head:
    """Makes the output layer return known values, and fits a scale, an offset and a soft cap to the model's logits."""
    head = model.get_output_embeddings()
    if reason := why_not_linear(head):
        return UnfusedHead(reason)
    width = next(module.out_features for module in head.modules() if isinstance(module, nn.Linear))
    ramp = torch.linspace(-256, 256, width, device=batch.targets.device)
    known = torch.stack([*(torch.full_like(ramp, value) for value in (0, _SMALL, _LARGE, 2 * _LARGE)), ramp])
    projections: list[Tensor] = []
    watch = _WeightWatch()

    def project(hidden: Tensor) -> Tensor:
        projections.append(known[torch.arange(hidden.shape[:-1].numel()) % len(known)])
        watch.is_armed = True
        return projections[-1].view(*hidden.shape[:-1], width).clone()

    with replaced_forward(unwrap(head), project), watch:
        logits = run_model(model, batch).logits.float()
    logits = logits.flatten(0, -2)
    if len(projections) != 1 or len(logits) != len(projections[0]) or logits.shape[1] > width:
        return UnfusedHead("its logits are not the result of one call to its output layer")
    if watch.saw_weight:
        return UnfusedHead("it uses other weights after its output layer")
    return _fit(projections[0][:, : logits.shape[1]], logits, is_trimmed=logits.shape[1] < width)


def _fit(projections: Tensor, logits: Tensor, *, is_trimmed: bool) -> Head:
    offset = logits[0]
    small, large, larger = (logits[1:4] - offset).median(1).values.tolist()
    softcap = large if abs(larger) < 1.5 * abs(large) else None
    scale = small / _SMALL if softcap else large / _LARGE
    expected = scale * projections + offset
    if softcap:
        expected = softcap * torch.tanh(expected / softcap)
    if not scale or not torch.allclose(logits, expected, rtol=1e-4, atol=1e-4):
        return UnfusedHead("it changes the logits by more than a scale, an offset and a soft cap")
    return FusedHead(scale, softcap, len(offset) if is_trimmed else None, offset.clone() if offset.any() else None)
