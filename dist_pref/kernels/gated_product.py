"""A gated MLP's first two products and its gate in one Triton kernel, for Hopper. No token count compiles anew.

A tile has the same columns of both products, so the gate, or its gradient, is taken in their float32 accumulator.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dist_pref.kernels.layer_kernels import Pointer, gate_gradients, opening_of
from dist_pref.kernels.projection import Projection
from dist_pref.kernels.triton_kernels import group_size, place_in_groups

ROWS, COLUMNS, DEPTH = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)
# A tile is written in halves, which leaves shared memory for a fourth stage of loads.
HALF = tl.constexpr(64)


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tile.reshape(ROWS, 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _write(Planes: Pointer, plane: tl.constexpr, row: tl.tensor, column: tl.tensor, half: tl.tensor) -> None:
    """All stores have one shape, and so share a buffer. Shared memory has no room for another."""
    Planes.store([plane, row, column], half.to(Planes.dtype).reshape(1, ROWS, HALF))


@triton.jit
def _write_half(
    gates: tl.tensor, values: tl.tensor, Upstream: Pointer, Opened: Pointer, Both: Pointer, row: tl.tensor,
    column: tl.tensor, IS_GELU: tl.constexpr,
) -> None:  # fmt: skip
    if Upstream is not None:
        upstream = Upstream.load([row, column]).to(tl.float32)
    opening = opening_of(gates, IS_GELU)
    _write(Opened, 0, row, column, gates * opening * values)
    if Upstream is not None:
        gates, values = gate_gradients(gates, values, opening, upstream, IS_GELU)
    if Both is not None:
        _write(Both, 0, row, column, gates)
        _write(Both, 1, row, column, values)


@triton.jit(do_not_specialize=["tokens"])
def _gated_tiles(
    Rows: Pointer, Weights: Pointer, Low: Pointer, Ups: Pointer, Upstream: Pointer, Opened: Pointer, Both: Pointer,
    tokens: tl.tensor, STEPS: tl.constexpr, LORA_STEPS: tl.constexpr, TILES: tl.constexpr, GROUP: tl.constexpr,
    IS_GELU: tl.constexpr,
) -> None:  # fmt: skip
    row_blocks = tl.cdiv(tokens, ROWS)
    for index in tl.range(tl.program_id(0), row_blocks * TILES, tl.num_programs(0), flatten=True):
        row_block, tile = place_in_groups(index, row_blocks, TILES, GROUP)
        row, column = row_block * ROWS, tile * COLUMNS
        product = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        # LoRA's product goes on in the same loop. A second `dot` would make the tensor cores wait at every step.
        for step in range(STEPS + LORA_STEPS):
            Left, Right, depth = Rows, Weights, step * DEPTH
            if LORA_STEPS > 0:  # noqa: SIM102  (settled when compiling)
                if step >= STEPS:
                    Left, Right, depth = Low, Ups, (step - STEPS) * DEPTH
            right = Right.load([0, column, depth]).reshape(2 * COLUMNS, DEPTH)
            product = tl.dot(Left.load([row, depth]), right.T, product)
        gates, values = _halves(product)
        gates, values = _halves(gates), _halves(values)
        for half in tl.static_range(2):
            _write_half(gates[half], values[half], Upstream, Opened, Both, row, column + half * HALF, IS_GELU)


@functools.cache
def _programs(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


def run(
    rows: Tensor,  # [tokens, width]
    low: Tensor | None,
    projection: Projection,  # gate and up, joined, with no bias
    activation: str,
    both: Tensor | None = None,  # [2, tokens, inner], with any strides but the last
    upstream: Tensor | None = None,  # [tokens, inner]
) -> Tensor:
    """The gate's output. `both` is filled with gates and values or, given the output's `upstream`, their gradients."""
    (tokens, width), inner = rows.shape, projection.weight.shape[0] // 2
    opened, tiles = rows.new_empty(tokens, inner), -(-inner // COLUMNS.value)
    depths = [-(-size // DEPTH.value) for size in (width, 0 if low is None else low.shape[1])]
    _gated_tiles[(min(-(-tokens // ROWS.value) * tiles, _programs(rows.device)),)](
        _blocks(rows, ROWS.value, DEPTH.value), _paired_blocks(projection.weight),
        _blocks(low, ROWS.value, DEPTH.value), _paired_blocks(projection.up),
        _blocks(upstream, ROWS.value, HALF.value), _blocks(opened[None], 1, ROWS.value, HALF.value),
        _blocks(both, 1, ROWS.value, HALF.value),
        tokens, *depths, tiles, group_size(ROWS.value * width * rows.itemsize),
        activation == "gelu_tanh", num_warps=8, num_stages=4,
    )  # fmt: skip
    return opened


def _blocks(tensor: Tensor | None, *shape: int) -> TensorDescriptor | None:
    return None if tensor is None else TensorDescriptor.from_tensor(tensor, list(shape))


def _paired_blocks(stacked: Tensor | None) -> TensorDescriptor | None:
    if stacked is None:
        return None
    inner, depth = stacked.shape[0] // 2, stacked.shape[1]
    return TensorDescriptor(stacked, [2, inner, depth], [inner * depth, depth, 1], [2, COLUMNS.value, DEPTH.value])
