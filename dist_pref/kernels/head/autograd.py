"""The head's forward and backward. No logits are computed twice while the memory budget lasts.

Let H be the hidden states, W the weight, G = onehot - softmax the logit gradients, and c each token's upstream
gradient. Then dH = c * (G W) and dW = G^T (c * H). G does not depend on the loss, so forward computes it:
- A frozen head multiplies it by W at once, and keeps only G W.
- A trained head keeps as many rows of G as the budget allows, and recomputes the others in backward.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from operator import itemgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref import private
from dist_pref.kernels.devices import is_first_use, matmul_dtype, why_no_triton
from dist_pref.kernels.head import torch_impl
from dist_pref.kernels.head.types import FLOAT16_SCALE, HeadOptions, LogitGrads, TokenScores, logit_grads_gib
from dist_pref.kernels.trials import Draw, Trial

# The tile sizes of cuBLAS and of our kernels. cuBLAS takes the narrower tiles if there would be too few wide ones.
_TILE_ROWS, _TILE_COLUMNS = 128, (256, 128)
# Bounds the kernels' scratch memory, about 10 KiB a token.
_TOKENS_PER_LAUNCH = 16384


def _implementation(is_triton: bool) -> ModuleType:
    return import_module("dist_pref.kernels.head.triton_impl") if is_triton else torch_impl


def _trial_results(is_fast: bool, draw: Draw) -> list[Tensor]:
    hidden, weight, targets = draw(150, 128), draw(600, 128) / 4, torch.arange(150, device=draw.device) * 4
    head = _Head(_implementation(is_fast), hidden, weight, None, targets, HeadOptions(statistics=True)).cast(draw.dtype)
    scores, logit_grads = head.empty_scores(), head.empty_logit_grads(len(hidden))
    head.score(0, len(hidden), scores, logit_grads)
    return [scores.logps, logit_grads.factor[:, None] * logit_grads.values]


_TRIAL = Trial("Triton's head", _trial_results)


def why_plain_head(device: torch.device, dtype: torch.dtype) -> str | None:
    return why_no_triton(device) or _TRIAL.fault(device, dtype)


def _chunks(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    for first in range(start, stop, most):
        yield first, min(first + most, stop)


def _round_to_full_waves(blocks: int, width: int, device: torch.device) -> int:
    """Round a chunk's row blocks down, so that the dH matmul fills all SMs in its last wave.

    A wave is one tile on each SM. That matmul has few tiles, each as deep as the vocabulary, so a half-empty last wave
    is expensive.
    """
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    for columns in _TILE_COLUMNS:
        across = -(-width // columns)
        waves = blocks * across / multiprocessors
        if waves >= 0.9 * math.ceil(waves):
            return blocks
        if waves > 1:
            return max(int(waves) * multiprocessors // across, 1)
    return blocks


def _matmul(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """left @ right in float32, added in place to `total` if there is one."""
    wide: dict[str, Any] = {}
    if left.is_cuda and left.dtype != torch.float32:
        wide = {"out_dtype": torch.float32}
    else:
        left, right = left.float(), right.float()
    return torch.mm(left, right, **wide) if total is None else torch.addmm(total, left, right, out=total, **wide)


@dataclass
class _Head:
    """The operands of one call of the head."""

    kernels: ModuleType
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    options: HeadOptions

    def cast(self, dtype: torch.dtype) -> "_Head":
        """Returns the operands rounded to `dtype`, and in the form that the kernels take."""
        operand = self.kernels.operand_dtype(dtype)
        hidden, weight = (matrix.to(dtype).to(operand).contiguous() for matrix in (self.hidden, self.weight))
        bias = None if self.bias is None else self.bias.float().contiguous()
        return _Head(self.kernels, hidden, weight, bias, self.targets.long().contiguous(), self.options)

    @property
    def _padded_vocab(self) -> int:
        return -(-len(self.weight) // 64) * 64

    def rows_within(self, gib: float, min_fraction: float = 0.9) -> int:
        """How many rows of G fit in `gib`, rounded down to full waves if that keeps `min_fraction` of them."""
        rows = int(min(gib * 2**30 / (self._padded_vocab * self.weight.itemsize), len(self.hidden)))
        if rows == len(self.hidden) or rows < _TILE_ROWS:
            return rows
        blocks = rows // _TILE_ROWS
        if self.hidden.is_cuda:
            even = _round_to_full_waves(blocks, self.weight.shape[1], self.hidden.device)
            blocks = even if even >= min_fraction * blocks else blocks
        return blocks * _TILE_ROWS

    def empty_logit_grads(self, rows: int) -> LogitGrads:
        values = self.weight.new_empty(rows, self._padded_vocab)[:, : len(self.weight)]
        return LogitGrads(values, values.new_empty(rows, dtype=torch.float32))

    def empty_scores(self) -> TokenScores:
        wanted = (True, *[self.options.statistics] * 3, self.options.collision)
        fields: list[Any] = [torch.empty_like(self.targets, dtype=torch.float32) if want else None for want in wanted]
        return TokenScores(*fields)

    def score(self, start: int, stop: int, out: TokenScores, logit_grads: LogitGrads | None = None) -> None:
        """Score tokens start..stop into the same rows of `out` and the first rows of `logit_grads`."""
        for first, last in _chunks(start, stop, _TOKENS_PER_LAUNCH):
            self.kernels.score(
                self.hidden[first:last],
                self.weight,
                self.bias,
                self.targets[first:last],
                self.options,
                out.map(itemgetter(slice(first, last))),
                logit_grads and logit_grads.rows(first - start, last - start),
            )

    def for_logps_alone(self) -> "_Head":
        return replace(self, options=replace(self.options, statistics=False, collision=False))

    def compile_variants(self, *, is_trained: bool) -> None:
        """Scores one token in each way that a later step may need: past the memory budget, or without gradients."""
        sizes = self.weight.shape, self.weight.dtype, self.bias is None
        if self.kernels is torch_impl or not len(self.hidden):
            return
        if is_first_use("head", *sizes, self.options, is_trained):
            plain = self.for_logps_alone()
            for head in (self, plain):
                head.score(0, 1, head.empty_scores())
            if is_trained:
                plain.score(0, 1, plain.empty_scores(), plain.empty_logit_grads(1))


class _FrozenHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: _Head) -> tuple[Tensor | None, ...]:
        head.compile_variants(is_trained=False)
        out = head.empty_scores()
        rows = (
            head.rows_within(logit_grads_gib(head.options.memory_gib, is_trained=False), min_fraction=0) or _TILE_ROWS
        )
        logit_grads = head.empty_logit_grads(rows)
        unit_grad = torch.empty_like(hidden)
        for start, stop in _chunks(0, len(hidden), rows):
            head.score(start, stop, out, logit_grads)
            values, factor = logit_grads.rows(0, stop - start)
            torch.mul(_matmul(values, head.weight), factor[:, None], out=unit_grad[start:stop])
        ctx.save_for_backward(unit_grad)
        ctx.mark_non_differentiable(*(field for field in out[1:] if field is not None))
        return tuple(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor, None]:
        (unit_grad,) = ctx.saved_tensors
        # Unless backward may run again, scale G W in place, so that memory does not grow with the tokens.
        is_kept = private.backward_keeps_graph()
        return torch.mul(unit_grad, upstream[:, None], out=torch.empty_like(unit_grad) if is_kept else unit_grad), None


class _TrainedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: _Head
    ) -> tuple[Tensor | None, ...]:
        head.compile_variants(is_trained=True)
        out = head.empty_scores()
        kept = head.rows_within(head.options.memory_gib)
        ctx.logit_grads = head.empty_logit_grads(kept) if kept else None
        head.score(0, kept, out, ctx.logit_grads)
        head.score(kept, len(hidden), out)
        # A detached weight or bias keeps its memory even if ZeRO-3 empties the parameter before backward.
        bias = None if head.bias is None else head.bias.detach()
        ctx.save_for_backward(head.hidden, head.weight.detach(), bias, head.targets)
        ctx.kernels, ctx.options = head.kernels, head.for_logps_alone().options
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

        # In float16, c * H would underflow: scale it up for the matmul, and the float32 result back down.
        is_float16 = hidden.dtype == torch.float16
        unit = upstream.abs().max().clamp(min=1e-30) / FLOAT16_SCALE if is_float16 else 1.0
        with torch.autocast(hidden.device.type, enabled=False):
            head = _Head(ctx.kernels, hidden, weight, bias, targets, ctx.options)
            for rows, (values, factor) in _logit_grads_by_chunk(ctx, head):
                coefficient = (upstream[rows] * factor)[:, None]
                if grad_hidden is not None:
                    torch.mul(_matmul(values, weight), coefficient, out=grad_hidden[rows])
                coefficient = coefficient / unit
                if wants_bias:
                    grad_bias = _matmul(values.T, coefficient.to(values.dtype), grad_bias)
                if wants_weight:
                    weighted = torch.mul(hidden[rows], coefficient, out=torch.empty_like(hidden[rows]))
                    if len(values) == len(hidden) and ctx.weight_dtype == values.dtype == torch.bfloat16:
                        grad_weight = values.T @ weighted  # a single matmul needs no float32 total
                    else:
                        grad_weight = _matmul(values.T, weighted, grad_weight)
                    del weighted
        # Returning frees G before autograd casts the float32 totals to the parameters' dtype.
        if is_float16:
            grad_weight, grad_bias = (None if total is None else total.mul_(unit) for total in (grad_weight, grad_bias))
        return grad_hidden, grad_weight, None if grad_bias is None else grad_bias[:, 0], None


def _logit_grads_by_chunk(ctx: Any, head: _Head) -> Iterator[tuple[slice, LogitGrads]]:
    """Yields the rows of G that forward kept, and then recomputes the other rows, a chunk at a time, in the same
    memory. A second backward recomputes all rows."""
    kept, ctx.logit_grads = ctx.logit_grads, None
    rows = head.rows_within(head.options.memory_gib) or _TILE_ROWS
    logit_grads = kept or head.empty_logit_grads(rows)
    unused = head.empty_scores()
    for start, stop in _chunks(0, len(head.hidden), rows):
        if start or kept is None:
            head.score(start, stop, unused, logit_grads)
        yield slice(start, stop), logit_grads.rows(0, stop - start)


def score_tokens(
    hidden: Tensor,  # [tokens, width]
    weight: Tensor,  # [vocab, width]
    bias: Tensor | None,  # [vocab]
    targets: Tensor,  # [tokens], every one inside the vocabulary
    options: HeadOptions,
) -> TokenScores:
    """Scores every given token. To avoid waiting for the GPU, it does not check `targets`."""
    dtype = matmul_dtype(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        with torch.no_grad():
            kernels = _implementation(options.choices.allows(why_plain_head, hidden.device, dtype))
            head = _Head(kernels, hidden, weight, bias, targets, options).cast(dtype)
        if torch.is_grad_enabled():
            if weight.requires_grad or (bias is not None and bias.requires_grad):
                return TokenScores(*_TrainedHead.apply(hidden, weight, bias, head))
            if hidden.requires_grad:
                return TokenScores(*_FrozenHead.apply(hidden, head))
        out = head.empty_scores()
        with torch.no_grad():
            head.score(0, len(hidden), out)
        return out
