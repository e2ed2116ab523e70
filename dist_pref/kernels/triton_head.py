"""Launches the Triton kernels. Tile shapes are fixed per kind of card, so no token count compiles or tunes anew."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dist_pref.kernels import triton_kernels as kernels
from dist_pref.kernels.records import FLOAT16_GAIN, HeadOptions, Slopes, TokenScores

NAME = "Triton"
# Bits by which a logit may exceed its target's before the row needs a second pass. Squared, it still fits float32.
_HEADROOM = 40


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    # Programs that share the tiles among them; None for one program a tile.
    programs: int | None = None


@functools.cache
def _tiling(device: torch.device, dtype: torch.dtype, aligned: bool) -> Tiling:
    if device.type != "cuda":  # Triton's interpreter
        return Tiling(32, 64, 32, 4, 1, tma=aligned, programs=3)
    if dtype == torch.float32:
        return Tiling(64, 128, 32, 8, 2)
    card = torch.cuda.get_device_properties(device)
    if aligned and card.major == 9:
        return Tiling(128, 256, 64, 8, 3, tma=True, programs=card.multi_processor_count)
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
    slopes: Slopes | None,
) -> None:
    """Fill `out`, and `slopes` if given."""
    (tokens, width), vocab = hidden.shape, len(weight)
    aligned = not (width * hidden.itemsize % 16 or hidden.data_ptr() % 16 or weight.data_ptr() % 16)
    tiling = _tiling(hidden.device, hidden.dtype, aligned)
    tiles = triton.cdiv(vocab, tiling.columns)
    values, factor = slopes or (None, None)
    target_bits = out.logps.new_empty(tokens)
    sums = out.logps.new_empty(kernels.PLANES, tokens, tiles)
    scale, softcap, has_cap = float(options.scale), float(options.softcap or 0), options.softcap is not None
    common = {
        "VOCAB": vocab,
        "VALUES_STRIDE": 0 if values is None else values.stride(0),
        "COLUMNS": tiling.columns,
        "HEADROOM": 0 if hidden.dtype == torch.float16 else _HEADROOM,
        "HAS_CAP": has_cap,
    }
    work = triton.cdiv(tokens, tiling.rows) * tiles
    group = kernels.group_size(tiling.rows * width * hidden.itemsize)

    def blocks(matrix: Tensor | None, *shape: int) -> Tensor | TensorDescriptor | None:
        return TensorDescriptor.from_tensor(matrix, list(shape)) if tiling.tma and matrix is not None else matrix

    with torch.cuda.device_of(hidden):
        kernels.target_logits[(tokens,)](
            hidden, weight, bias, targets, target_bits, scale, softcap, WIDTH=width, BLOCK=1024, HAS_CAP=has_cap
        )
        kernels.product_tiles[(min(work, tiling.programs or work),)](
            blocks(hidden, tiling.rows, tiling.depth), blocks(weight, tiling.columns, tiling.depth),
            bias, targets, target_bits, sums, blocks(values, tiling.rows, tiling.columns),
            tokens, sums.stride(0), scale, softcap,
            WIDTH=width, ROWS=tiling.rows, DEPTH=tiling.depth, GROUP=group, TMA=tiling.tma,
            STATISTICS=options.statistics, COLLISION=options.collision,
            num_warps=tiling.warps, num_stages=tiling.stages, **common,
        )  # fmt: skip
        kernels.finish_rows[(tokens,)](
            targets, target_bits, sums, *out, values, factor, sums.stride(0), scale, softcap,
            TILE_BLOCK=triton.next_power_of_2(tiles), GAIN=FLOAT16_GAIN, **common,
        )  # fmt: skip
