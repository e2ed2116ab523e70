"""The functions of `torch_impl` in Triton, on the current device.

Each kernel reads its inputs once and rounds once. A new token count compiles nothing.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_pref.kernels.layer.torch_impl import SQUARED_RELU, Angles, ExpertGate, RmsNorm

# A pointer, or None for an input or output that is absent.
Pointer: TypeAlias = tl.tensor

# 0.5 * (1 + tanh(y)) = sigmoid(2y), so GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3).
GELU_LINEAR = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)
_NORM_BLOCK, _NORM_ROUNDS = 2048, 8
_GATE_BLOCK = 2048
_HEAD_BLOCK, _HEAD_ROUNDS = 2048, 16
_SUM_ROWS, _SUM_COLUMNS = tl.constexpr(512), tl.constexpr(16)
_HEADS_AT_ONCE = 8
_NO_NORM: Any = None, None, 1.0  # in place of an `RmsNorm`
_power_of_2 = functools.cache(triton.next_power_of_2)


@triton.jit
def _read(place: Pointer, mask: tl.tensor) -> tl.tensor:
    return tl.load(place, mask, 0.0).to(tl.float32)


@triton.jit
def _inverse_rms(states: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(states * states, 1) / WIDTH + epsilon)[:, None]


@triton.jit
def _norm_scale(Weight: Pointer, column: tl.tensor, WIDTH: tl.constexpr, OFFSET: tl.constexpr) -> tl.tensor:
    scale = tl.zeros(column.shape, tl.float32) if Weight is None else _read(Weight + column, column < WIDTH)
    if OFFSET != 0:
        scale += OFFSET
    return scale


@triton.jit
def _norm_gradients(
    states: tl.tensor, scale: tl.tensor, upstream: tl.tensor, is_row: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the states' gradient, and each row's share of the weight's gradient."""
    scaled = upstream * scale
    overlap = tl.sum(scaled * states, 1)[:, None] / WIDTH
    inverse = tl.where(is_row, _inverse_rms(states, epsilon, WIDTH), 0.0)
    normed = states * inverse
    return inverse * (scaled - normed * (overlap * inverse)), upstream * normed


@triton.jit(do_not_specialize=["rows"])
def _norm_forward_kernel(
    States: Pointer, Total: Pointer, Output: Pointer, Weight: Pointer, epsilon: tl.tensor, OFFSET: tl.constexpr,
    Branch: Pointer, BranchWeight: Pointer, branch_epsilon: tl.tensor, BRANCH_OFFSET: tl.constexpr, rows: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    states = _read(States + place, mask)
    if Branch is not None:
        branch = _read(Branch + place, mask)
        if branch_epsilon is not None:
            scale = _norm_scale(BranchWeight, column, WIDTH, BRANCH_OFFSET)
            branch *= _inverse_rms(branch, branch_epsilon, WIDTH) * scale
        total = (states + branch).to(Total.dtype.element_ty)
        tl.store(Total + place, total, mask)
        states = total.to(tl.float32)
    if Output is not None:
        normed = states * _inverse_rms(states, epsilon, WIDTH)
        tl.store(Output + place, normed * _norm_scale(Weight, column, WIDTH, OFFSET), mask)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    States: Pointer, Weight: Pointer, Upstream: Pointer, ResidualGrad: Pointer, StatesGrad: Pointer,
    WeightGradParts: Pointer, rows: tl.tensor, epsilon: tl.tensor, OFFSET: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program writes a partial sum of the weight's gradient, so that the total does not depend on timing."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    weight = _norm_scale(Weight, column, WIDTH, OFFSET)
    weight_grad_part = tl.zeros((ROWS, COLUMNS), tl.float32)
    for round in range(ROUNDS):
        row = (program * ROUNDS + round) * ROWS + tl.arange(0, ROWS)[:, None]
        place, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
        states, upstream = _read(States + place, mask), _read(Upstream + place, mask)
        if ResidualGrad is not None:  # read with the others, so that the program waits for memory only once
            residual_grad = tl.load(ResidualGrad + place, mask, 0.0)
        gradient, shares = _norm_gradients(states, weight, upstream, row < rows, epsilon, WIDTH)
        if ResidualGrad is not None:
            gradient += residual_grad.to(tl.float32)
        tl.store(StatesGrad + place, gradient, mask)
        weight_grad_part += shares
    if WeightGradParts is not None:
        tl.store(WeightGradParts + program * WIDTH + column, tl.sum(weight_grad_part, 0)[None, :], column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _sum_rows_kernel(Parts: Pointer, Total: Pointer, rows: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.program_id(0) * _SUM_COLUMNS + tl.arange(0, _SUM_COLUMNS)
    total = tl.zeros((_SUM_ROWS, _SUM_COLUMNS), tl.float32)
    for first in range(0, rows, _SUM_ROWS):
        row = first + tl.arange(0, _SUM_ROWS).to(tl.int64)[:, None]
        total += _read(Parts + row * WIDTH + column[None, :], (row < rows) & (column < WIDTH)[None, :])
    tl.store(Total + column, tl.sum(total, 0), column < WIDTH)


@triton.jit
def gate_sigmoid(gates: tl.tensor, IS_GELU: tl.constexpr) -> tl.tensor:
    """SiLU and GELU are both `gates` times this sigmoid."""
    return tl.sigmoid(gates * (GELU_LINEAR + GELU_CUBIC * gates * gates) if IS_GELU else gates)


@triton.jit
def gate_gradients(
    gates: tl.tensor, values: tl.tensor, sigmoid: tl.tensor, upstream: tl.tensor, IS_GELU: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    scaled = gates * (1 - sigmoid)
    if IS_GELU:
        scaled *= GELU_LINEAR + 3 * GELU_CUBIC * gates * gates
    return upstream * sigmoid * values * (1 + scaled), upstream * sigmoid * gates


@triton.jit
def _row_block(WIDTH: tl.constexpr, STRIDE: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    column = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    return (tl.program_id(0) // BLOCKS).to(tl.int64) * STRIDE + column, column < WIDTH


@triton.jit
def _gate_forward_kernel(
    Gates: Pointer, Values: Pointer, Output: Pointer, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, IS_GELU: tl.constexpr
) -> None:
    place, mask = _row_block(WIDTH, WIDTH, COLUMNS)
    gates = _read(Gates + place, mask)
    tl.store(Output + place, gates * gate_sigmoid(gates, IS_GELU) * _read(Values + place, mask), mask)


@triton.jit
def _gate_backward_kernel(
    Gates: Pointer, Values: Pointer, Upstream: Pointer, GatesGrad: Pointer, ValuesGrad: Pointer, WIDTH: tl.constexpr,
    GRAD_STRIDE: tl.constexpr, COLUMNS: tl.constexpr, IS_GELU: tl.constexpr,
) -> None:  # fmt: skip
    place, mask = _row_block(WIDTH, WIDTH, COLUMNS)
    gates, values, upstream = _read(Gates + place, mask), _read(Values + place, mask), _read(Upstream + place, mask)
    gates_grad, values_grad = gate_gradients(gates, values, gate_sigmoid(gates, IS_GELU), upstream, IS_GELU)
    place, mask = _row_block(WIDTH, GRAD_STRIDE, COLUMNS)
    tl.store(GatesGrad + place, gates_grad, mask)
    tl.store(ValuesGrad + place, values_grad, mask)


@triton.jit
def _read_pair(
    Row: Pointer, start: tl.tensor, INNER: tl.constexpr, COLUMNS: tl.constexpr, IS_INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if IS_INTERLEAVED:
        place = 2 * start + tl.arange(0, 2 * COLUMNS)
        gates, values = _read(Row + place, place < 2 * INNER).reshape(COLUMNS, 2).split()
    else:
        column = start + tl.arange(0, COLUMNS)
        gates, values = _read(Row + column, column < INNER), _read(Row + INNER + column, column < INNER)
    return gates, values


@triton.jit
def _expert_gate_kernel(
    Both: Pointer, Weights: Pointer, Bias: Pointer, Experts: Pointer, Upstream: Pointer, Output: Pointer,
    WeightsGrad: Pointer, INNER: tl.constexpr, COLUMNS: tl.constexpr, IS_GELU: tl.constexpr, LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> None:  # fmt: skip
    """One program per row. If `Upstream` is given, this is the backward, and `Output` is the gradient of `Both`."""
    IS_CLAMPED: tl.constexpr = LIMIT is not None
    row = tl.program_id(0).to(tl.int64)
    weight, weight_grad = tl.load(Weights + row).to(tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, INNER, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        gates, values = _read_pair(Both + row * (2 * INNER), start, INNER, COLUMNS, IS_CLAMPED)
        if Bias is not None:
            biases = _read_pair(Bias + tl.load(Experts + row) * (2 * INNER), start, INNER, COLUMNS, IS_CLAMPED)
            gates, values = gates + biases[0], values + biases[1]
        if IS_CLAMPED:
            # Unlike `minimum` and `maximum`, `where` keeps a NaN.
            is_gate_cut, is_value_cut = gates > LIMIT, tl.abs(values) > LIMIT
            gates = tl.where(is_gate_cut, LIMIT, gates)
            values = tl.where(is_value_cut, tl.where(values > 0, LIMIT, -LIMIT), values) + 1
        sigmoid = gate_sigmoid(ALPHA * gates, IS_GELU)
        if Upstream is None:
            tl.store(Output + row * INNER + column, gates * sigmoid * values * weight, column < INNER)
        else:
            upstream = _read(Upstream + row * INNER + column, column < INNER)
            weight_grad += upstream * gates * sigmoid * values
            gates_grad, values_grad = gate_gradients(ALPHA * gates, values, sigmoid, upstream * weight, IS_GELU)
            if IS_CLAMPED:
                pairs = tl.join(
                    tl.where(is_gate_cut, 0.0, gates_grad), tl.where(is_value_cut, 0.0, values_grad / ALPHA)
                )
                place = 2 * start + tl.arange(0, 2 * COLUMNS)
                tl.store(Output + row * (2 * INNER) + place, pairs.reshape(2 * COLUMNS), place < 2 * INNER)
            else:
                tl.store(Output + row * (2 * INNER) + column, gates_grad, column < INNER)
                tl.store(Output + row * (2 * INNER) + INNER + column, values_grad, column < INNER)
    if Upstream is not None:
        tl.store(WeightsGrad + row, tl.sum(weight_grad, 0))


@triton.jit
def _squared_relu_kernel(
    Rows: Pointer, Weights: Pointer, Upstream: Pointer, Output: Pointer, WeightsGrad: Pointer, INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program per row, which may have a weight. If `Upstream` is given, `Output` is the gradient of `Rows`."""
    row = tl.program_id(0).to(tl.int64)
    weight_grad = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, INNER, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        place, mask = row * INNER + column, column < INNER
        values = _read(Rows + place, mask)
        positive = tl.where(values < 0, 0.0, values)  # unlike `maximum`, this keeps a NaN
        if Upstream is None:
            result = positive * positive
        else:
            halved = positive * _read(Upstream + place, mask)
            weight_grad += halved * positive
            result = 2 * halved
        if Weights is not None:
            result *= tl.load(Weights + row).to(tl.float32)
        tl.store(Output + place, result, mask)
    if WeightsGrad is not None:
        tl.store(WeightsGrad + row, tl.sum(weight_grad, 0))


@triton.jit
def _routes_kernel(
    ByToken: Pointer, ByRoute: Pointer, Places: Pointer, K: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:  # fmt: skip
    """Copies a token's row to its K routes or, with `SUMS`, adds those routes up. Either way each row is moved once."""
    place, mask = _row_block(WIDTH, WIDTH, COLUMNS)
    token = (tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)).to(tl.int64)
    row = tl.zeros((COLUMNS,), tl.float32) if SUMS else _read(ByToken + place, mask)
    for choice in tl.static_range(K):
        Route = ByRoute + place + (tl.load(Places + token * K + choice) - token) * WIDTH
        if SUMS:
            row += _read(Route, mask)
        else:
            tl.store(Route, row, mask)
    if SUMS:
        tl.store(ByToken + place, row, mask)


@triton.jit
def _partners(column: tl.tensor, HALF: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The column that RoPE mixes with each column. The hints tell the compiler that partners are contiguous."""
    partner = tl.where(column < HALF, column + HALF, column - HALF)
    return tl.max_contiguous(tl.multiple_of(partner, [1, RUN]), [1, RUN])


@triton.jit
def _head_places(
    row: tl.tensor, HEADS: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr
) -> tl.tensor:
    return (row // HEADS).to(tl.int64) * TOKEN_STRIDE + row % HEADS * HEAD_STRIDE


@triton.jit(do_not_specialize=["rows"])
def _norm_rotate_kernel(
    Heads: Pointer, Weight: Pointer, Cos: Pointer, Sin: Pointer, Output: Pointer, rows: tl.tensor, epsilon: tl.tensor,
    OFFSET: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    HALF: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token. RoPE turns its first 2 * HALF columns."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    Heads, mask = Heads + _head_places(row, HEADS, TOKEN_STRIDE, HEAD_STRIDE), (row < rows) & (column < DIM)
    states = _read(Heads + column, mask)
    result = states * _norm_scale(Weight, column, DIM, OFFSET)
    if Cos is not None:
        partner, is_turned = _partners(column, HALF, RUN), (row < rows) & (column < 2 * HALF)
        angles = _head_places(row, HEADS, 2 * HALF, 0) + column
        other = _read(Heads + partner, is_turned) * _norm_scale(Weight, partner, DIM, OFFSET)
        result *= tl.load(Cos + angles, is_turned, 1.0).to(tl.float32)
        result += tl.where(column < HALF, -other, other) * _read(Sin + angles, is_turned)
    if epsilon is not None:
        result *= _inverse_rms(states, epsilon, DIM)
    tl.store(Output + row.to(tl.int64) * DIM + column, result, mask)


@triton.jit(do_not_specialize=["rows"])
def _norm_rotate_backward_kernel(
    Heads: Pointer, Weight: Pointer, Cos: Pointer, Sin: Pointer, Upstream: Pointer, HeadsGrad: Pointer,
    WeightGradParts: Pointer, rows: tl.tensor, epsilon: tl.tensor, OFFSET: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, HALF: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    scale, weight_grad_part = _norm_scale(Weight, column, DIM, OFFSET), tl.zeros((ROWS, COLUMNS), tl.float32)
    for round in range(ROUNDS):
        row = (tl.program_id(0) * ROUNDS + round) * ROWS + tl.arange(0, ROWS)[:, None]
        place, mask = _head_places(row, HEADS, TOKEN_STRIDE, HEAD_STRIDE) + column, (row < rows) & (column < DIM)
        Rows = Upstream + row.to(tl.int64) * DIM
        gradient = _read(Rows + column, mask)
        if epsilon is not None:
            states = _read(Heads + place, mask)
        if Cos is not None:
            partner, is_turned = _partners(column, HALF, RUN), (row < rows) & (column < 2 * HALF)
            angles = _head_places(row, HEADS, 2 * HALF, 0)
            other = _read(Rows + partner, is_turned) * _read(Sin + angles + partner, is_turned)
            gradient *= tl.load(Cos + angles + column, is_turned, 1.0).to(tl.float32)
            gradient += tl.where(column < HALF, other, -other)
        if epsilon is not None:
            gradient, shares = _norm_gradients(states, scale, gradient, row < rows, epsilon, DIM)
            weight_grad_part += shares
        tl.store(HeadsGrad + place, gradient, mask)
    if WeightGradParts is not None:
        Part = WeightGradParts + tl.program_id(0).to(tl.int64) * DIM
        tl.store(Part + column, tl.sum(weight_grad_part, 0)[None, :], column < DIM)


@triton.jit
def _move_heads(
    Whole: Pointer, Part: Pointer, Cos: Pointer, Sin: Pointer, HEADS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Applies RoPE to one token's heads, or just copies the heads if there are no angles."""
    Part += tl.program_id(0).to(tl.int64) * (2 * HALF * HEADS)
    States, Output = Part if BACKWARD else Whole, Whole if BACKWARD else Part
    column = tl.arange(0, COLUMNS)[None, :]
    is_column = column < HALF
    if Cos is not None:
        first_cos, second_cos = _read(Cos + column, is_column), _read(Cos + HALF + column, is_column)
        first_sin, second_sin = _read(Sin + column, is_column), _read(Sin + HALF + column, is_column)
        if BACKWARD:
            first_sin, second_sin = -second_sin, -first_sin
    for start in tl.static_range(0, HEADS, ROWS):
        head = start + tl.arange(0, ROWS)[:, None]
        place, mask = head * (2 * HALF) + column, (head < HEADS) & is_column
        first, second = _read(States + place, mask), _read(States + place + HALF, mask)
        if Cos is not None:
            first, second = first * first_cos - second * first_sin, second * second_cos + first * second_sin
        tl.store(Output + place, first, mask)
        tl.store(Output + place + HALF, second, mask)


@triton.jit
def _rotate_stacked_kernel(
    Whole: Pointer, Query: Pointer, Key: Pointer, Value: Pointer, Cos: Pointer, Sin: Pointer, QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Forward takes a token's queries, keys and values out of `Whole`. Backward writes their gradients into it."""
    start = tl.program_id(0).to(tl.int64) * (2 * HALF)
    Cos, Sin, Queries = Cos + start, Sin + start, Whole + start * (QUERY_HEADS + 2 * KEY_HEADS)
    Keys, Values = Queries + 2 * HALF * QUERY_HEADS, Queries + 2 * HALF * (QUERY_HEADS + KEY_HEADS)
    _move_heads(Queries, Query, Cos, Sin, QUERY_HEADS, HALF, ROWS, COLUMNS, BACKWARD)
    _move_heads(Keys, Key, Cos, Sin, KEY_HEADS, HALF, ROWS, COLUMNS, BACKWARD)
    _move_heads(Values, Value, None, None, KEY_HEADS, HALF, ROWS, COLUMNS, BACKWARD)


@functools.cache
def _norm_tiling(width: int) -> tuple[int, int, int]:
    """A program's rows, columns and warps."""
    columns = _power_of_2(width)
    return max(1, _NORM_BLOCK // columns), columns, min(max(4, columns // 512), 16)


def norm(
    states: Tensor, rms: RmsNorm, dtype: torch.dtype, branch: Tensor | None = None, of_branch: RmsNorm | None = None
) -> tuple[Tensor, Tensor]:
    total, output = states if branch is None else torch.empty_like(states), torch.empty_like(states, dtype=dtype)
    _launch_norm(states, total, output, *rms, branch, *of_branch or _NO_NORM)
    return total, output


def add_normed(states: Tensor, branch: Tensor, of_branch: RmsNorm) -> Tensor:
    _launch_norm(states, total := torch.empty_like(states), None, *_NO_NORM, branch, *of_branch)
    return total


def _launch_norm(states: Tensor, *others: Any) -> None:
    width = states.shape[-1]
    rows, (together, columns, warps) = states.numel() // width, _norm_tiling(width)
    _norm_forward_kernel[(-(-rows // together),)](
        states, *others, rows, width, together, columns, num_warps=warps, enable_fp_fusion=True
    )


def norm_backward(
    states: Tensor, rms: RmsNorm, upstream: Tensor, residual_grad: Tensor | None, wants_weight: bool
) -> tuple[Tensor, Tensor | None]:
    width, rounds = states.shape[-1], _NORM_ROUNDS if wants_weight else 1
    rows, (together, columns, warps) = states.numel() // width, _norm_tiling(width)
    programs, gradient = -(-rows // (together * rounds)), torch.empty_like(states)
    parts = states.new_empty(programs, width, dtype=torch.float32) if wants_weight else None
    _norm_backward_kernel[(programs,)](
        states, rms.weight, upstream, residual_grad, gradient, parts, rows, rms.epsilon, rms.offset, width, together,
        columns, rounds, num_warps=warps, enable_fp_fusion=True,
    )  # fmt: skip
    return gradient, _weight_gradient(parts, rms.weight)


def _weight_gradient(parts: Tensor | None, weight: Tensor | None) -> Tensor | None:
    """Sums the programs' parts. torch's sum is several times slower on these shapes, and needs a separate cast."""
    if parts is None or weight is None:
        return None
    (rows, width), total = parts.shape, torch.empty_like(weight)
    _sum_rows_kernel[(-(-width // _SUM_COLUMNS.value),)](parts, total, rows, width, num_warps=8, enable_fp_fusion=True)
    return total


def _gate_grid(gates: Tensor) -> tuple[int]:
    width = gates.shape[-1]
    return (gates.numel() // width * -(-width // _GATE_BLOCK),)


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    output, is_gelu = torch.empty_like(gates), activation == "gelu_tanh"
    _gate_forward_kernel[_gate_grid(gates)](
        gates, values, output, gates.shape[-1], _GATE_BLOCK, is_gelu, enable_fp_fusion=True
    )
    return output


def gate_backward(gates: Tensor, values: Tensor, activation: str, upstream: Tensor) -> tuple[Tensor, Tensor]:
    gradients = torch.empty_like(gates), torch.empty_like(values)
    _gate_backward(gates, values, activation, upstream, gradients, gates.shape[-1])
    return gradients


def stacked_gate_backward(both: Tensor, activation: str, upstream: Tensor) -> Tensor:
    """Takes gates and values as [2, tokens, inner], and returns their gradients as [tokens, 2, inner]."""
    gates, values = both.unbind()
    gradients = gates.new_empty(gates.shape[0], 2, gates.shape[1])
    _gate_backward(gates, values, activation, upstream, gradients.unbind(1), 2 * gates.shape[1])
    return gradients


def _gate_backward(
    gates: Tensor, values: Tensor, activation: str, upstream: Tensor, gradients: Sequence[Tensor], stride: int
) -> None:
    _gate_backward_kernel[_gate_grid(gates)](
        gates,
        values,
        upstream,
        *gradients,
        gates.shape[-1],
        stride,
        _GATE_BLOCK,
        activation == "gelu_tanh",
        enable_fp_fusion=True,
    )


def squared_relu(rows: Tensor) -> Tensor:
    return _launch_squared_relu(rows, None, None, None)


def squared_relu_backward(rows: Tensor, upstream: Tensor) -> Tensor:
    return _launch_squared_relu(rows, None, upstream, None)


def _launch_squared_relu(
    rows: Tensor, weights: Tensor | None, upstream: Tensor | None, weights_grad: Tensor | None
) -> Tensor:
    output, inner = torch.empty_like(rows), rows.shape[1]
    _squared_relu_kernel[(len(rows),)](
        rows, weights, upstream, output, weights_grad, inner, min(_power_of_2(inner), _GATE_BLOCK),
        enable_fp_fusion=True,
    )  # fmt: skip
    return output


def copy_to_routes(by_token: Tensor, places: Tensor) -> Tensor:
    by_route = by_token.new_empty(places.numel(), by_token.shape[1])
    _launch_routes(by_token, by_route, places, sums=False)
    return by_route


def sum_by_token(by_route: Tensor, places: Tensor) -> Tensor:
    by_token = by_route.new_empty(len(places), by_route.shape[1])
    _launch_routes(by_token, by_route, places, sums=True)
    return by_token


def _launch_routes(by_token: Tensor, by_route: Tensor, places: Tensor, *, sums: bool) -> None:
    constants = places.shape[1], by_token.shape[1], _GATE_BLOCK, sums
    _routes_kernel[_gate_grid(by_token)](by_token, by_route, places, *constants, enable_fp_fusion=True)


def expert_gate(both: Tensor, weights: Tensor, bias: Tensor | None, experts: Tensor, form: ExpertGate) -> Tensor:
    if form.activation == SQUARED_RELU:
        return _launch_squared_relu(both, weights, None, None)
    output = both.new_empty(both.shape[0], both.shape[1] // 2)
    _launch_expert_gate(form, both, weights, bias, experts, None, output, None)
    return output


def expert_gate_backward(
    both: Tensor, weights: Tensor, bias: Tensor | None, experts: Tensor, form: ExpertGate, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    weights_grad = torch.empty_like(weights)
    if form.activation == SQUARED_RELU:
        return _launch_squared_relu(both, weights, upstream, weights_grad), weights_grad
    gradients = torch.empty_like(both), weights_grad
    _launch_expert_gate(form, both, weights, bias, experts, upstream, *gradients)
    return gradients


def _launch_expert_gate(form: ExpertGate, both: Tensor, *others: Tensor | None) -> None:
    inner, is_gelu = both.shape[1] // 2, form.activation == "gelu_tanh"
    columns = min(_power_of_2(inner), _GATE_BLOCK // 2)
    _expert_gate_kernel[(len(both),)](
        both, *others, inner, columns, is_gelu, form.limit, form.alpha, enable_fp_fusion=True
    )


@functools.cache
def _head_constants(heads: int, dim: int, strides: tuple[int, ...], turned: int) -> tuple[int, ...]:
    columns = _power_of_2(dim)
    return heads, dim, *strides[:2], turned // 2, math.gcd(turned // 2, 8), max(1, _HEAD_BLOCK // columns), columns


def norm_rotate(heads: Tensor, rms: RmsNorm | None, angles: Angles | None) -> Tensor:
    (tokens, count, dim), (weight, epsilon, offset), (cos, sin) = heads.shape, rms or _NO_NORM, angles or (None, None)
    constants = _head_constants(count, dim, heads.stride(), 0 if cos is None else cos.shape[1])
    output = heads.new_empty(heads.shape)
    _norm_rotate_kernel[(-(-tokens * count // constants[-2]),)](
        heads,
        weight,
        cos,
        sin,
        output,
        tokens * count,
        epsilon,
        offset,
        *constants,
        num_warps=_norm_tiling(dim)[2],
        enable_fp_fusion=True,
    )
    return output


def norm_rotate_backward(
    heads: Tensor | None, rms: RmsNorm | None, angles: Angles | None, upstream: Tensor, into: Tensor, wants_weight: bool
) -> Tensor | None:
    (tokens, count, dim), (weight, epsilon, offset), (cos, sin) = into.shape, rms or _NO_NORM, angles or (None, None)
    constants = _head_constants(count, dim, into.stride(), 0 if cos is None else cos.shape[1])
    rounds = _HEAD_ROUNDS if wants_weight else 1
    programs = -(-tokens * count // (constants[-2] * rounds))
    parts = into.new_empty(programs, dim, dtype=torch.float32) if wants_weight else None
    _norm_rotate_backward_kernel[(programs,)](
        heads, weight, cos, sin, upstream, into, parts, tokens * count, epsilon, offset, *constants, rounds,
        num_warps=_norm_tiling(dim)[2], enable_fp_fusion=True,
    )  # fmt: skip
    return _weight_gradient(parts, weight)


def split_rotated(whole: Tensor, key_heads: int, cos: Tensor, sin: Tensor) -> list[Tensor]:
    tokens, head_dim = cos.shape
    counts = whole.shape[1] // head_dim - 2 * key_heads, key_heads, key_heads
    parts = [whole.new_empty(tokens, heads, head_dim) for heads in counts]
    _rotate_stacked(whole, parts, cos, sin, backward=False)
    return parts


def split_rotated_backward(gradients: Sequence[Tensor], cos: Tensor, sin: Tensor) -> Tensor:
    query, key, _ = gradients
    whole = query.new_empty(query.shape[0], (query.shape[1] + 2 * key.shape[1]) * query.shape[2])
    _rotate_stacked(whole, gradients, cos, sin, backward=True)
    return whole


def _rotate_stacked(whole: Tensor, parts: Sequence[Tensor], cos: Tensor, sin: Tensor, *, backward: bool) -> None:
    tokens, heads, head_dim = parts[0].shape
    _rotate_stacked_kernel[(tokens,)](
        whole, *parts, cos, sin, heads, parts[1].shape[1], head_dim // 2, _HEADS_AT_ONCE, _power_of_2(head_dim // 2),
        backward, num_warps=2, enable_fp_fusion=True,
    )  # fmt: skip
