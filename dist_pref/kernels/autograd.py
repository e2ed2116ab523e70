"""The head's gradients, with no logits computed twice while the memory budget lasts.

With G = onehot - softmax (the "slopes") and c each token's upstream gradient, dH = c * (G W) and dW = G^T (c * H).
G does not depend on the loss, so it is made together with the log-probs:
- A frozen head turns it into G W at once and keeps only that.
- A trained head keeps as many of its rows as the budget allows, and recomputes the others in backward.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref.kernels import torch_head
from dist_pref.kernels.devices import product_dtype, runs_triton
from dist_pref.kernels.records import FLOAT16_GAIN, HeadOptions, Slopes, TokenScores
from dist_pref.kernels.trials import Draw, passes_trial

# As cuBLAS and our kernels tile a product. It takes narrower tiles where the wide ones are too few.
_TILE_ROWS, _TILE_COLUMNS = 128, (256, 128)
# Bounds the kernels' scratch memory, about 10 KiB a token.
_TOKENS_PER_LAUNCH = 16384
# Slopes that are used at once need only enough rows to keep the products efficient.
_PASSING_SLOPES_GIB = 0.75


@functools.cache
def kernels_for(device: torch.device, dtype: torch.dtype) -> ModuleType:
    if not runs_triton(device):
        return torch_head
    from dist_pref.kernels import triton_head

    def results(kernels: ModuleType, draw: Draw) -> list[Tensor]:
        hidden, weight, targets = draw(150, 128), draw(600, 128) / 4, torch.arange(150, device=device) * 4
        head = _Head.cast(kernels, hidden, weight, None, targets, HeadOptions(statistics=True), dtype)
        scores, slopes = head.empty_scores(), head.empty_slopes(len(hidden))
        head.score(0, len(hidden), scores, slopes)
        return [scores.logps, slopes.factor[:, None] * slopes.values]

    trials = (functools.partial(results, kernels) for kernels in (triton_head, torch_head))
    return triton_head if passes_trial("Triton's head", device, dtype, *trials) else torch_head


def _chunks(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    for first in range(start, stop, most):
        yield first, min(first + most, stop)


def _filling_the_card(blocks: int, width: int, device: torch.device) -> int:
    """Up to `blocks` of rows, such that the tiles of G W make whole waves.

    That product has few tiles, each as deep as the vocabulary, so a last wave that is half empty costs dearly.
    """
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    for columns in _TILE_COLUMNS:
        across = -(-width // columns)
        waves = blocks * across / processors
        if waves >= 0.9 * math.ceil(waves):
            return blocks
        if waves > 1:
            return max(int(waves) * processors // across, 1)
    return blocks


def _product(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """left @ right in float32, added in place to `total` if there is one."""
    wide: dict[str, Any] = {}
    if left.is_cuda and left.dtype != torch.float32:
        wide = {"out_dtype": torch.float32}
    else:
        left, right = left.float(), right.float()
    return torch.mm(left, right, **wide) if total is None else torch.addmm(total, left, right, out=total, **wide)


@dataclass
class _Head:
    """One call's operands, in the dtype that its kernels multiply."""

    kernels: ModuleType
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    options: HeadOptions

    @classmethod
    def cast(
        cls,
        kernels: ModuleType,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: HeadOptions,
        dtype: torch.dtype,
    ) -> "_Head":
        operand = kernels.operand_dtype(dtype)
        hidden, weight = (matrix.to(dtype).to(operand).contiguous() for matrix in (hidden, weight))
        bias = None if bias is None else bias.float().contiguous()
        return cls(kernels, hidden, weight, bias, targets.long().contiguous(), options)

    @property
    def _padded_vocab(self) -> int:
        return -(-len(self.weight) // 64) * 64

    def rows_within(self, gib: float, least_share: float = 0.9) -> int:
        """How many tokens' slopes to hold in `gib`: all of them, or else at least that share of the tiles that fit."""
        rows = int(min(gib * 2**30 / (self._padded_vocab * self.weight.itemsize), len(self.hidden)))
        if rows == len(self.hidden) or rows < _TILE_ROWS:
            return rows
        blocks = rows // _TILE_ROWS
        if self.hidden.is_cuda:
            even = _filling_the_card(blocks, self.weight.shape[1], self.hidden.device)
            blocks = even if even >= least_share * blocks else blocks
        return blocks * _TILE_ROWS

    def empty_slopes(self, rows: int) -> Slopes:
        values = self.weight.new_empty(rows, self._padded_vocab)[:, : len(self.weight)]
        return Slopes(values, values.new_empty(rows, dtype=torch.float32))

    def empty_scores(self) -> TokenScores:
        wanted = (True, *[self.options.statistics] * 3, self.options.collision)
        fields: list[Any] = [torch.empty_like(self.targets, dtype=torch.float32) if want else None for want in wanted]
        return TokenScores(*fields)

    def score(self, start: int, stop: int, out: TokenScores, slopes: Slopes | None = None) -> None:
        """Score tokens start..stop into the same rows of `out` and the first rows of `slopes`."""
        for first, last in _chunks(start, stop, _TOKENS_PER_LAUNCH):
            self.kernels.score(
                self.hidden[first:last],
                self.weight,
                self.bias,
                self.targets[first:last],
                self.options,
                out.map(itemgetter(slice(first, last))),
                slopes and slopes.rows(first - start, last - start),
            )


class _FrozenHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: _Head) -> tuple[Tensor | None, ...]:
        out = head.empty_scores()
        rows = head.rows_within(min(head.options.memory_gib, _PASSING_SLOPES_GIB), least_share=0) or _TILE_ROWS
        slopes = head.empty_slopes(rows)
        direction = torch.empty_like(hidden)
        for start, stop in _chunks(0, len(hidden), rows):
            head.score(start, stop, out, slopes)
            values, factor = slopes.rows(0, stop - start)
            torch.mul(_product(values, head.weight), factor[:, None], out=direction[start:stop])
        ctx.save_for_backward(direction)
        ctx.mark_non_differentiable(*(field for field in out[1:] if field is not None))
        return tuple(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor, None]:
        (direction,) = ctx.saved_tensors
        # Unless backward may run again, the direction becomes the gradient, so memory does not grow with the tokens.
        is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
        return torch.mul(direction, upstream[:, None], out=torch.empty_like(direction) if is_kept else direction), None


class _TrainedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: _Head
    ) -> tuple[Tensor | None, ...]:
        out = head.empty_scores()
        kept = head.rows_within(head.options.memory_gib)
        ctx.slopes = head.empty_slopes(kept) if kept else None
        head.score(0, kept, out, ctx.slopes)
        head.score(kept, len(hidden), out)
        # Detached, they keep their memory even if ZeRO-3 empties the parameters before backward.
        bias = None if head.bias is None else head.bias.detach()
        ctx.save_for_backward(head.hidden, head.weight.detach(), bias, head.targets)
        ctx.kernels, ctx.options = head.kernels, replace(head.options, statistics=False, collision=False)
        ctx.hidden_dtype, ctx.weight_dtype = hidden.dtype, weight.dtype
        ctx.mark_non_differentiable(*(field for field in out[1:] if field is not None))
        return tuple(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.empty_like(hidden, dtype=ctx.hidden_dtype) if wants_hidden else None
        grad_weight = grad_bias = None
        if not len(hidden):  # zeros, never None: sharded backends wait for every rank's gradient
            return grad_hidden, torch.zeros_like(weight), None if bias is None else torch.zeros_like(bias), None

        # In float16, c * H would underflow: scale it up for the product, and the float32 result back down.
        is_float16 = hidden.dtype == torch.float16
        unit = upstream.abs().max().clamp(min=1e-30) / FLOAT16_GAIN if is_float16 else 1.0
        with torch.autocast(hidden.device.type, enabled=False):
            head = _Head(ctx.kernels, hidden, weight, bias, targets, ctx.options)
            for rows, (values, factor) in _slopes_by_chunk(ctx, head):
                coefficient = (upstream[rows] * factor)[:, None]
                if grad_hidden is not None:
                    torch.mul(_product(values, weight), coefficient, out=grad_hidden[rows])
                coefficient = coefficient / unit
                if wants_bias:
                    grad_bias = _product(values.T, coefficient.to(values.dtype), grad_bias)
                if wants_weight:
                    weighted = torch.mul(hidden[rows], coefficient, out=torch.empty_like(hidden[rows]))
                    if len(values) == len(hidden) and ctx.weight_dtype == values.dtype == torch.bfloat16:
                        grad_weight = values.T @ weighted  # a single product needs no float32 total
                    else:
                        grad_weight = _product(values.T, weighted, grad_weight)
                    del weighted
        # Returning frees the slopes before autograd casts the float32 totals to the parameters' dtype.
        if is_float16:
            grad_weight, grad_bias = (None if total is None else total.mul_(unit) for total in (grad_weight, grad_bias))
        return grad_hidden, grad_weight, None if grad_bias is None else grad_bias[:, 0], None


def _slopes_by_chunk(ctx: Any, head: _Head) -> Iterator[tuple[slice, Slopes]]:
    """The slopes kept in forward, then the rest, recomputed into the same memory. A second backward recomputes all."""
    kept, ctx.slopes = ctx.slopes, None
    rows = head.rows_within(head.options.memory_gib) or _TILE_ROWS
    slopes = kept or head.empty_slopes(rows)
    unused = head.empty_scores()
    for start, stop in _chunks(0, len(head.hidden), rows):
        if start or kept is None:
            head.score(start, stop, unused, slopes)
        yield slice(start, stop), slopes.rows(0, stop - start)


def score_tokens(
    hidden: Tensor,  # [tokens, width]
    weight: Tensor,  # [vocab, width]
    bias: Tensor | None,  # [vocab]
    targets: Tensor,  # [tokens], every one inside the vocabulary
    options: HeadOptions,
) -> TokenScores:
    """Score every given token. Never waits for the device, and so does not check `targets`."""
    dtype = product_dtype(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        with torch.no_grad():
            head = _Head.cast(kernels_for(hidden.device, dtype), hidden, weight, bias, targets, options, dtype)
        if torch.is_grad_enabled():
            if weight.requires_grad or (bias is not None and bias.requires_grad):
                return TokenScores(*_TrainedHead.apply(hidden, weight, bias, head))
            if hidden.requires_grad:
                return TokenScores(*_FrozenHead.apply(hidden, head))
        out = head.empty_scores()
        with torch.no_grad():
            head.score(0, len(hidden), out)
        return out
