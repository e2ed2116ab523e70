"""`token_logps`, the public function that runs the fused head."""

import math

import torch
from torch import Tensor

from dist_pref.errors import UsageError
from dist_pref.kernels.head.autograd import score_tokens
from dist_pref.kernels.head.types import HeadOptions
from dist_pref.parallel.wrappers import check_reachable

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def token_logps(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    softcap: float | None = None,
    scale: float = 1.0,
    ignore_index: int = -100,
    head_memory_gib: float = 2.5,
) -> Tensor:
    """The log-probability of each target, computed without storing the logits. It equals, in float32:

        logits = scale * (hidden @ weight.T + bias)
        logits = softcap * tanh(logits / softcap)  # with a softcap
        logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]

    Args:
        hidden: `[..., width]`, in float32, bfloat16 or float16. Autocast applies as it would to a linear layer.
        weight: `[vocab, width]`.
        targets: `[...]`, already shifted: `hidden[i]` predicts `targets[i]`.
        bias: `[vocab]`.
        ignore_index: Targets with this value cost nothing and get 0.
        head_memory_gib: What a trained head may keep for backward. Tokens beyond it are computed again there.

    Returns:
        A differentiable float32 tensor shaped like `targets`.
    """
    check_reachable(hidden, weight, bias)
    _check_shapes(hidden, weight, targets, bias)
    _check_dtypes(hidden, weight, targets)
    if softcap is not None and not 0 < softcap < math.inf:
        raise UsageError(f"softcap is {softcap}; give a positive number, or None for no cap.")
    if not math.isfinite(scale):
        raise UsageError(f"scale is {scale}; give a finite number.")
    if not head_memory_gib >= 0:
        raise UsageError(f"head_memory_gib is {head_memory_gib}; give 0 or more.")

    flat_targets = targets.reshape(-1).long()
    scored = (flat_targets != ignore_index).nonzero()[:, 0]
    scored_targets = flat_targets[scored]
    outside = (scored_targets < 0) | (scored_targets >= len(weight))
    if outside.any():
        raise UsageError(
            f"Target {scored_targets[outside][0].item()} is outside the vocabulary of {len(weight)}. "
            f"Mark positions that are not scored with ignore_index ({ignore_index})."
        )
    flat_hidden = hidden.reshape(-1, hidden.shape[-1])
    if len(scored) < len(flat_hidden):
        flat_hidden = flat_hidden.index_select(0, scored)
    options = HeadOptions(scale=scale, softcap=softcap, memory_gib=head_memory_gib)
    logps = score_tokens(flat_hidden, weight, bias, scored_targets, options).logps
    return logps.new_zeros(len(flat_targets)).index_copy(0, scored, logps).view(targets.shape)


def _check_shapes(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None) -> None:
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
        raise UsageError(
            f"hidden is {tuple(hidden.shape)} and weight {tuple(weight.shape)}; "
            "they must be [..., width] and [vocab, width]."
        )
    if targets.shape != hidden.shape[:-1]:
        raise UsageError(f"targets is {tuple(targets.shape)}; give one per hidden state, {tuple(hidden.shape[:-1])}.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise UsageError(f"bias is {tuple(bias.shape)}; give one value per row of weight, ({len(weight)},).")
    devices = {str(tensor.device) for tensor in (hidden, weight, targets, bias) if tensor is not None}
    if len(devices) > 1:
        raise UsageError(f"The tensors are on {' and '.join(sorted(devices))}; move them to one device.")


def _check_dtypes(hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
    if hidden.dtype not in _DTYPES or weight.dtype not in _DTYPES:
        raise UsageError(f"hidden is {hidden.dtype} and weight {weight.dtype}; use float32, bfloat16 or float16.")
    if hidden.dtype != weight.dtype and not torch.is_autocast_enabled(hidden.device.type):
        raise UsageError(f"hidden is {hidden.dtype} but weight is {weight.dtype}; cast one, or use torch.autocast.")
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise UsageError(f"targets is {targets.dtype}; give integer token ids.")
