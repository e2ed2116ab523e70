"""The three kernels of the GPU head. They work in bits (base-2 logs), since the hardware's exponential is 2^x.

1. `target_logits` takes each token's target logit, in float32.
2. `product_tiles` multiplies hidden states by the weight. While a tile is still in its float32 accumulator, it takes
   the tile's sums and stores 2^(logit - target logit). The target's own column is left out, so 1 - p never cancels.
3. `finish_rows` joins each token's tiles.

Because all tiles of a token are measured from the same point, what step 2 stores is already the softmax up to one
factor per token, and needs no second pass. A tile that rises more than HEADROOM above the target is measured from its
own maximum instead, and step 3 rewrites that token's row. bfloat16 has the range to make this rare; float16 does not.
"""

from typing import TypeAlias

import triton
import triton.language as tl

# A pointer, a tensor descriptor with TMA, or None for what is not wanted.
Pointer: TypeAlias = tl.tensor

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Stands for minus infinity, whose product with a probability of 0 would be NaN.
EXCLUDED = tl.constexpr(-1e12)
# Planes of the [plane, token, tile] scratch array.
PEAK = tl.constexpr(0)
MASS = tl.constexpr(1)
WEIGHTED_GAP = tl.constexpr(2)
LOGIT_SUM = tl.constexpr(3)
SQUARED_MASS = tl.constexpr(4)
PLANES = 5
# Of a product's rows, in the L2 cache.
_BYTES_IN_CACHE = 2**24


@triton.jit
def _to_bits(product: tl.tensor, scale: tl.tensor, softcap: tl.tensor, HAS_CAP: tl.constexpr) -> tl.tensor:
    if HAS_CAP:
        # tanh(x) = 1 - 2 / (e^2x + 1). A reciprocal root is one instruction, and a division six.
        root = tl.rsqrt(tl.exp2(product * (2 * LOG2_E * scale / softcap)) + 1)
        return root * (-2 * LOG2_E * softcap) * root + softcap * LOG2_E
    else:
        return product * (scale * LOG2_E)


@triton.jit
def _cap_slope(bits: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    tanh = bits * (LN_2 / softcap)
    return 1 - tanh * tanh


@triton.jit
def _origin(peak: tl.tensor, HEADROOM: tl.constexpr) -> tl.tensor:
    """Where a tile is measured from, relative to the target logit."""
    return tl.where(peak > HEADROOM, peak, 0.0)


def group_size(block_bytes: int) -> int:
    """GROUP for `place_in_groups`, from the size of one block of rows."""
    return max(1, _BYTES_IN_CACHE // block_bytes)


@triton.jit
def place_in_groups(
    index: tl.tensor, row_blocks: tl.tensor, TILES: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A product's row block and tile, such that GROUP row blocks stay in the L2 cache while the weight streams past."""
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
    product = tl.sum(terms)
    if Bias is not None:
        product += tl.load(Bias + target)
    tl.store(TargetBits + token, _to_bits(product, scale, softcap, HAS_CAP))


@triton.jit(do_not_specialize=["tokens", "plane_stride"], do_not_specialize_on_alignment=["Targets"])
def product_tiles(
    Hidden: Pointer, Weight: Pointer, Bias: Pointer, Targets: Pointer, TargetBits: Pointer, Sums: Pointer,
    Values: Pointer, tokens: tl.tensor, plane_stride: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, VALUES_STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr, HEADROOM: tl.constexpr, HAS_CAP: tl.constexpr,
    STATISTICS: tl.constexpr, COLLISION: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (VOCAB + COLUMNS - 1) // COLUMNS
    row_blocks = tl.cdiv(tokens, ROWS)
    # Flattened, the loop loads the next tile's operands while it finishes this one.
    for index in tl.range(tl.program_id(0), row_blocks * TILES, tl.num_programs(0), flatten=TMA):
        row_block, tile = place_in_groups(index, row_blocks, TILES, GROUP)
        row, column = row_block * ROWS, tile * COLUMNS

        # Loaded first, so that the products hide the wait.
        token = row + tl.arange(0, ROWS)
        is_token = token < tokens
        target_bits = tl.load(TargetBits + token, is_token, 0.0)[:, None]
        target_offset = tl.load(Targets + token, is_token, 0).to(tl.int32) - column
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, WIDTH, DEPTH):
            hidden = _load_block(Hidden, row, depth, tokens, WIDTH, ROWS, DEPTH, TMA)
            weight = _load_block(Weight, column, depth, VOCAB, WIDTH, COLUMNS, DEPTH, TMA)
            product = tl.dot(hidden, weight.T, product, input_precision="ieee")

        offset = tl.arange(0, COLUMNS)
        sums = Sums + token * TILES + tile
        if Bias is not None:
            product += tl.maximum(tl.load(Bias + column + offset, offset < VOCAB - column, 0.0), EXCLUDED)[None, :]
        bits = _to_bits(product, scale, softcap, HAS_CAP)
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
                mass *= _cap_slope(gap + target_bits, softcap)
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
    TILE_BLOCK: tl.constexpr, HEADROOM: tl.constexpr, GAIN: tl.constexpr, HAS_CAP: tl.constexpr,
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
            unit = GAIN / total
            for first in range(0, TILES, 16):
                part = first + tl.arange(0, 16)
                part_origin = _origin(tl.load(sums + PEAK * plane_stride + part, part < TILES, 0.0), HEADROOM)
                column = part[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
                stored = tl.load(values + column, column < VALUES_STRIDE).to(tl.float32)
                tl.store(values + column, stored * (tl.exp2(part_origin - top) * unit)[:, None], column < VALUES_STRIDE)
            tl.debug_barrier()

        at_target = -others * unit
        if HAS_CAP:
            at_target *= _cap_slope(tl.load(TargetBits + token), softcap)
        rounded = at_target.to(Values.dtype.element_ty)
        tl.store(values + tl.load(Targets + token), rounded)
        factor = -scale / (total * unit)
        if HEADROOM > 0:
            # The target's entry is the row's largest: let the factor take back its rounding.
            is_normal = tl.abs(at_target) > 1e-30
            factor *= tl.where(is_normal, at_target, 1.0) / tl.where(is_normal, rounded.to(tl.float32), 1.0)
        tl.store(Factor + token, factor)
