"""The keys that say where and in what precision a run computes, and how it updates."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator

from dist_pref.errors import UsageError
from dist_pref.options import Options


class BackendOptions(Options):
    """Devices and precision"""

    backend: Literal["auto", "single"] = "auto"
    """How the work is spread over processes."""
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


class OptimizerOptions(Options):
    """Optimizer"""

    optim: Literal["adamw_torch_fused", "adamw_torch", "adamw", "sgd"] = "adamw_torch_fused"
    """The three AdamW names give the same update; all but `adamw_torch` use the fused kernel."""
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
            if self.optim == "sgd" and self.is_changed(key):
                raise UsageError(f"{key} has no effect with optim: sgd; remove it.")
        return self
