"""Holds the *masters*: the exact values of trained weights whose forward computes in 16 bits.

The forward must see each master rounded by the rule of `kernels.rounding`, which adds a small fixed shift and then
rounds to nearest. A weight is held in one of three ways:

- In float32, with the shift added. The usual cast by autocast, FSDP or DeepSpeed then completes the rule.
- In bfloat16 and rounded, under `dtype: bfloat16`. The optimizer's state has the remainder.
- In float32 and rounded, with a separate shifted master. This is for weights that autocast does not cast, as in norms.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dist_pref import private
from dist_pref.kernels.rounding import Run, phase_of, shift_


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Masters:
    """Here a `parameter` is a tensor that the optimizer steps: a weight, its shard, or one of ZeRO's flat buffers."""

    def __init__(self, compute_dtype: torch.dtype | None) -> None:
        # Without mixed precision, only bfloat16 weights are rounded.
        self.dtype = compute_dtype or torch.bfloat16
        # For each parameter, the stretches of it that belong to one weight each.
        self.runs: dict[Tensor, tuple[Run, ...]] = {}
        # The names of the shifted weights, including those of which this rank holds no part.
        self.shifted_names: set[str] = set()
        self._separate: dict[Tensor, Tensor] = {}
        self._separate_by_name: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, name: str, parameter: Tensor, *, start: int = 0, place: slice = slice(0, None)) -> None:
        """Registers and shifts `parameter[place]`, which holds the elements of the weight `name` from `start` on."""
        values = local_shard(parameter).view(-1)[place]
        run = Run(place.start, len(values), phase_of(name, start))
        self.runs[parameter] = (*self.runs.get(parameter, ()), run)
        if parameter.dtype == torch.float32:
            self.shifted_names.add(name)
            shift_(values, run.phase, self.dtype)

    def add_separate(self, name: str, parameter: Tensor) -> None:
        """Gives a weight a separate master, and rounds the weight itself."""
        self.add(name, parameter)
        self._separate[parameter] = self._separate_by_name[name] = parameter.detach().clone()
        self.round_into_weights([parameter])

    def stepped(self, parameter: Tensor) -> Tensor:
        """Returns the tensor that an update changes: the separate master, or else the parameter's local shard."""
        return self._separate[parameter] if parameter in self._separate else local_shard(parameter)

    @torch.no_grad()
    def round_into_weights(self, parameters: Iterable[Tensor]) -> None:
        """Copies the separate masters, rounded, into their weights. Call it after an update."""
        if weights := [parameter for parameter in parameters if parameter in self._separate]:
            masters, sizes = [self._separate[weight].view(-1) for weight in weights], list(map(Tensor.numel, weights))
            rounded = torch.cat(masters).to(self.dtype).float().split(sizes)
            private.foreach_copy_([weight.view(-1) for weight in weights], rounded)

    def exact(self, name: str, whole: Tensor) -> Tensor:
        """Returns the unshifted master of a float32 weight, given the `whole` weight as the ranks hold it."""
        if name not in self.shifted_names:
            return whole
        return shift_(self._separate_by_name.get(name, whole).clone(), phase_of(name), self.dtype, undo=True)

    @contextmanager
    def unshifted(self, parameters: Collection[Tensor]) -> Iterator[None]:
        """Within this context the `stepped` tensors hold unshifted masters, which other code may read or change."""
        self._shift(parameters, undo=True)
        try:
            yield
        finally:
            self._shift(parameters, undo=False)

    @contextmanager
    def in_parameters(self) -> Iterator[None]:
        """Within this context the float32 parameters themselves hold unshifted masters, as checkpoints store them."""
        try:
            with self.unshifted(self.runs):
                for parameter, master in self._separate.items():
                    parameter.detach().copy_(master)
                yield
                for parameter, master in self._separate.items():
                    master.copy_(parameter.detach())
        finally:
            self.round_into_weights(self._separate)

    @torch.no_grad()
    def _shift(self, parameters: Iterable[Tensor], *, undo: bool) -> None:
        for parameter in parameters:
            if parameter.dtype == torch.float32:
                for run in self.runs.get(parameter, ()):
                    shift_(self.stepped(parameter).view(-1)[run.place], run.phase, self.dtype, undo=undo)
