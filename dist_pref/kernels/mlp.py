"""down(activation(gate(rows)) * up(rows)) and its gradients, for one call of a layer."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from dist_pref.kernels.devices import is_hopper
from dist_pref.kernels.elementwise import layer_kernels_for
from dist_pref.kernels.joined import Joined
from dist_pref.kernels.projection import Projection
from dist_pref.kernels.trials import Draw, passes_trial

# Of the rows, and of the three projections' tensors.
Gradients = tuple[Tensor, list[Tensor | None]]


class Mlp:
    """Unless forward `keeps` what lies between the products, backward computes that again."""

    def __init__(self, projections: Sequence[Projection], activation: str, dtype: torch.dtype) -> None:
        self.products = [Joined(parts, dtype) for parts in self._grouped(*projections)]
        self._activation = activation
        self._kept: list[Tensor] = []

    @staticmethod
    def _grouped(gate: Projection, up: Projection, down: Projection) -> list[list[Projection]]:
        return [[gate], [up], [down]]

    def __call__(self, rows: Tensor, *, keeps: bool) -> Tensor:
        return self.products[-1](self._open(rows, keeps))

    def _open(self, rows: Tensor, keeps: bool) -> Tensor:
        gates, values = self.products[0](rows), self.products[1](rows)
        opened = layer_kernels_for(rows.device, rows.dtype).gate(gates, values, self._activation)
        self._kept = [gates, values, opened] if keeps else []
        return opened

    def backward(self, rows: Tensor, upstream: Tensor) -> Gradients:
        gate, up, down = self.products
        if not self._kept:
            self._open(rows, keeps=True)
        opened_grad, of_down = down.rows_gradient(upstream), down.own_gradients(self._kept.pop(), upstream)
        gates, values = layer_kernels_for(rows.device, rows.dtype).gate_backward(
            *self._kept, self._activation, opened_grad
        )
        del opened_grad, self._kept[:]
        rows_grad = up.rows_gradient(values, gate.rows_gradient(gates))
        return rows_grad, gate.own_gradients(rows, gates) + up.own_gradients(rows, values) + of_down


class _MlpOnHopper(Mlp):
    """Gates and values reach memory only if they are kept."""

    @staticmethod
    def _grouped(gate: Projection, up: Projection, down: Projection) -> list[list[Projection]]:
        return [[gate, up], [down]]

    def _gated_product(self, rows: Tensor, both: Tensor | None, upstream: Tensor | None = None) -> Tensor:
        from dist_pref.kernels import gated_product

        joined = self.products[0]
        return gated_product.run(rows, joined.low(rows), joined.projection, self._activation, both, upstream)

    def _open(self, rows: Tensor, keeps: bool) -> Tensor:
        if not keeps:
            return self._gated_product(rows, None)
        both = rows.new_empty(2, rows.shape[0], self.products[0].projection.weight.shape[0] // 2)
        self._kept = [both, self._gated_product(rows, both)]
        return self._kept[-1]

    def backward(self, rows: Tensor, upstream: Tensor) -> Gradients:
        from dist_pref.kernels.triton_layers import joined_gate_backward

        joined, down = self.products
        opened_grad = down.rows_gradient(upstream)
        if self._kept:
            of_down = down.own_gradients(self._kept.pop(), upstream)
            slopes = joined_gate_backward(self._kept.pop(), self._activation, opened_grad)
        else:
            slopes = opened_grad.new_empty(rows.shape[0], 2, opened_grad.shape[1])
            of_down = down.own_gradients(self._gated_product(rows, slopes.transpose(0, 1), opened_grad), upstream)
        del opened_grad
        slopes = slopes.flatten(1)
        return joined.rows_gradient(slopes), joined.own_gradients(rows, slopes) + of_down


def mlp_for(projections: Sequence[Projection], activation: str, dtype: torch.dtype) -> Mlp:
    """Adapters have no say, so that a policy and its reference round alike."""
    gate, up, _ = projections
    is_aligned = not any(size % 8 for size in gate.weight.shape)
    suits = _has_gated_product(gate.weight.device, dtype) and is_aligned and gate.bias is None and up.bias is None
    return (_MlpOnHopper if suits else Mlp)(projections, activation, dtype)


@functools.cache
def _has_gated_product(device: torch.device, dtype: torch.dtype) -> bool:
    def results(kind: type[Mlp], draw: Draw) -> list[Tensor]:
        rows, upstream = draw(2, 150, 128)
        tensors = []
        for has_lora, keeps in ((False, True), (True, False)):
            factors = [(draw(8, 128) / 11, draw(128, 8) / 3) if has_lora else () for _ in range(3)]
            mlp = kind([Projection(draw(128, 128) / 11, None, *pair) for pair in factors], "silu", dtype)
            with torch.no_grad():
                tensors += [mlp(rows, keeps=keeps), mlp.backward(rows, upstream)[0]]
        return tensors

    trials = (functools.partial(results, kind) for kind in (_MlpOnHopper, Mlp))
    return (
        is_hopper(device) and dtype != torch.float32 and passes_trial("Triton's gated matmul", device, dtype, *trials)
    )
