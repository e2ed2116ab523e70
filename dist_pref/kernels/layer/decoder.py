"""A whole decoder layer as one autograd node with its own recomputation. It is a list of residual sublayers:

    states = states + op(norm(states))

On short pairs the CPU is the bottleneck: modules, autograd nodes and checkpoint hooks take several times as long as the
kernel launches. One node avoids those, and lets the residual additions run inside the neighbouring kernels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels.layer.ops import Norm, Op, Tape

# A layer that recomputes keeps LoRA's inner activations if they are at most this fraction of its input's size.
_LORA_HIDDEN_FRACTION = 1 / 32


class Sublayer(NamedTuple):
    norm: Norm | None
    op: Op


class DecoderLayer(NamedTuple):
    """One call of a layer."""

    tape: Tape
    sublayers: Sequence[Sublayer]
    # If given, the first op returns only these tokens, and only they go through the rest. The others pass unchanged.
    only: Tensor | None = None

    def run(self, states: Tensor, *, recomputes: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """From one packed row, the new states and the tape's outputs. If it `recomputes`, it keeps only its input."""
        with torch.autocast(states.device.type, enabled=False):
            if not torch.is_grad_enabled():
                return self.forward(states.contiguous()), self.tape.outputs
            result, *others = _Node.apply(self, recomputes, states.contiguous(), *self.tape.inputs.values())
        return result, dict(zip(self.tape.outputs, others, strict=True))

    def forward(self, states: Tensor) -> Tensor:
        middle, rows = self._up_to_last_op(states)
        branch = self.sublayers[-1].op.forward(rows)
        if self.only is None:
            return middle.view(states.shape) + branch.view(states.shape)
        return states.index_copy(-2, self.only, (middle + branch).view(*states.shape[:-2], *branch.shape))

    def recompute(self, states: Tensor) -> None:
        self.tape.keeps = True
        self.sublayers[-1].op.recompute(self._up_to_last_op(states)[1])

    def _up_to_last_op(self, states: Tensor) -> tuple[Tensor, Tensor]:
        states, rows = self._enter(self.sublayers[0].norm, states.view(-1, states.shape[-1]), None)
        states = states if self.only is None else states.index_select(0, self.only)
        for (_, op), (next_norm, _) in zip(self.sublayers, self.sublayers[1:], strict=False):
            states, rows = self._enter(next_norm, states, op.forward(rows))
        return states, rows

    def _enter(self, norm: Norm | None, states: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
        """The states with the last sublayer's branch added, and the next op's input."""
        if norm:
            return norm.of_sum(states, branch)
        states = states if branch is None else states + branch
        return states, states.to(self.tape.dtype)

    def backward(self, upstream: Tensor) -> Tensor:
        whole = upstream.contiguous().view(-1, upstream.shape[-1])
        gradient = whole if self.only is None else whole.index_select(0, self.only)
        for sublayer in reversed(self.sublayers):
            rows_grad = sublayer.op.backward(gradient.to(self.tape.dtype))
            if self.only is not None and sublayer is self.sublayers[0]:
                gradient = whole.index_copy(0, self.only, gradient)
            gradient = sublayer.norm.backward(rows_grad, gradient) if sublayer.norm else gradient + rows_grad
            del rows_grad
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
        # Aliases, since a node that held its own outputs would never be freed.
        return result, *(output.detach() for output in tape.outputs.values())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        layer, tape = ctx.layer, ctx.layer.tape
        del ctx.layer  # the node lives on into the next micro-batch
        tape.output_grads = dict(zip(tape.outputs, output_grads, strict=True))
        if not tape.keeps:
            layer.recompute(*ctx.saved_tensors)
        gradient = layer.backward(upstream)
        return None, None, gradient, *(tape.gradients.pop(key, None) for key in tape.inputs)
