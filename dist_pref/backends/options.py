"""The keys that say where and in what precision a run computes, and how it updates."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator

from dist_pref.backends.schedule import ScheduleOptions
from dist_pref.errors import UsageError
from dist_pref.options import Options


class BackendOptions(Options):
    """Devices and precision"""

    backend: Literal["auto", "single", "ddp", "fsdp", "fsdp2", "zero1", "zero2", "zero3"] = "auto"
    """How the work is spread over the launched processes."""
    sequence_parallel_size: int = Field(default=1, ge=1)
    """Split each micro-batch's tokens over a group of this many processes. Batch sizes then count a group's pairs."""
    cpu_offload: Literal["none", "optimizer", "all"] = "none"
    """Keep the optimizer state (ZeRO), or the weights too (`fsdp2`, `zero3`), in host memory."""
    # With groups of one, FSDP stops sharding and no longer averages the gradients across the groups.
    fsdp_shard_size: int | None = Field(default=None, ge=2)
    """Hybrid sharding: shard over groups of this many processes, usually a node, and replicate across the groups."""
    deepspeed: str | None = None
    """A DeepSpeed JSON file to use in place of the bundled one. Its stage chooses the backend."""
    ddp_find_unused_parameters: bool = False
    """Let `ddp` train a model of which some parameters get no gradient."""
    ddp_timeout: int = Field(default=1800, ge=1)
    """Seconds that a process waits for the others in a collective. Loading and saving have no limit."""
    use_cpu: bool = False
    """Run on the CPU even if there is a GPU."""
    bf16: bool | None = None
    """Compute in bfloat16, with weights and optimizer state in `dtype`. If unset: on with a GPU that has it."""
    fp16: bool = False
    """Compute in float16, with loss scaling."""

    @property
    def on_gpu(self) -> bool:
        return not self.use_cpu and torch.cuda.is_available()

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """None without mixed precision."""
        if self.fp16:
            return torch.float16
        by_default = self.bf16 is None and self.on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if self.bf16 or by_default else None

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        if self.bf16 and self.fp16:
            raise UsageError("bf16 and fp16 are both set; choose one.")
        return self

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        zero = ("zero1", "zero2", "zero3")
        served_by = {
            "cpu_offload": zero if self.cpu_offload == "optimizer" else ("fsdp2", "zero3"),
            "fsdp_shard_size": ("fsdp", "fsdp2"),
            "deepspeed": zero,
            "ddp_find_unused_parameters": ("ddp",),
        }
        changed = {key: backends for key, backends in served_by.items() if self.is_changed(key)}
        for key, backends in changed.items():
            if self.backend not in ("auto", *backends):
                raise UsageError(
                    f"{key}: {getattr(self, key)} does not apply to backend {self.backend}. "
                    f"Remove it, or use: {', '.join(backends)}."
                )
        if changed and not set.intersection(*map(set, changed.values())):
            raise UsageError(f"No backend takes {' and '.join(changed)} together; remove one.")
        return self


class OptimizerOptions(Options):
    """Optimizer"""

    optim: Literal["adamw_torch_fused", "adamw_torch", "adamw", "sgd"] = "adamw_torch_fused"
    """The three AdamW names give the same update; all but `adamw_torch` use a fused kernel."""
    learning_rate: float = Field(default=1e-6, ge=0)
    """The peak learning rate."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Applies to all weights but biases and norms."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    """AdamW's first decay rate."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """AdamW's second decay rate."""
    adam_epsilon: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Clip the gradient to this norm; 0 is off."""

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        for key in ("adam_beta1", "adam_beta2", "adam_epsilon"):
            if self.optim == "sgd" and self.is_given(key):
                raise UsageError(f"{key} has no effect with optim: sgd; remove it.")
        return self


class EngineOptions(ScheduleOptions, OptimizerOptions, BackendOptions):
    """All the keys that a backend reads."""
