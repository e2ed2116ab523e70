"""A whole decoder layer of Llama's form, as one autograd node with its own recomputation.

    middle = states + output(attend(rotate(query(normed), key(normed)), value(normed))),  normed = norm(states)
    result = middle + down(activation(gate(normed)) * up(normed)),                         normed = norm(middle)

A step of short pairs is bound by the host, which takes several times as long over modules, autograd nodes and a
checkpoint's hooks as over the launches themselves. Sums also move into the kernels beside them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels.devices import layer_kernels_for
from dist_pref.kernels.projection import Projection

_QUERY, _KEY, _VALUE, _OUTPUT, _GATE, _UP, _DOWN = range(7)
_BEFORE_ATTENTION, _BEFORE_MLP, _OF_QUERIES, _OF_KEYS = range(4)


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

    def kept_bytes(self, states: Tensor) -> int:
        """What backward needs besides `states`, if it does not recompute."""
        weights = [projection.weight for projection in self.projections]
        queries, keys, inner = (weights[index].shape[0] for index in (_QUERY, _KEY, _GATE))
        # The norms' outputs; queries and attention's output; keys and values, a prompt's perhaps twice; the MLP's.
        widths = 2 * states.shape[-1] + 2 * queries + 4 * keys + 3 * inner
        widths += (queries + keys) * (len(self.gains) > _OF_QUERIES)
        casts = sum(weight.numel() for weight in weights if weight.dtype != self.dtype)
        return states.nbytes + (self.cos.shape[0] * widths + casts) * self.dtype.itemsize


def run_block(block: Block, states: Tensor, *, recomputes: bool) -> Tensor:
    """`states` is one row of tokens. If it `recomputes`, nothing of their size but themselves is kept for backward."""
    with torch.autocast(states.device.type, enabled=False):
        if not torch.is_grad_enabled():
            return _Pass(block, states.contiguous(), keeps=False).result()
        tensors = (part for projection in block.projections for part in projection[:4])
        return _Node.apply(block, recomputes, states.contiguous(), *block.gains, *tensors)


class _Pass:
    """Runs forward up to the last product, which backward does not need. Backward follows only if it `keeps`."""

    def __init__(self, block: Block, states: Tensor, *, keeps: bool) -> None:
        self.block, self._states, self._keeps = block, states, keeps
        self._kernels = layer_kernels_for(states.device)
        self.projections = [projection.to(block.dtype) for projection in block.projections]
        self._inputs: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._before_norm: dict[int, Tensor] = {}

        states = states.view(-1, states.shape[-1])
        branch = self._project(_OUTPUT, self._picked(self._attention(self._norm(_BEFORE_ATTENTION, states)[1])))
        self._middle, normed = self._norm(_BEFORE_MLP, self._picked(states), branch)
        del branch
        gated = self._project(_GATE, normed), self._project(_UP, normed)
        opened = self._kernels.gate(*gated, block.activation)
        self._gated = gated if keeps else ()
        self._inputs[_DOWN] = opened, self.projections[_DOWN].lower(opened)

    def result(self) -> Tensor:
        states, branch = self._states, self.projections[_DOWN](*self._inputs[_DOWN])
        if self.block.only is None:
            return self._middle.view(states.shape) + branch.view(states.shape)
        return states.index_copy(-2, self.block.only, (self._middle + branch).view(*states.shape[:-2], *branch.shape))

    def _picked(self, rows: Tensor) -> Tensor:
        return rows if self.block.only is None else rows.index_select(0, self.block.only)

    def _norm(self, index: int, states: Tensor, branch: Tensor | None = None) -> tuple[Tensor, Tensor]:
        states, normed = self._kernels.norm(
            states, self.block.gains[index], self.block.epsilon, self.block.dtype, branch
        )
        if self._keeps:
            self._before_norm[index] = states
        return states, normed

    def _project(self, index: int, rows: Tensor) -> Tensor:
        low = self.projections[index].lower(rows)
        if self._keeps:
            self._inputs[index] = rows, low
        return self.projections[index](rows, low)

    def _attention(self, normed: Tensor) -> Tensor:
        block = self.block
        tokens, head_dim = block.cos.shape
        query, key, value = (
            self._project(index, normed).view(tokens, -1, head_dim) for index in (_QUERY, _KEY, _VALUE)
        )
        if len(block.gains) > _OF_QUERIES:
            query, key = self._norm(_OF_QUERIES, query)[1], self._norm(_OF_KEYS, key)[1]
        query, key = self._kernels.rotate(query, key, block.cos, block.sin)
        if not self._keeps:
            return block.attend(query, key, value).flatten(1)
        # Attention has many forms, and its collectives. Autograd follows this part.
        self._heads = [states.detach().requires_grad_() for states in (query, key, value)]
        with torch.enable_grad():
            self._attended = block.attend(*self._heads)
        return self._attended.detach().flatten(1)

    def backward(
        self, upstream: Tensor, wanted: Sequence[Sequence[Any]], wants_gains: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of the states, the gains and the projections' tensors. It lets go of what it has used."""
        block, kernels = self.block, self._kernels
        of_gains: list[Tensor | None] = [None] * len(block.gains)
        of_projections: list[list[Tensor | None]] = [[]] * len(self.projections)

        def project(index: int, upstream: Tensor, total: Tensor | None = None) -> Tensor:
            rows, low = self._inputs.pop(index)
            total, of_projections[index] = self.projections[index].backward(rows, low, upstream, wanted[index], total)
            return total

        def norm(index: int, upstream: Tensor, bypass: Tensor | None = None) -> Tensor:
            states, gain = self._before_norm.pop(index), block.gains[index]
            gradient, of_gains[index] = kernels.norm_backward(
                states, gain, block.epsilon, upstream, bypass, wants_gains[index]
            )
            return gradient

        upstream = upstream.contiguous().view(-1, upstream.shape[-1])
        middle = self._picked(upstream)
        gates, values = kernels.gate_backward(*self._gated, block.activation, project(_DOWN, middle.to(block.dtype)))
        self._gated = ()
        middle = norm(_BEFORE_MLP, project(_UP, values, project(_GATE, gates)), middle)
        del gates, values

        attended = project(_OUTPUT, middle.to(block.dtype))
        if block.only is not None:
            attended = attended.new_zeros(len(upstream), attended.shape[1]).index_copy_(0, block.only, attended)
            middle = upstream.index_copy(0, block.only, middle)
        del upstream
        query, key, value = torch.autograd.grad(self._attended, self._heads, attended.view(self._attended.shape))
        query, key = kernels.rotate(query.contiguous(), key.contiguous(), block.cos, block.sin, backward=True)
        if len(block.gains) > _OF_QUERIES:
            query, key = norm(_OF_QUERIES, query), norm(_OF_KEYS, key)
        normed = project(_VALUE, value.flatten(1), project(_KEY, key.flatten(1), project(_QUERY, query.flatten(1))))
        gradient = norm(_BEFORE_ATTENTION, normed, middle).view(self._states.shape)
        return [gradient, *of_gains, *(part for parts in of_projections for part in parts)]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, recomputes: bool, states: Tensor, *_: Tensor | None) -> Tensor:
        run = _Pass(block, states, keeps=not recomputes)
        ctx.save_for_backward(states)
        ctx.wanted = [projection.wanted() for projection in block.projections]
        ctx.kept = None if recomputes else run
        # The casts of LoRA's factors are small enough to keep; those of the large weights are made again.
        both = zip(run.projections, block.projections, strict=True)
        ctx.block = replace(block, projections=[Projection(given.weight, *cast[1:]) for cast, given in both])
        return run.result()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        run = ctx.kept or _Pass(ctx.block, *ctx.saved_tensors, keeps=True)
        del ctx.kept, ctx.block  # the node lives on into the next micro-batch
        return None, None, *run.backward(upstream, ctx.wanted, ctx.needs_input_grad[3:])
