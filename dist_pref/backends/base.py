"""What the training loop asks of a backend. Every rank makes the same calls, whatever its data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from dist_pref.backends.masters import Masters
from dist_pref.backends.traits import Traits
from dist_pref.common.host import Pending
from dist_pref.kernels.rounding import follows_the_rule, rounded
from dist_pref.parallel.world import World

Hold = Callable[[Tensor], Tensor]
# Writes what has been copied. It may run in another thread, with a gloo group that nothing else uses.
Write = Callable[[ProcessGroup | None], None]


class Backend(ABC):
    def __init__(self, traits: Traits, world: World) -> None:
        self.traits, self.world = traits, world
        self.name, self.options = traits.name, traits.options
        self.shards_weights, self.casts_weights = traits.shards_weights, traits.casts_weights
        self.compute_dtype = traits.options.compute_dtype
        self._policy: Any = None
        self._masters = Masters(self.compute_dtype)
        # The exact values of a moving reference's rounded weights. Only rank 0 has the tensors, on its host.
        self._reference_masters: dict[str, Tensor | None] = {}

    @abstractmethod
    def wrap_policy(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        """Broadcast rank 0's weights, shard them by `layers`, build the optimizer, and return the module to call."""

    @abstractmethod
    def wrap_frozen(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        """The same for a model that is only scored. It computes exactly as the policy does."""

    def keep_masters_of(self, reference: nn.Module, hold: Hold) -> None:
        """Before wrapping a reference that will be written: a small move would be lost in its rounded weights."""
        for name, weight in self._rounded_weights(reference).items():
            # A copy, since the policy may share the loaded weights.
            master = hold(weight.detach().to("cpu", torch.float32, copy=True)) if self.world.is_main else None
            self._reference_masters[name] = master

    def _rounded_weights(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Those of which forwards see 16-bit values."""
        dtypes = (torch.bfloat16, torch.float32) if self.compute_dtype else (torch.bfloat16,)
        named = model.named_parameters()
        return {name: weight for name, weight in named if weight.dtype in dtypes and follows_the_rule(name)}

    def _round_in_place(self, weights: dict[str, nn.Parameter]) -> None:
        """For frozen weights that stay in their dtype."""
        for name, weight in weights.items():
            if not weight.requires_grad and weight.dtype != self._masters.dtype:
                weight.data.copy_(rounded(weight.data, name, self._masters.dtype))

    def why_weights_unreadable(self, module: nn.Module) -> str | None:
        """Why fused code could not read the weights within `module`, a decoder layer or a part, once it is wrapped."""
        return None

    def gather_whole(self, layers: list[nn.Module]) -> None:  # noqa: B027
        """Before wrapping: these layers always run, in this order, and read their modules' weights directly."""

    def leave_in_float32(self, names: Collection[str]) -> None:  # noqa: B027  (most backends cast all weights)
        """Before wrapping: these weights are served in float32, so they need no rounding."""

    def release(self, wrapper: nn.Module) -> None:  # noqa: B027  (most backends hold nothing)
        """Let go of a frozen model, so that its memory can be collected."""

    def close(self) -> None:  # noqa: B027
        """End the run: free what would outlive it, and undo what the backend has done to the process."""

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.world.device.type, self.compute_dtype, enabled=self.compute_dtype is not None)

    def whole_pass(
        self, wrappers: Sequence[nn.Module], needed_bytes: float, *, accumulates: bool, continues: bool = False
    ) -> AbstractContextManager[Any]:
        """Encloses all the micro-batches of a step or an evaluation, through which no weight changes.

        The policy's wrapper comes first. The largest micro-batch takes `needed_bytes`, which is the same on all ranks.
        If the pass `continues`, this is only its start, and the next call will enclose the rest.
        """
        return nullcontext()

    def micro_batch(self, *, is_last: bool) -> AbstractContextManager[Any]:
        """Encloses the forward and backward of one of a step's micro-batches."""
        return nullcontext()

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Gradients are summed over micro-batches and averaged over ranks."""

    @abstractmethod
    def step(self, learning_rate: float) -> Pending[float]:
        """Clip and update, unless the gradient's norm is not finite. Returns that norm."""

    def learning_rates(self, total_steps: int) -> Callable[[int], float]:
        return self.options.learning_rates(self.options.learning_rate, total_steps)

    def full_parameters(
        self, wrapper: nn.Module, *, only_trained: bool = False, write: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """Each parameter's name and master, gathered a few at a time and valid until the next is asked for.

        With `write`, which is for a moving reference, every rank makes the same change to them in place.
        """
        for name, held in self._gathered(wrapper, only_trained=only_trained, write=write):
            if wrapper is self._policy:
                yield name, self._master_of(name, held)
            elif name not in self._reference_masters:
                yield name, held
            else:
                master, whole = self._reference_masters[name], torch.empty_like(held, dtype=torch.float32)
                yield name, self.world.from_main(whole if master is None else whole.copy_(master))
                if write:
                    held.copy_(rounded(whole, name, self._masters.dtype))
                if write and master is not None:
                    master.copy_(whole)

    @abstractmethod
    def _gathered(self, wrapper: nn.Module, *, only_trained: bool, write: bool) -> Iterator[tuple[str, Tensor]]:
        """As `full_parameters`, with the values as the ranks hold them."""

    def _master_of(self, name: str, held: Tensor) -> Tensor:
        return self._masters.exact(name, held)

    def weights_on_main(self, wrapper: nn.Module, *, only_trained: bool = False) -> dict[str, Tensor]:
        """Copies of the masters on rank 0's host; empty on the other ranks."""
        weights = self.full_parameters(wrapper, only_trained=only_trained)
        return {name: weight.to("cpu", copy=True) for name, weight in weights if self.world.is_main}

    @property
    @abstractmethod
    def state_format(self) -> str:
        """A checkpoint can be loaded wherever this is the same."""

    @abstractmethod
    def save_state(self, folder: Path) -> None:
        """Write the trained weights and the optimizer's state, or raise `OSError`. Ranks may differ in `folder`."""

    @abstractmethod
    def stage_state(self, folder: Path) -> Write:
        """Copy to host memory what `save_state` would write."""

    @abstractmethod
    def load_state(self, folder: Path) -> None: ...
