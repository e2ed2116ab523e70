"""A whole decoder layer of Llama's form, as one autograd node with its own recomputation.

    middle = states + output(attend(rotate(query(normed), key(normed)), value(normed))),  normed = norm(states)
    result = middle + down(activation(gate(normed)) * up(normed)),                         normed = norm(middle)

A step of short pairs is bound by the host, which takes several times as long over modules, autograd nodes and a
checkpoint's hooks as over the launches themselves. Sums also move into the kernels beside them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels.elementwise import layer_kernels_for
from dist_pref.kernels.joined import Joined
from dist_pref.kernels.mlp import Mlp, mlp_for
from dist_pref.kernels.projection import Projection
from dist_pref.kernels.torch_layers import split_heads

_QUERY, _KEY, _VALUE, _OUTPUT, _GATE, _UP, _DOWN = range(7)
_BEFORE_ATTENTION, _BEFORE_MLP, _OF_QUERIES, _OF_KEYS = range(4)
# A layer that recomputes keeps LoRA's inner activations if they are within this share of its input.
_LOW_SHARE = 1 / 32


class Attention(Protocol):
    def forward(self, *heads: Tensor) -> tuple[Tensor, ...]:
        """The output, and then what else backward needs."""

    def backward(self, saved: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        """The gradients of queries, keys and values, contiguous."""


class _UnderAutograd(NamedTuple):
    """Attention has many forms, and its collectives. Autograd follows those."""

    attend: Callable[..., Tensor]

    def forward(self, *heads: Tensor) -> tuple[Tensor, ...]:
        leaves = [states.detach().requires_grad_() for states in heads]
        with torch.enable_grad():
            output = self.attend(*leaves)
        return output.detach(), output, *leaves

    def backward(self, saved: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.contiguous() for gradient in torch.autograd.grad(saved[1], saved[2:], upstream))


@dataclass(frozen=True)
class Block:
    projections: Sequence[Projection]  # query, key, value, output, gate, up, down
    gains: Sequence[Tensor]  # of the norms before attention and the MLP, and perhaps of each query and key head
    epsilon: float
    activation: str
    cos: Tensor  # [tokens, head_dim]
    sin: Tensor
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]  # differentiable, on [tokens, heads, head_dim]
    dtype: torch.dtype  # of the products
    # If given, only these distinct tokens go on after attention. The others' states come out as they went in.
    only: Tensor | None = None
    # Does what `attend` does, at less cost to the host.
    bare_attention: Attention | None = None

    def kept_bytes(self, states: Tensor) -> int:
        """What backward needs besides `states`, if it does not recompute."""
        weights = [projection.weight for projection in self.projections]
        queries, keys, inner = (weights[index].shape[0] for index in (_QUERY, _KEY, _GATE))
        # The norms' outputs; queries and attention's output; keys and values, a prompt's perhaps twice; the MLP's.
        widths = 2 * states.shape[-1] + 2 * queries + 4 * keys + 3 * inner
        widths += (queries + keys) * (len(self.gains) > _OF_QUERIES)
        return states.nbytes + self.cos.shape[0] * widths * self.dtype.itemsize


def run_block(block: Block, states: Tensor, *, recomputes: bool) -> Tensor:
    """`states` is one row of tokens. If it `recomputes`, nothing of their size but themselves is kept for backward."""
    with torch.autocast(states.device.type, enabled=False):
        if not torch.is_grad_enabled():
            return _Pass(block, _Products.of(block), states.contiguous(), keeps=False).result()
        tensors = (part for projection in block.projections for part in projection[:4])
        return _Node.apply(block, recomputes, states.contiguous(), *block.gains, *tensors)


class _Products(NamedTuple):
    heads: Joined  # queries, keys and values
    output: Joined
    mlp: Mlp

    @classmethod
    def of(cls, block: Block) -> "_Products":
        parts, dtype = block.projections, block.dtype
        mlp = mlp_for(parts[_GATE:], block.activation, dtype)
        return cls(Joined(parts[:_OUTPUT], dtype), Joined([parts[_OUTPUT]], dtype), mlp)

    def release(self, most_low_bytes: float) -> None:
        products = self.heads, self.output, *self.mlp.products
        has_too_many = sum(joined.low_bytes for joined in products) > most_low_bytes
        for joined in products:
            joined.release()
            if has_too_many:
                joined.forget_low()


class _Pass:
    """Runs forward up to the MLP, which recomputes by itself. Backward follows only if it `keeps`."""

    def __init__(self, block: Block, products: _Products, states: Tensor, *, keeps: bool) -> None:
        self._block, self._products, self._states, self._keeps = block, products, states, keeps
        self._kernels = layer_kernels_for(states.device, block.dtype)
        self._has_head_norms = len(block.gains) > _OF_QUERIES
        self._attention = block.bare_attention or _UnderAutograd(block.attend)
        # Taken back in the reverse order.
        self._kept: list[Any] = []

        states = states.view(-1, states.shape[-1])
        heads = self._heads(products.heads(self._keep(self._norm(_BEFORE_ATTENTION, states)[1])))
        branch = products.output(self._keep(self._picked(self._attend(heads).flatten(1))))
        del heads
        self._middle, self._normed = self._norm(_BEFORE_MLP, self._picked(states), branch)

    def result(self) -> Tensor:
        states, only, branch = self._states, self._block.only, self._products.mlp(self._normed, keeps=self._keeps)
        if only is None:
            return self._middle.view(states.shape) + branch.view(states.shape)
        return states.index_copy(-2, only, (self._middle + branch).view(*states.shape[:-2], *branch.shape))

    def _keep(self, tensors: Any) -> Any:
        if self._keeps:
            self._kept.append(tensors)
        return tensors

    def _picked(self, rows: Tensor) -> Tensor:
        return rows if self._block.only is None else rows.index_select(0, self._block.only)

    def _norm(self, index: int, states: Tensor, branch: Tensor | None = None) -> tuple[Tensor, Tensor]:
        block = self._block
        states, normed = self._kernels.norm(states, block.gains[index], block.epsilon, block.dtype, branch)
        return self._keep(states), normed

    def _heads(self, whole: Tensor) -> list[Tensor]:
        block, head_dim = self._block, self._block.cos.shape[1]
        key_heads = block.projections[_KEY].weight.shape[0] // head_dim
        if not self._has_head_norms:
            return self._kernels.split_rotated(whole, key_heads, block.cos, block.sin)
        query, key, value = split_heads(whole, key_heads, head_dim)
        query, key = self._norm(_OF_QUERIES, query)[1], self._norm(_OF_KEYS, key)[1]
        return [*self._kernels.rotate(query, key, block.cos, block.sin), value]

    def _attend(self, heads: Sequence[Tensor]) -> Tensor:
        if self._keeps or self._block.bare_attention:
            return self._keep(self._attention.forward(*heads))[0]
        return self._block.attend(*heads)

    def backward(self, upstream: Tensor, wants_gains: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of the states, the gains and the projections' tensors. It lets go of what it has used."""
        block, products, kernels, kept = self._block, self._products, self._kernels, self._kept
        of_gains: list[Tensor | None] = [None] * len(block.gains)

        def project(joined: Joined, upstream: Tensor) -> tuple[Tensor, list[Tensor | None]]:
            return joined.rows_gradient(upstream), joined.own_gradients(kept.pop(), upstream)

        def norm(index: int, upstream: Tensor, bypass: Tensor | None = None) -> Tensor:
            gradient, of_gains[index] = kernels.norm_backward(
                kept.pop(), block.gains[index], block.epsilon, upstream, bypass, wants_gains[index]
            )
            return gradient

        upstream = upstream.contiguous().view(-1, upstream.shape[-1])
        middle = self._picked(upstream)
        normed, of_mlp = products.mlp.backward(self._normed, middle.to(block.dtype))
        middle = norm(_BEFORE_MLP, normed, middle)
        del normed, self._normed, self._middle

        attended, of_output = project(products.output, middle.to(block.dtype))
        if block.only is not None:
            attended = attended.new_zeros(len(upstream), attended.shape[1]).index_copy_(0, block.only, attended)
            middle = upstream.index_copy(0, block.only, middle)
        heads = self._attention.backward(kept.pop(), attended.view(block.cos.shape[0], -1, block.cos.shape[1]))
        del upstream, attended
        if self._has_head_norms:
            query, key = kernels.rotate(*heads[:2], block.cos, block.sin, backward=True)
            key, query = norm(_OF_KEYS, key), norm(_OF_QUERIES, query)
            whole = torch.cat([query, key, heads[2]], 1).flatten(1)
        else:
            whole = kernels.split_rotated_backward(heads, block.cos, block.sin)
        normed, of_heads = project(products.heads, whole)
        gradient = norm(_BEFORE_ATTENTION, normed, middle).view(self._states.shape)
        return [gradient, *of_gains, *of_heads, *of_output, *of_mlp]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, recomputes: bool, states: Tensor, *_: Tensor | None) -> Tensor:
        ctx.block, ctx.products = block, _Products.of(block)
        run = _Pass(block, ctx.products, states, keeps=not recomputes)
        ctx.kept, result = None if recomputes else run, run.result()
        ctx.save_for_backward(states)
        ctx.products.release(_LOW_SHARE * states.nbytes if recomputes else math.inf)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        run = ctx.kept or _Pass(ctx.block, ctx.products, *ctx.saved_tensors, keeps=True)
        del ctx.kept, ctx.block, ctx.products  # the node lives on into the next micro-batch
        return None, None, *run.backward(upstream, ctx.needs_input_grad[3:])
