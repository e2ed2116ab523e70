"""What the backends built on torch's own wrappers share: the optimizer step and the checkpoint."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from dist_pref.backends.base import Backend
from dist_pref.backends.optimizer import build_optimizer, step_fused
from dist_pref.errors import UsageError
from dist_pref.host import read_later

# As in torch's GradScaler, which cannot serve here: it needs a variant for each way of sharding.
_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE = 2.0**16, 2000
_TRAINED_ONLY = StateDictOptions(ignore_frozen_params=True, strict=False)


class TorchEngine(Backend):
    state_format = "torch.distributed.checkpoint"
    # The ranks whose gradient shards make up one whole gradient.
    _shard_group: dist.ProcessGroup | None = None

    @abstractmethod
    def _wrap_trained(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module: ...

    def wrap_policy(self, model: nn.Module, layers: list[nn.Module]) -> nn.Module:
        self._policy = self._wrap_trained(model, layers)
        self._optimizer = build_optimizer(self._policy, self.options)
        self._loss_scale = _FIRST_LOSS_SCALE if self.options.fp16 else 1.0
        self._finite_steps = 0
        return self._policy

    def backward(self, loss: Tensor) -> None:
        (loss * self._loss_scale).backward()

    def _local(self, gradient: Tensor) -> Tensor:
        return gradient

    def step(self, learning_rate: float) -> float:
        return self.queue_step(learning_rate)()

    @torch.no_grad()
    def queue_step(self, learning_rate: float) -> Callable[[], float]:
        groups = self._optimizer.param_groups
        gradients = [self._local(p.grad) for group in groups for p in group["params"] if p.grad is not None]
        gradients = [gradient for gradient in gradients if gradient.numel()]
        norms = torch._foreach_norm(gradients, 2, dtype=torch.float32) if gradients else [torch.zeros(())]
        squared = torch.stack(norms).double().square().sum().to(self.world.device)
        if self._shard_group is not None:
            dist.all_reduce(squared, group=self._shard_group)
        norm = squared.sqrt() / self._loss_scale
        read_norm = read_later(norm)

        limit = self.options.max_grad_norm or math.inf
        divisor = ((norm + 1e-6) / limit).clamp(min=1).mul(self._loss_scale).float()
        for group in groups:
            group["lr"] = learning_rate
        if self._optimizer.defaults["fused"] and self.options.cpu_offload == "none":
            # The kernel divides or skips by itself, so the norm is read after it is queued.
            step_fused(self._optimizer, self._local, divisor, norm.isfinite())
        elif math.isfinite(read_norm()):
            if gradients and (factor := 1 / divisor.item()) != 1:
                torch._foreach_mul_(gradients, factor)
            self._optimizer.step()
        self._optimizer.zero_grad()
        if self.options.fp16:
            self._update_loss_scale(math.isfinite(read_norm()))
        return read_norm

    def _update_loss_scale(self, is_finite: bool) -> None:
        self._finite_steps = self._finite_steps + 1 if is_finite else 0
        if not is_finite:
            self._loss_scale /= 2
        elif self._finite_steps % _STEPS_TO_DOUBLE == 0:
            self._loss_scale *= 2

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._policy, self._optimizer, options=_TRAINED_ONLY)
        scaling = torch.tensor([self._loss_scale, self._finite_steps], dtype=torch.float64)
        return {"model": model, "optimizer": optimizer, "loss_scaling": scaling}

    def save_state(self, folder: Path) -> None:
        with _failing_as(OSError):
            dcp.save(self._state(), checkpoint_id=folder, no_dist=self.name == "single")

    def load_state(self, folder: Path) -> None:
        state = self._state()
        # A weight that has had no gradient has no optimizer state there, and keeps this fresh one.
        for moments in state["optimizer"].get("state", {}).values():
            moments.get("step", torch.zeros(())).zero_()
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        with _failing_as(lambda cause: UsageError(f"Cannot read {folder}: {cause}")):
            dcp.load(state, checkpoint_id=folder, planner=planner, no_dist=self.name == "single")
        stored = planner.metadata.state_dict_metadata if planner.metadata else {}
        if absent := [name for name in state["model"] if f"model.{name}" not in stored]:
            raise UsageError(f"Cannot read {folder}: it lacks the weight {absent[0]}.")
        set_state_dict(
            self._policy,
            self._optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=_TRAINED_ONLY,
        )
        self._loss_scale, self._finite_steps = state["loss_scaling"].tolist()


@contextmanager
def _failing_as(kind: Callable[[str], Exception]) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise kind(str(cause.__context__ or cause)) from error
