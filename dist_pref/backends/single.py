"""One process on one device."""

import math
import os
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from dist_pref.backends.optimizer import build_optimizer
from dist_pref.backends.options import BackendOptions, OptimizerOptions
from dist_pref.errors import UsageError


class Single:
    def __init__(self, options: BackendOptions) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError(
                "Several processes were launched, but the backend runs in one; start it without a launcher."
            )
        self.device = torch.device("cuda", torch.cuda.current_device()) if options.on_gpu else torch.device("cpu")
        self.compute_dtype = options.compute_dtype
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=options.fp16)

    def prepare_training(self, model: nn.Module, options: OptimizerOptions) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = build_optimizer(model, options)
        self._max_grad_norm = options.max_grad_norm

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype is not None)

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self, learning_rate: float) -> float:
        """Update the weights, unless the gradient's norm, which is returned, is not finite."""
        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        grad_norm = norm.item()
        if math.isfinite(grad_norm):
            if 0 < self._max_grad_norm < grad_norm:
                nn.utils.clip_grads_with_norm_(self._parameters, self._max_grad_norm, norm)
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate
            self._optimizer.step()
        self._scaler.update()
        self._optimizer.zero_grad()
        return grad_norm
