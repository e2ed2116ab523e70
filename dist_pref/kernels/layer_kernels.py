"""Triton kernels for the elementwise parts of a decoder layer. Each reads its inputs once, and rounds once."""

from typing import TypeAlias

import triton
import triton.language as tl

# A pointer, or None for what is not wanted.
Pointer: TypeAlias = tl.tensor

# 0.5 * (1 + tanh(y)) = sigmoid(2y), so GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3).
GELU_LINEAR = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)


@triton.jit
def _read(place: Pointer, mask: tl.tensor) -> tl.tensor:
    return tl.load(place, mask, 0.0).to(tl.float32)


@triton.jit
def _inverse_rms(states: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(states * states, 1) / WIDTH + epsilon)[:, None]


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    States: Pointer, Branch: Pointer, Total: Pointer, Gain: Pointer, Output: Pointer, rows: tl.tensor,
    epsilon: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    states = _read(States + place, mask)
    if Branch is not None:
        total = (states + _read(Branch + place, mask)).to(Total.dtype.element_ty)
        tl.store(Total + place, total, mask)
        states = total.to(tl.float32)
    tl.store(Output + place, states * _inverse_rms(states, epsilon, WIDTH) * _read(Gain + column, column < WIDTH), mask)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    States: Pointer, Gain: Pointer, Upstream: Pointer, Bypass: Pointer, StatesGrad: Pointer, GainParts: Pointer,
    rows: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program leaves its rows' part of the gain's gradient, so that the sum has a fixed order."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    gain = _read(Gain + column, column < WIDTH)
    gain_part = tl.zeros((ROWS, COLUMNS), tl.float32)
    for round in range(ROUNDS):
        row = (program * ROUNDS + round) * ROWS + tl.arange(0, ROWS)[:, None]
        place, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
        states, upstream = _read(States + place, mask), _read(Upstream + place, mask)
        inverse = tl.where(row < rows, _inverse_rms(states, epsilon, WIDTH), 0.0)
        normed, slope = states * inverse, upstream * gain
        gradient = inverse * (slope - normed * (tl.sum(slope * normed, 1) / WIDTH)[:, None])
        if Bypass is not None:
            gradient += _read(Bypass + place, mask)
        tl.store(StatesGrad + place, gradient, mask)
        gain_part += upstream * normed
    if GainParts is not None:
        tl.store(GainParts + program * WIDTH + column, tl.sum(gain_part, 0)[None, :], column < WIDTH)


@triton.jit
def opening_of(gates: tl.tensor, IS_GELU: tl.constexpr) -> tl.tensor:
    """Both activations are x times this."""
    return tl.sigmoid(gates * (GELU_LINEAR + GELU_CUBIC * gates * gates) if IS_GELU else gates)


@triton.jit
def gate_gradients(
    gates: tl.tensor, values: tl.tensor, opening: tl.tensor, upstream: tl.tensor, IS_GELU: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    slope = gates * (1 - opening)
    if IS_GELU:
        slope *= GELU_LINEAR + 3 * GELU_CUBIC * gates * gates
    return upstream * opening * values * (1 + slope), upstream * opening * gates


@triton.jit
def _row_block(WIDTH: tl.constexpr, STRIDE: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    column = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    return (tl.program_id(0) // BLOCKS).to(tl.int64) * STRIDE + column, column < WIDTH


@triton.jit
def gate_forward(
    Gates: Pointer, Values: Pointer, Output: Pointer, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, IS_GELU: tl.constexpr
) -> None:
    place, mask = _row_block(WIDTH, WIDTH, COLUMNS)
    gates = _read(Gates + place, mask)
    tl.store(Output + place, gates * opening_of(gates, IS_GELU) * _read(Values + place, mask), mask)


@triton.jit
def gate_backward(
    Gates: Pointer, Values: Pointer, Upstream: Pointer, GatesGrad: Pointer, ValuesGrad: Pointer, WIDTH: tl.constexpr,
    GRAD_STRIDE: tl.constexpr, COLUMNS: tl.constexpr, IS_GELU: tl.constexpr,
) -> None:  # fmt: skip
    place, mask = _row_block(WIDTH, WIDTH, COLUMNS)
    gates, values, upstream = _read(Gates + place, mask), _read(Values + place, mask), _read(Upstream + place, mask)
    gates_grad, values_grad = gate_gradients(gates, values, opening_of(gates, IS_GELU), upstream, IS_GELU)
    place, mask = _row_block(WIDTH, GRAD_STRIDE, COLUMNS)
    tl.store(GatesGrad + place, gates_grad, mask)
    tl.store(ValuesGrad + place, values_grad, mask)


@triton.jit
def _turn_heads(
    States: Pointer, Output: Pointer, Cos: Pointer, Sin: Pointer, HEADS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Of one token. Without angles, it copies them."""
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


@triton.jit(do_not_specialize=["positions"])
def rotate(
    Query: Pointer, Key: Pointer, TurnedQuery: Pointer, TurnedKey: Pointer, Cos: Pointer, Sin: Pointer,
    positions: tl.tensor, QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """A program a token. The rows of a batch may share their `positions` angles."""
    angles = (tl.program_id(0) % positions).to(tl.int64) * (2 * HALF)
    Cos, Sin, start = Cos + angles, Sin + angles, tl.program_id(0).to(tl.int64) * (2 * HALF)
    query, key = start * QUERY_HEADS, start * KEY_HEADS
    _turn_heads(Query + query, TurnedQuery + query, Cos, Sin, QUERY_HEADS, HALF, ROWS, COLUMNS, BACKWARD)
    _turn_heads(Key + key, TurnedKey + key, Cos, Sin, KEY_HEADS, HALF, ROWS, COLUMNS, BACKWARD)


@triton.jit
def _move_heads(
    Whole: Pointer, Part: Pointer, Cos: Pointer, Sin: Pointer, HEADS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    Part += tl.program_id(0).to(tl.int64) * (2 * HALF * HEADS)
    _turn_heads(
        Part if BACKWARD else Whole, Whole if BACKWARD else Part, Cos, Sin, HEADS, HALF, ROWS, COLUMNS, BACKWARD
    )


@triton.jit
def rotate_joined(
    Whole: Pointer, Query: Pointer, Key: Pointer, Value: Pointer, Cos: Pointer, Sin: Pointer, QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Forward takes a token's queries, keys and values out of `Whole`, and backward puts their gradients in."""
    start = tl.program_id(0).to(tl.int64) * (2 * HALF)
    Cos, Sin, Queries = Cos + start, Sin + start, Whole + start * (QUERY_HEADS + 2 * KEY_HEADS)
    Keys, Values = Queries + 2 * HALF * QUERY_HEADS, Queries + 2 * HALF * (QUERY_HEADS + KEY_HEADS)
    _move_heads(Queries, Query, Cos, Sin, QUERY_HEADS, HALF, ROWS, COLUMNS, BACKWARD)
    _move_heads(Keys, Key, Cos, Sin, KEY_HEADS, HALF, ROWS, COLUMNS, BACKWARD)
    _move_heads(Values, Value, None, None, KEY_HEADS, HALF, ROWS, COLUMNS, BACKWARD)
