"""The ops of attention between its projections: making the heads, and attending."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dist_pref.kernels.layer.ops import Norm, Op, Tape

# Among a tape's outputs: what a later layer reuses.
KEY, VALUE = "key", "value"


class Attention(Protocol):
    """On queries, keys and values shaped [tokens, heads, head_dim], and any sinks."""

    def forward(self, *heads: Tensor, keeps: bool) -> tuple[Tensor, ...]:
        """The output and then, if it `keeps` them, the other tensors that backward needs."""

    def backward(self, saved: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        """The gradients of forward's arguments, contiguous."""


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


class HeadForm(NamedTuple):
    """What lies in the output of attention's stacked projection: queries, keys and values, in that order."""

    heads: int
    key_heads: int
    head_dim: int
    has_gate: bool = False  # each head's query is followed by the gates of its output
    key_is_value: bool = False  # one projection serves for both, before their norms
    shares: bool = False  # a later layer reuses K and V


class PlainHeads(Op):
    """[Q, K, V] from one kernel, for heads that have no norm and are rotated whole."""

    def __init__(self, tape: Tape, key_heads: int, cos: Tensor, sin: Tensor) -> None:
        self._kernels, self._key_heads, self._angles = tape.kernels, key_heads, (cos, sin)

    def forward(self, rows: Tensor) -> list[Tensor]:
        return self._kernels.split_rotated(rows, self._key_heads, *self._angles)

    def backward(self, upstream: Sequence[Tensor]) -> Tensor:
        return self._kernels.split_rotated_backward(upstream, *self._angles)


class Heads(Op):
    """[Q, K, V], and then any gates. A norm is over each head, or over all of them if its weight is that wide."""

    def __init__(self, tape: Tape, form: HeadForm, norms: Sequence[Norm | None], cos: Tensor, sin: Tensor) -> None:
        self._tape, self._form, self._norms, self._angles = tape, form, norms, (cos, sin)

    def forward(self, rows: Tensor) -> list[Tensor]:
        form, heads = self._form, rows.unflatten(1, (-1, self._form.head_dim))
        query, key, value = heads.tensor_split([form.heads * (1 + form.has_gate) + n for n in (0, form.key_heads)], 1)
        query, *gates = query.unflatten(1, (form.heads, -1)).unbind(2)
        parts = zip(self._norms, (query, key, key if form.key_is_value else value), strict=True)
        query, key, value = (self._normed(norm, part.contiguous()) for norm, part in parts)
        query, key = self._tape.kernels.rotate(query, key, *self._angles)
        if form.shares:
            self._tape.outputs |= {KEY: key, VALUE: value}
        return [query, key, value, *(gate.flatten(1) for gate in gates)]

    def backward(self, upstream: Sequence[Tensor]) -> Tensor:
        form, tape, (query, key, value, *gates) = self._form, self._tape, upstream
        if form.shares:
            key, value = key + tape.output_grads[KEY], value + tape.output_grads[VALUE]
        query, key = tape.kernels.rotate(query, key.contiguous(), *self._angles, backward=True)
        parts = zip(self._norms[::-1], (value, key, query), strict=True)
        value, key, query = (self._normed(norm, part, backward=True) for norm, part in parts)
        if form.has_gate:
            query = torch.stack([query, gates[0].view(query.shape)], 2).flatten(1, 2)
        return torch.cat([query, key + value] if form.key_is_value else [query, key, value], 1).flatten(1)

    @staticmethod
    def _normed(norm: Norm | None, heads: Tensor, *, backward: bool = False) -> Tensor:
        if norm is None:
            return heads
        width = heads.shape[2] if norm.rms.weight is None else len(norm.rms.weight)
        return (norm.backward if backward else norm.forward)(heads.reshape(-1, width)).view(heads.shape)


class ReusedHeads(Op):
    """[Q, K, V] from a projection of queries alone, with the K and V of an earlier layer."""

    def __init__(self, tape: Tape, norm: Norm, reused: Sequence[Tensor], cos: Tensor, sin: Tensor) -> None:
        self._tape, self._norm, self._reused, self._angles = tape, norm, reused, (cos, sin)
        tape.watch(reused)

    def forward(self, rows: Tensor) -> list[Tensor]:
        query = self._norm.forward(rows.unflatten(1, (-1, self._reused[0].shape[2])))
        return [self._rotated(query), *(states.to(query.dtype).contiguous() for states in self._reused)]

    def backward(self, upstream: Sequence[Tensor]) -> Tensor:
        self._tape.add_gradients(self._reused, upstream[1:])
        return self._norm.backward(self._rotated(upstream[0], backward=True)).flatten(1)

    def _rotated(self, query: Tensor, *, backward: bool = False) -> Tensor:
        return self._tape.kernels.rotate(query, query[:, :0], *self._angles, backward=backward)[0]


class Attend(Op):
    """From [Q, K, V], the output as [tokens, heads * head_dim]. With gates after them, [output, gates]."""

    def __init__(self, tape: Tape, attention: Attention, sinks: Sequence[Tensor] = ()) -> None:
        self._tape, self._attention, self._sinks = tape, attention, sinks
        tape.watch(sinks)

    def forward(self, rows: Sequence[Tensor]) -> Tensor | list[Tensor]:
        saved = self._tape.keep(self._attention.forward(*rows[:3], *self._sinks, keeps=self._tape.keeps))
        return [saved[0].flatten(1), rows[3]] if len(rows) > 3 else saved[0].flatten(1)

    def backward(self, upstream: Tensor | Sequence[Tensor]) -> list[Tensor]:
        saved, (output, *gates) = self._tape.kept.pop(), [upstream] if isinstance(upstream, Tensor) else upstream
        gradients = self._attention.backward(saved, output.view(saved[0].shape))
        self._tape.add_gradients(self._sinks, gradients[3:])
        return [*gradients[:3], *gates]
