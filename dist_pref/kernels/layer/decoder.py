"""A whole decoder layer of Llama's form, as one autograd node with its own recomputation.

    middle = states + output(attend(rotate(query(normed), key(normed)), value(normed))),  normed = norm(states)
    result = middle + down(activation(gate(normed)) * up(normed)),                         normed = norm(middle)

On short pairs the CPU is the bottleneck: modules, autograd nodes and checkpoint hooks take several times as long as the
kernel launches. One node avoids those, and lets the residual additions run inside the neighbouring kernels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels.layer.elementwise import elementwise_kernels
from dist_pref.kernels.layer.linear import Projection, StackedLinear
from dist_pref.kernels.layer.mlp import Mlp, mlp_for
from dist_pref.kernels.layer.torch_impl import split_heads

_QUERY, _KEY, _VALUE, _OUTPUT, _GATE, _UP, _DOWN = range(7)
_BEFORE_ATTENTION, _BEFORE_MLP, _OF_QUERIES, _OF_KEYS = range(4)
# A layer that recomputes keeps LoRA's inner activations if they are at most this fraction of its input's size.
_LORA_HIDDEN_FRACTION = 1 / 32


class Attention(Protocol):
    """On queries, keys and values shaped [tokens, heads, head_dim]."""

    def forward(self, *heads: Tensor, keeps: bool) -> tuple[Tensor, ...]:
        """The output and then, if it `keeps` them, the other tensors that backward needs."""

    def backward(self, saved: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        """The gradients of queries, keys and values, contiguous."""


class ThroughAutograd(NamedTuple):
    """Makes an `Attention` of any differentiable function, collectives included."""

    attend: Callable[..., Tensor]

    def forward(self, *heads: Tensor, keeps: bool) -> tuple[Tensor, ...]:
        if not keeps:
            return (self.attend(*heads),)
        leaves = [states.detach().requires_grad_() for states in heads]
        with torch.enable_grad():
            output = self.attend(*leaves)
        return output.detach(), output, *leaves

    def backward(self, saved: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.contiguous() for gradient in torch.autograd.grad(saved[1], saved[2:], upstream))


@dataclass(frozen=True)
class DecoderLayer:
    projections: Sequence[Projection]  # query, key, value, output, gate, up, down
    norm_weights: Sequence[Tensor]  # of the norms before attention and the MLP, and perhaps of each query and key head
    epsilon: float
    activation: str
    cos: Tensor  # [tokens, head_dim]
    sin: Tensor
    attention: Attention
    dtype: torch.dtype  # of the matmuls
    # If given, only these distinct tokens go through the output projection and the MLP. The others pass unchanged.
    only: Tensor | None = None


def kept_values_per_token(projections: Sequence[Projection], *, has_head_norms: bool) -> int:
    """How many values, in the matmuls' dtype, a layer keeps for backward if it does not recompute."""
    (queries, width), keys, inner = (
        projections[_QUERY].weight.shape,
        *(len(projections[i].weight) for i in (_KEY, _GATE)),
    )
    # Two norms' outputs; Q and attention's output; K and V, a prompt's perhaps twice; gate, up and their product.
    return 2 * width + 2 * queries + 4 * keys + 3 * inner + (queries + keys) * has_head_norms


def run_layer(layer: DecoderLayer, states: Tensor, *, recomputes: bool) -> Tensor:
    """`states` is one packed row. If the layer `recomputes`, it keeps only its input for backward."""
    with torch.autocast(states.device.type, enabled=False):
        if not torch.is_grad_enabled():
            return _Pass(layer, _Linears.of(layer), states.contiguous(), keeps=False).result()
        tensors = (part for projection in layer.projections for part in projection[:4])
        return _Node.apply(layer, recomputes, states.contiguous(), *layer.norm_weights, *tensors)


class _Linears(NamedTuple):
    heads: StackedLinear  # queries, keys and values
    output: StackedLinear
    mlp: Mlp

    @classmethod
    def of(cls, layer: DecoderLayer) -> "_Linears":
        parts, dtype = layer.projections, layer.dtype
        mlp = mlp_for(parts[_GATE:], layer.activation, dtype)
        return cls(StackedLinear(parts[:_OUTPUT], dtype), StackedLinear([parts[_OUTPUT]], dtype), mlp)

    def release(self, max_lora_hidden_bytes: float) -> None:
        linears = self.heads, self.output, *self.mlp.linears
        has_too_many = sum(stacked.lora_hidden_bytes for stacked in linears) > max_lora_hidden_bytes
        for stacked in linears:
            stacked.release()
            if has_too_many:
                stacked.drop_lora_hidden()


class _Pass:
    """The constructor runs forward up to the MLP, which does its own recomputation. `backward` needs `keeps`."""

    def __init__(self, layer: DecoderLayer, linears: _Linears, states: Tensor, *, keeps: bool) -> None:
        self._layer, self._linears, self._states, self._keeps = layer, linears, states, keeps
        self._kernels = elementwise_kernels(states.device, layer.dtype)
        self._has_head_norms = len(layer.norm_weights) > _OF_QUERIES
        # A stack, which backward pops.
        self._kept: list[Any] = []

        states = states.view(-1, states.shape[-1])
        heads = self._heads(linears.heads(self._keep(self._norm(_BEFORE_ATTENTION, states)[1])))
        branch = linears.output(self._keep(self._picked(self._attend(heads).flatten(1))))
        del heads
        self._middle, self._normed = self._norm(_BEFORE_MLP, self._picked(states), branch)

    def result(self) -> Tensor:
        states, only, branch = self._states, self._layer.only, self._linears.mlp(self._normed, keeps=self._keeps)
        if only is None:
            return self._middle.view(states.shape) + branch.view(states.shape)
        return states.index_copy(-2, only, (self._middle + branch).view(*states.shape[:-2], *branch.shape))

    def _keep(self, tensors: Any) -> Any:
        if self._keeps:
            self._kept.append(tensors)
        return tensors

    def _picked(self, rows: Tensor) -> Tensor:
        return rows if self._layer.only is None else rows.index_select(0, self._layer.only)

    def _norm(self, index: int, states: Tensor, branch: Tensor | None = None) -> tuple[Tensor, Tensor]:
        layer = self._layer
        states, normed = self._kernels.norm(states, layer.norm_weights[index], layer.epsilon, layer.dtype, branch)
        return self._keep(states), normed

    def _heads(self, whole: Tensor) -> list[Tensor]:
        layer, head_dim = self._layer, self._layer.cos.shape[1]
        key_heads = layer.projections[_KEY].weight.shape[0] // head_dim
        if not self._has_head_norms:
            return self._kernels.split_rotated(whole, key_heads, layer.cos, layer.sin)
        query, key, value = split_heads(whole, key_heads, head_dim)
        query, key = self._norm(_OF_QUERIES, query)[1], self._norm(_OF_KEYS, key)[1]
        return [*self._kernels.rotate(query, key, layer.cos, layer.sin), value]

    def _attend(self, heads: Sequence[Tensor]) -> Tensor:
        return self._keep(self._layer.attention.forward(*heads, keeps=self._keeps))[0]

    def backward(self, upstream: Tensor, wants_norm_weights: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of the input, the norms' weights and the projections. It frees each activation after use."""
        layer, linears, kernels, kept = self._layer, self._linears, self._kernels, self._kept
        norm_grads: list[Tensor | None] = [None] * len(layer.norm_weights)

        def project(stacked: StackedLinear, upstream: Tensor) -> tuple[Tensor, list[Tensor | None]]:
            return stacked.input_gradient(upstream), stacked.parameter_gradients(kept.pop(), upstream)

        def norm(index: int, upstream: Tensor, residual_grad: Tensor | None = None) -> Tensor:
            gradient, norm_grads[index] = kernels.norm_backward(
                kept.pop(), layer.norm_weights[index], layer.epsilon, upstream, residual_grad, wants_norm_weights[index]
            )
            return gradient

        upstream = upstream.contiguous().view(-1, upstream.shape[-1])
        middle = self._picked(upstream)
        normed, mlp_grads = linears.mlp.backward(self._normed, middle.to(layer.dtype))
        middle = norm(_BEFORE_MLP, normed, middle)
        del normed, self._normed, self._middle

        attended, output_grads = project(linears.output, middle.to(layer.dtype))
        if layer.only is not None:
            attended = attended.new_zeros(len(upstream), attended.shape[1]).index_copy_(0, layer.only, attended)
            middle = upstream.index_copy(0, layer.only, middle)
        heads = layer.attention.backward(kept.pop(), attended.view(layer.cos.shape[0], -1, layer.cos.shape[1]))
        del upstream, attended
        if self._has_head_norms:
            query, key = kernels.rotate(*heads[:2], layer.cos, layer.sin, backward=True)
            key, query = norm(_OF_KEYS, key), norm(_OF_QUERIES, query)
            whole = torch.cat([query, key, heads[2]], 1).flatten(1)
        else:
            whole = kernels.split_rotated_backward(heads, layer.cos, layer.sin)
        normed, qkv_grads = project(linears.heads, whole)
        gradient = norm(_BEFORE_ATTENTION, normed, middle).view(self._states.shape)
        return [gradient, *norm_grads, *qkv_grads, *output_grads, *mlp_grads]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: DecoderLayer, recomputes: bool, states: Tensor, *_: Tensor | None) -> Tensor:
        ctx.layer, ctx.linears = layer, _Linears.of(layer)
        run = _Pass(layer, ctx.linears, states, keeps=not recomputes)
        ctx.kept, result = None if recomputes else run, run.result()
        ctx.save_for_backward(states)
        ctx.linears.release(_LORA_HIDDEN_FRACTION * states.nbytes if recomputes else math.inf)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        run = ctx.kept or _Pass(ctx.layer, ctx.linears, *ctx.saved_tensors, keeps=True)
        del ctx.kept, ctx.layer, ctx.linears  # the node lives on into the next micro-batch
        return None, None, *run.backward(upstream, ctx.needs_input_grad[3:])
