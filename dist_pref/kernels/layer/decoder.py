"""A whole decoder layer as one autograd node with its own recomputation. It is a list of residual sublayers:

    states = states + post_norm(op(norm(states)))

On short pairs the CPU is the bottleneck: modules, autograd nodes and checkpoint hooks take several times as long as the
kernel launches. One node avoids those, and lets the residual additions run inside the neighbouring kernels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels.layer.ops import Chain, Norm, Op, Tape

# A layer that recomputes keeps LoRA's inner activations if they are at most this fraction of its input's size.
_LORA_HIDDEN_FRACTION = 1 / 32


class Sublayer(NamedTuple):
    norm: Norm | None
    op: Op
    post_norm: Norm | None = None

    def added(self, states: Tensor, branch: Tensor) -> Tensor:
        return self.post_norm.added_to(states, branch) if self.post_norm else states + branch


class DecoderLayer(NamedTuple):
    """One call of a layer."""

    tape: Tape
    sublayers: Sequence[Sublayer]
    # If given, the first op returns only the tokens at these positions, and only those tokens go through the rest of
    # the layer. The other tokens' states pass unchanged.
    only: Tensor | None = None

    def run(self, states: Tensor, *, recomputes: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the new states and the tape's outputs. With `recomputes`, only the input is kept for backward."""
        with torch.autocast(states.device.type, enabled=False):
            if not torch.is_grad_enabled():
                return self.forward(states.contiguous()), self.tape.outputs
            result, *others = _Node.apply(self, recomputes, states.contiguous(), *self.tape.inputs.values())
        return result, dict(zip(self.tape.outputs, others, strict=True))

    def forward(self, states: Tensor) -> Tensor:
        (middle, rows), last = self._up_to_last_op(states), self.sublayers[-1]
        shape = *states.shape[:-2], *middle.shape
        result = last.added(middle.view(shape), last.op.forward(rows).view(shape))
        return result if self.only is None else states.index_copy(-2, self.only, result)

    def recompute(self, states: Tensor) -> None:
        self.tape.keeps, last = True, self.sublayers[-1]
        Chain(last.op, last.post_norm).recompute(self._up_to_last_op(states)[1])

    def _up_to_last_op(self, states: Tensor) -> tuple[Tensor, Tensor]:
        states, first = states.view(-1, states.shape[-1]), self.sublayers[0].norm
        rows = first.forward(states) if first else states.to(self.tape.dtype)
        states = states if self.only is None else states.index_select(0, self.only)
        for sublayer, following in zip(self.sublayers, self.sublayers[1:], strict=False):
            if following.norm:
                states, rows = following.norm.of_sum(states, sublayer.op.forward(rows), sublayer.post_norm)
            else:
                states = sublayer.added(states, sublayer.op.forward(rows))
                rows = states.to(self.tape.dtype)
        return states, rows

    def backward(self, upstream: Tensor) -> Tensor:
        whole = upstream.contiguous().view(-1, upstream.shape[-1])
        gradient = whole if self.only is None else whole.index_select(0, self.only)
        for sublayer in reversed(self.sublayers):
            branch_grad = sublayer.post_norm.backward(gradient) if sublayer.post_norm else gradient.to(self.tape.dtype)
            rows_grad = sublayer.op.backward(branch_grad.view(gradient.shape))
            if self.only is not None and sublayer is self.sublayers[0]:
                gradient = whole.index_copy(0, self.only, gradient)
            gradient = sublayer.norm.backward(rows_grad, gradient) if sublayer.norm else gradient + rows_grad
            del branch_grad, rows_grad
        return gradient.view(upstream.shape)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: DecoderLayer, recomputes: bool, states: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        tape = layer.tape
        ctx.layer, tape.keeps = layer, not recomputes
        result = layer.forward(states)
        ctx.save_for_backward(states)
        limit = _LORA_HIDDEN_FRACTION * states.nbytes
        has_too_many = recomputes and sum(stacked.lora_hidden_bytes for stacked in tape.linears) > limit
        for stacked in tape.linears:
            stacked.release()
            if has_too_many:
                stacked.drop_lora_hidden()
        # `detach` makes aliases, since a node that held its own outputs would never be freed.
        return result, *(output.detach() for output in tape.outputs.values())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        layer, tape = ctx.layer, ctx.layer.tape
        del ctx.layer  # frees the layer, since the node lives on into the next micro-batch
        tape.output_grads = dict(zip(tape.outputs, output_grads, strict=True))
        if not tape.keeps:
            layer.recompute(*ctx.saved_tensors)
        gradient = layer.backward(upstream)
        return None, None, gradient, *(tape.gradients.pop(key, None) for key in tape.inputs)
