"""A fused layer as CUDA graphs, one for its forward and one for its backward. Each takes a single launch.

All graphs share one pool of memory. In it, only the activations that a layer keeps for backward outlast a replay, so a
graph's results are copied out at once.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_pref import private
from dist_pref.kernels.layer.decoder import DecoderLayer


@functools.cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all the runs of a process, since cuBLAS never frees the workspaces that it makes for a stream."""
    return torch.cuda.Stream(device)


class Pool:
    """The graphs' memory. They must be replayed in the order of capture, and two passes may not overlap."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._handle, self._stream = torch.cuda.graph_pool_handle(), _capturing_stream(device)
        self._threads: set[int] = set()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self.passes = 0
        # One large block is reserved, which the allocator splits for rows of any length. Blocks that were allocated for
        # one row would fit only shorter rows.
        with self.capturing():
            torch.empty(size, dtype=torch.uint8, device=device)[:1].zero_()

    @staticmethod
    def is_possible() -> bool:
        """Only torch's native allocator lets graphs share memory."""
        return torch.cuda.get_allocator_backend() == "native"

    @contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Like `torch.cuda.graph`, but without waiting for the GPU or emptying the allocator's cache."""
        with torch.cuda.stream(self._stream), torch.no_grad(), torch.autocast("cuda", enabled=False):
            if threading.get_ident() not in self._threads:
                # Make cuBLAS's workspaces for this thread now. Inside the pool, they would keep it from being freed.
                self._threads.add(threading.get_ident())
                matrix = torch.zeros(16, 16, dtype=torch.float16, device=self._stream.device)
                torch.addmm(matrix[0], matrix @ matrix, matrix)
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(self._handle, capture_error_mode="thread_local")  # NCCL and saving use other threads
            try:
                yield graph
            finally:
                graph.capture_end()

    def free(self) -> None:
        """Frees all graphs at once, since newer versions of torch free cuBLAS's workspace with any one of them."""
        torch.cuda.synchronize(self._stream.device)
        while self._graphs:
            self._graphs.pop().reset()
        torch.cuda.empty_cache()


class _Graph:
    def __init__(self, pool: Pool, function: Callable[[Tensor], Sequence[Tensor]], like: Tensor) -> None:
        with pool.capturing() as self._graph:
            given = like.new_empty(like.shape)
            results = [each.contiguous() for each in function(given)]
        self._given, self._first, *self._others = map(_borrowed, (given, *results))

    def __call__(self, given: Tensor) -> list[Tensor]:
        self._given.copy_(given)
        self._graph.replay()
        return [self._first.clone(), *(private.foreach_mul(self._others, 1) if self._others else ())]


def _borrowed(tensor: Tensor) -> Tensor:
    """Returns an alias that does not own its memory, so that the pool can also give that memory to later graphs."""
    interface = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False), "version": 2}
    alias = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return alias.view(tensor.dtype).view(tensor.shape)


class GraphedLayer:
    """A layer that keeps all its activations for backward. Its backward is captured when it first runs."""

    def __init__(self, pool: Pool, layer: DecoderLayer, states: Tensor, *, keeps_casts: bool) -> None:
        self.pool, tape = pool, layer.tape
        self._has_backward = tape.keeps = bool(tape.inputs) or (states.requires_grad and torch.is_grad_enabled())
        self._forward = _Graph(pool, lambda given: [layer.forward(given)], states)
        if not keeps_casts:
            for stacked in tape.linears:
                stacked.release()
        self._backward: _Graph | DecoderLayer | None = layer if self._has_backward else None

    @property
    def is_complete(self) -> bool:
        return not isinstance(self._backward, DecoderLayer)

    def __call__(self, states: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """`inputs` are the tensors that need a gradient, in the order of `Tape.inputs`."""
        return _Node.apply(self, states, *inputs) if self._has_backward else self.forward(states)

    def forward(self, states: Tensor) -> Tensor:
        return self._forward(states)[0]

    def backward(self, upstream: Tensor) -> list[Tensor]:
        if isinstance(layer := self._backward, DecoderLayer):
            tape = layer.tape
            self._backward = _Graph(
                self.pool, lambda given: [layer.backward(given), *map(tape.gradients.pop, tape.inputs)], upstream
            )
        assert isinstance(self._backward, _Graph)
        return self._backward(upstream)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: GraphedLayer, states: Tensor, *_: Tensor) -> Tensor:
        ctx.layer, ctx.passes = layer, layer.pool.passes
        return layer.forward(states)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        del ctx.layer  # frees the layer, since the node lives on into the next micro-batch
        if layer.pool.passes != ctx.passes:
            raise RuntimeError("Another forward has overwritten this one's activations. Run each backward first.")
        return None, *layer.backward(upstream)
