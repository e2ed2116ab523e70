"""The head in three Triton kernels. They work in bits (base-2 logs), since the hardware's exponential is 2^x.

1. `target_logits` computes each token's target logit, in float32.
2. `logit_tiles` multiplies the hidden states by the weight. While a tile is still in its float32 accumulator, it
   reduces the tile's rows, and stores 2^(logit - target logit). It leaves out the target, so 1 - p never cancels.
3. `finish_rows` combines each token's tiles.

All tiles of a token subtract the same logit. So what step 2 stores is already the softmax, up to one factor per token,
and needs no second pass. If a tile exceeds the target by more than HEADROOM bits, it subtracts its own maximum instead,
and step 3 rescales that token's row. That is rare in bfloat16. In float16, whose range is small, HEADROOM is 0.

Tile shapes are fixed for each kind of GPU, so a new token count neither compiles nor tunes anything.
"""

import functools
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dist_pref.kernels.head.types import FLOAT16_SCALE, HeadOptions, LogitGrads, TokenScores

# A pointer, or a tensor descriptor where TMA is used. None marks an input or output that is absent.
Pointer: TypeAlias = tl.tensor

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Used in place of minus infinity, which would give NaN when multiplied by a probability of 0.
EXCLUDED = tl.constexpr(-1e12)
# Planes of the [plane, token, tile] scratch array.
PEAK = tl.constexpr(0)
MASS = tl.constexpr(1)
WEIGHTED_GAP = tl.constexpr(2)
LOGIT_SUM = tl.constexpr(3)
SQUARED_MASS = tl.constexpr(4)
PLANES = 5
# How much of a matmul's left operand should stay in the L2 cache.
_BYTES_IN_CACHE = 2**24
# A logit may exceed its target's by this many bits before its row needs a second pass. 2^(2 * 40) still fits float32.
_HEADROOM = 40


@triton.jit
def _to_bits(logits: tl.tensor, scale: tl.tensor, softcap: tl.tensor, HAS_CAP: tl.constexpr) -> tl.tensor:
    if HAS_CAP:
        # tanh(x) = 1 - 2 / (e^2x + 1). A reciprocal root is one instruction, and a division six.
        root = tl.rsqrt(tl.exp2(logits * (2 * LOG2_E * scale / softcap)) + 1)
        return root * (-2 * LOG2_E * softcap) * root + softcap * LOG2_E
    else:
        return logits * (scale * LOG2_E)


@triton.jit
def _cap_derivative(bits: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    tanh = bits * (LN_2 / softcap)
    return 1 - tanh * tanh


@triton.jit
def _origin(peak: tl.tensor, HEADROOM: tl.constexpr) -> tl.tensor:
    """What a tile subtracts before the exponential, besides the target logit."""
    return tl.where(peak > HEADROOM, peak, 0.0)


def group_size(block_bytes: int) -> int:
    """How many blocks of rows fit in the L2 cache. This is the GROUP of `place_in_groups`."""
    return max(1, _BYTES_IN_CACHE // block_bytes)


@triton.jit
def place_in_groups(
    index: tl.tensor, row_blocks: tl.tensor, TILES: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's row block and column tile. GROUP row blocks stay in the L2 cache while the weight streams past."""
    first_block = index // (GROUP * TILES) * GROUP
    group_blocks = tl.minimum(row_blocks - first_block, GROUP)
    in_group = index % (GROUP * TILES)
    return first_block + in_group % group_blocks, in_group // group_blocks


@triton.jit
def _load_block(
    Matrix: Pointer, row: tl.tensor, column: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    DEPTH: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if TMA:
        return Matrix.load([row, column])
    else:
        down = row + tl.arange(0, BLOCK)[:, None]
        across = column + tl.arange(0, DEPTH)[None, :]
        return tl.load(Matrix + down.to(tl.int64) * WIDTH + across, (down < rows) & (across < WIDTH), 0.0)


@triton.jit(do_not_specialize_on_alignment=["Targets"])
def target_logits(
    Hidden: Pointer, Weight: Pointer, Bias: Pointer, Targets: Pointer, TargetBits: Pointer, scale: tl.tensor,
    softcap: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, HAS_CAP: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    target = tl.load(Targets + token)
    terms = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        across = start + tl.arange(0, BLOCK)
        hidden = tl.load(Hidden + token * WIDTH + across, across < WIDTH, 0.0).to(tl.float32)
        terms += hidden * tl.load(Weight + target * WIDTH + across, across < WIDTH, 0.0).to(tl.float32)
    logits = tl.sum(terms)
    if Bias is not None:
        logits += tl.load(Bias + target)
    tl.store(TargetBits + token, _to_bits(logits, scale, softcap, HAS_CAP))


@triton.jit(do_not_specialize=["tokens", "plane_stride"], do_not_specialize_on_alignment=["Targets"])
def logit_tiles(
    Hidden: Pointer, Weight: Pointer, Bias: Pointer, Targets: Pointer, TargetBits: Pointer, Sums: Pointer,
    Values: Pointer, tokens: tl.tensor, plane_stride: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, VALUES_STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr, HEADROOM: tl.constexpr, HAS_CAP: tl.constexpr,
    STATISTICS: tl.constexpr, COLLISION: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (VOCAB + COLUMNS - 1) // COLUMNS
    row_blocks = tl.cdiv(tokens, ROWS)
    # With `flatten`, the loop loads the next tile's operands while it finishes this tile.
    for index in tl.range(tl.program_id(0), row_blocks * TILES, tl.num_programs(0), flatten=TMA):
        row_block, tile = place_in_groups(index, row_blocks, TILES, GROUP)
        row, column = row_block * ROWS, tile * COLUMNS

        # These are loaded before the matmul, which then hides their latency.
        token = row + tl.arange(0, ROWS)
        is_token = token < tokens
        target_bits = tl.load(TargetBits + token, is_token, 0.0)[:, None]
        target_offset = tl.load(Targets + token, is_token, 0).to(tl.int32) - column
        logits = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, WIDTH, DEPTH):
            hidden = _load_block(Hidden, row, depth, tokens, WIDTH, ROWS, DEPTH, TMA)
            weight = _load_block(Weight, column, depth, VOCAB, WIDTH, COLUMNS, DEPTH, TMA)
            logits = tl.dot(hidden, weight.T, logits, input_precision="ieee")

        offset = tl.arange(0, COLUMNS)
        sums = Sums + token * TILES + tile
        if Bias is not None:
            logits += tl.maximum(tl.load(Bias + column + offset, offset < VOCAB - column, 0.0), EXCLUDED)[None, :]
        bits = _to_bits(logits, scale, softcap, HAS_CAP)
        if STATISTICS:  # columns past the vocabulary hold 0
            tl.store(sums + LOGIT_SUM * plane_stride, tl.sum(bits, 1), is_token)

        gap = tl.where(offset[None, :] != target_offset[:, None], bits - target_bits, EXCLUDED)
        if VOCAB % COLUMNS != 0:  # noqa: SIM102  (settled when compiling)
            if tile == TILES - 1:
                gap = tl.where(offset[None, :] < VOCAB - column, gap, EXCLUDED)
        peak = tl.max(gap, 1)
        mass = tl.exp2(gap - _origin(peak, HEADROOM)[:, None])
        tl.store(sums + PEAK * plane_stride, peak, is_token)
        tl.store(sums + MASS * plane_stride, tl.sum(mass, 1), is_token)
        if STATISTICS:
            tl.store(sums + WEIGHTED_GAP * plane_stride, tl.sum(mass * gap, 1), is_token)
        if COLLISION:
            tl.store(sums + SQUARED_MASS * plane_stride, tl.sum(mass * mass, 1), is_token)

        if Values is not None:
            if HAS_CAP:
                mass *= _cap_derivative(gap + target_bits, softcap)
            if TMA:
                Values.store([row, column], mass.to(Values.dtype))
            else:
                place = Values + token[:, None].to(tl.int64) * VALUES_STRIDE + column + offset[None, :]
                tl.store(place, mass, is_token[:, None] & (offset[None, :] < VALUES_STRIDE - column))


@triton.jit(
    do_not_specialize=["plane_stride"],
    do_not_specialize_on_alignment=["Targets", "Logps", "Entropy", "MeanLogit", "IsTop1", "LogCollision", "Factor"],
)
def finish_rows(
    Targets: Pointer, TargetBits: Pointer, Sums: Pointer, Logps: Pointer, Entropy: Pointer, MeanLogit: Pointer,
    IsTop1: Pointer, LogCollision: Pointer, Values: Pointer, Factor: Pointer, plane_stride: tl.tensor, scale: tl.tensor,
    softcap: tl.tensor, VOCAB: tl.constexpr, VALUES_STRIDE: tl.constexpr, COLUMNS: tl.constexpr,
    TILE_BLOCK: tl.constexpr, HEADROOM: tl.constexpr, FLOAT16_SCALE: tl.constexpr, HAS_CAP: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (VOCAB + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0).to(tl.int64)
    tile = tl.arange(0, TILE_BLOCK)
    is_tile = tile < TILES
    sums = Sums + token * TILES

    peak = tl.load(sums + PEAK * plane_stride + tile, is_tile, EXCLUDED)
    origin = _origin(peak, HEADROOM)
    top = tl.max(origin)
    to_top = tl.exp2(origin - top)
    own = tl.exp2(-top)
    others = tl.sum(tl.load(sums + MASS * plane_stride + tile, is_tile, 0.0) * to_top)
    total = own + others
    surprise = top + tl.log2(total)
    tl.store(Logps + token, -surprise * LN_2)

    if Entropy is not None:
        mean_gap = tl.sum(tl.load(sums + WEIGHTED_GAP * plane_stride + tile, is_tile, 0.0) * to_top) / total
        tl.store(Entropy + token, (surprise - mean_gap) * LN_2)
        logit_sum = tl.sum(tl.load(sums + LOGIT_SUM * plane_stride + tile, is_tile, 0.0))
        tl.store(MeanLogit + token, logit_sum * (LN_2 / VOCAB))
        tl.store(IsTop1 + token, (tl.max(peak) < 0).to(tl.float32))
    if LogCollision is not None:
        squares = tl.sum(tl.load(sums + SQUARED_MASS * plane_stride + tile, is_tile, 0.0) * to_top * to_top)
        tl.store(LogCollision + token, (tl.log2(squares + own * own) - 2 * tl.log2(total)) * LN_2)

    if Values is not None:
        values = Values + token * VALUES_STRIDE
        unit = tl.full((), 1.0, tl.float32)
        if (top > 0) | (HEADROOM == 0):
            unit = FLOAT16_SCALE / total
            for first in range(0, TILES, 16):
                part = first + tl.arange(0, 16)
                part_origin = _origin(tl.load(sums + PEAK * plane_stride + part, part < TILES, 0.0), HEADROOM)
                column = part[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
                stored = tl.load(values + column, column < VALUES_STRIDE).to(tl.float32)
                tl.store(values + column, stored * (tl.exp2(part_origin - top) * unit)[:, None], column < VALUES_STRIDE)
            tl.debug_barrier()

        at_target = -others * unit
        if HAS_CAP:
            at_target *= _cap_derivative(tl.load(TargetBits + token), softcap)
        rounded = at_target.to(Values.dtype.element_ty)
        tl.store(values + tl.load(Targets + token), rounded)
        factor = -scale / (total * unit)
        if HEADROOM > 0:
            # The target's entry is the row's largest, so the factor is adjusted to cancel that entry's rounding.
            is_normal = tl.abs(at_target) > 1e-30
            factor *= tl.where(is_normal, at_target, 1.0) / tl.where(is_normal, rounded.to(tl.float32), 1.0)
        tl.store(Factor + token, factor)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    # How many programs share the tiles. None gives each tile its own program.
    programs: int | None = None


@functools.cache
def _tiling(device: torch.device, dtype: torch.dtype, aligned: bool) -> Tiling:
    if device.type != "cuda":  # Triton's interpreter
        return Tiling(32, 64, 32, 4, 1, tma=aligned, programs=3)
    if dtype == torch.float32:
        return Tiling(64, 128, 32, 8, 2)
    gpu = torch.cuda.get_device_properties(device)
    if aligned and gpu.major == 9:
        return Tiling(128, 256, 64, 8, 3, tma=True, programs=gpu.multi_processor_count)
    return Tiling(128, 128, 64, 8, 3)


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def score(
    hidden: Tensor,  # [tokens, width], contiguous
    weight: Tensor,  # [vocab, width], contiguous
    bias: Tensor | None,  # [vocab], float32
    targets: Tensor,  # [tokens]
    options: HeadOptions,
    out: TokenScores,
    logit_grads: LogitGrads | None,
) -> None:
    """Fill `out`, and `logit_grads` if given."""
    (tokens, width), vocab = hidden.shape, len(weight)
    aligned = not (width * hidden.itemsize % 16 or hidden.data_ptr() % 16 or weight.data_ptr() % 16)
    tiling = _tiling(hidden.device, hidden.dtype, aligned)
    tiles = triton.cdiv(vocab, tiling.columns)
    values, factor = logit_grads or (None, None)
    target_bits = out.logps.new_empty(tokens)
    sums = out.logps.new_empty(PLANES, tokens, tiles)
    scale, softcap, has_cap = float(options.scale), float(options.softcap or 0), options.softcap is not None
    common = {
        "VOCAB": vocab,
        "VALUES_STRIDE": 0 if values is None else values.stride(0),
        "COLUMNS": tiling.columns,
        "HEADROOM": 0 if hidden.dtype == torch.float16 else _HEADROOM,
        "HAS_CAP": has_cap,
    }
    work = triton.cdiv(tokens, tiling.rows) * tiles
    group = group_size(tiling.rows * width * hidden.itemsize)

    def blocks(matrix: Tensor | None, *shape: int) -> Tensor | TensorDescriptor | None:
        return TensorDescriptor.from_tensor(matrix, list(shape)) if tiling.tma and matrix is not None else matrix

    with torch.cuda.device_of(hidden):
        target_logits[(tokens,)](
            hidden, weight, bias, targets, target_bits, scale, softcap,
            WIDTH=width, BLOCK=1024, HAS_CAP=has_cap, enable_fp_fusion=True,
        )  # fmt: skip
        logit_tiles[(min(work, tiling.programs or work),)](
            blocks(hidden, tiling.rows, tiling.depth), blocks(weight, tiling.columns, tiling.depth),
            bias, targets, target_bits, sums, blocks(values, tiling.rows, tiling.columns),
            tokens, sums.stride(0), scale, softcap,
            WIDTH=width, ROWS=tiling.rows, DEPTH=tiling.depth, GROUP=group, TMA=tiling.tma,
            STATISTICS=options.statistics, COLLISION=options.collision,
            num_warps=tiling.warps, num_stages=tiling.stages, **common, enable_fp_fusion=True,
        )  # fmt: skip
        finish_rows[(tokens,)](
            targets, target_bits, sums, *out, values, factor, sums.stride(0), scale, softcap,
            TILE_BLOCK=triton.next_power_of_2(tiles), FLOAT16_SCALE=FLOAT16_SCALE, **common, enable_fp_fusion=True,
        )  # fmt: skip
