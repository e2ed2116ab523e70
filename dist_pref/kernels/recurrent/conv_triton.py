"""`conv.convolve` in Triton. It reads a slice of a projection's columns in place, and a new length compiles nothing."""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels.recurrent.forks import Forks

Pointer: TypeAlias = tl.tensor

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(128)
# In backward, a program takes this many tiles of rows, and writes one partial sum of the weight's gradient.
ROUNDS = tl.constexpr(8)


@triton.jit
def _tap(
    States: Pointer, stride: tl.tensor, Table: Pointer, row: tl.tensor, column: tl.tensor, rows: tl.tensor,
    tap: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    source = tl.load(Table + row * WIDTH + tap, row < rows, -1).to(tl.int64)
    return tl.load(States + source * stride + column, (source >= 0) & (column < CHANNELS), 0.0).to(tl.float32)


@triton.jit
def _weighted_taps(
    States: Pointer, stride: tl.tensor, Table: Pointer, Weight: Pointer, Bias: Pointer, row: tl.tensor,
    column: tl.tensor, rows: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if Bias is not None:
        total += tl.load(Bias + column, column < CHANNELS, 0.0).to(tl.float32)
    for tap in tl.static_range(WIDTH):
        factors = tl.load(Weight + column * WIDTH + tap, column < CHANNELS, 0.0).to(tl.float32)
        total += _tap(States, stride, Table, row, column, rows, tap, CHANNELS, WIDTH) * factors
    return total


@triton.jit(do_not_specialize=["rows", "tables"])
def _convolve_kernel(
    States: Pointer, stride: tl.tensor, Tables: Pointer, tables: tl.tensor, Weight: Pointer, Bias: Pointer,
    Output: Pointer, rows: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, WITH_SILU: tl.constexpr,
) -> None:  # fmt: skip
    """With `Forks.taps` as `Tables` this is the forward. With `Forks.readers` it gives the input's gradient."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = _weighted_taps(States, stride, Tables, Weight, Bias, row, column, rows, CHANNELS, WIDTH)
    for table in range(1, tables):
        Table = Tables + table * rows * WIDTH
        total += _weighted_taps(States, stride, Table, Weight, None, row, column, rows, CHANNELS, WIDTH)
    if WITH_SILU:
        total *= tl.sigmoid(total)
    tl.store(Output + row * CHANNELS + column, total, (row < rows) & (column < CHANNELS))


@triton.jit(do_not_specialize=["rows"])
def _sum_gradient_kernel(
    States: Pointer, stride: tl.tensor, Taps: Pointer, Weight: Pointer, Bias: Pointer, Upstream: Pointer,
    SumGrad: Pointer, Parts: Pointer, rows: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    SLOTS: tl.constexpr, WITH_SILU: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradient before the activation. `Parts` gets partial sums of each tap's and the bias's gradient."""
    program = tl.program_id(0).to(tl.int64)
    column, slot = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, SLOTS)[:, None]
    parts = tl.zeros((SLOTS, COLUMNS), tl.float32)
    for round in range(ROUNDS):
        row = (program * ROUNDS + round) * ROWS + tl.arange(0, ROWS)[:, None]
        place, mask = row * CHANNELS + column, (row < rows) & (column < CHANNELS)
        gradient = tl.load(Upstream + place, mask, 0.0).to(tl.float32)
        if WITH_SILU:
            total = _weighted_taps(States, stride, Taps, Weight, Bias, row, column, rows, CHANNELS, WIDTH)
            sigmoid = tl.sigmoid(total)
            gradient *= sigmoid * (1 + total * (1 - sigmoid))
        tl.store(SumGrad + place, gradient, mask)
        if Parts is not None:
            parts += tl.where(slot == WIDTH, tl.sum(gradient, 0)[None, :], 0.0)
            for tap in tl.static_range(WIDTH):
                inputs = _tap(States, stride, Taps, row, column, rows, tap, CHANNELS, WIDTH)
                parts += tl.where(slot == tap, tl.sum(gradient * inputs, 0)[None, :], 0.0)
    if Parts is not None:
        tl.store(Parts + (program * SLOTS + slot) * CHANNELS + column, parts, column < CHANNELS)


def _launch(states: Tensor, tables: Tensor, weight: Tensor, bias: Tensor | None, with_silu: bool) -> Tensor:
    (rows, channels), output = states.shape, states.new_empty(states.shape)
    _convolve_kernel[triton.cdiv(rows, ROWS.value), triton.cdiv(channels, COLUMNS.value)](
        states,
        states.stride(0),
        tables,
        len(tables),
        weight,
        bias,
        output,
        rows,
        *weight.shape,
        with_silu,
        enable_fp_fusion=True,
    )
    return output


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, forks: Forks, with_silu: bool) -> Tensor:
        states, weight = states if states.stride(1) == 1 else states.contiguous(), weight.contiguous()
        ctx.save_for_backward(states, weight, bias)
        ctx.forks, ctx.with_silu = forks, with_silu
        return _launch(states, forks.taps[None], weight, bias, with_silu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias = ctx.saved_tensors
        (rows, channels), width = states.shape, weight.shape[1]
        programs, slots = triton.cdiv(rows, ROWS.value * ROUNDS.value), triton.next_power_of_2(width + 1)
        is_trained, sum_grad = any(ctx.needs_input_grad[1:3]), states.new_empty(states.shape)
        parts = states.new_empty(programs, slots, channels, dtype=torch.float32) if is_trained else None
        _sum_gradient_kernel[programs, triton.cdiv(channels, COLUMNS.value)](
            states, states.stride(0), ctx.forks.taps, weight, bias, upstream.contiguous(), sum_grad, parts, rows,
            channels, width, slots, ctx.with_silu, enable_fp_fusion=True,
        )  # fmt: skip
        states_grad = _launch(sum_grad, ctx.forks.readers, weight, None, with_silu=False)
        if parts is None:
            return states_grad, None, None, None, None
        sums = parts.sum(0)
        return states_grad, sums[:width].T, None if bias is None else sums[width], None, None
