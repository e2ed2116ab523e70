"""How long a run is, and its learning rate at each step."""

import math
from collections.abc import Callable
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from transformers import get_scheduler

from dist_pref.errors import UsageError
from dist_pref.options import Options


def in_steps(steps_or_share: float, total_steps: int) -> int:
    return int(steps_or_share) if steps_or_share >= 1 else math.ceil(steps_or_share * total_steps)


def check_steps_or_share(key: str, value: float | None) -> None:
    if value is not None and value > 1 and value % 1:
        raise UsageError(f"{key} is {value}; give a whole number of steps, or a share of the run below 1.")


class ScheduleOptions(Options):
    """Batches and schedule"""

    per_device_train_batch_size: int = Field(default=8, ge=1)
    """Pairs in one micro-batch of one process, or of one sequence group."""
    gradient_accumulation_steps: int = Field(default=1, ge=1)
    """Micro-batches in one step."""
    max_tokens_per_batch: int | None = Field(default=None, ge=1)
    """Regroup each step's pairs into balanced micro-batches of at most this many tokens per process or group."""
    num_train_epochs: float = Field(default=3.0, gt=0)
    """Passes over the data."""
    max_steps: int = Field(default=-1, ge=-1)
    """If positive, the number of steps, in place of `num_train_epochs`."""
    train_sampling_strategy: Literal["random", "sequential"] = "random"
    """Shuffle each epoch, or keep the file's order."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """Fixes the data order and every random draw."""
    lr_scheduler_type: Literal[
        "linear", "cosine", "cosine_with_restarts", "cosine_with_min_lr", "polynomial",
        "constant", "constant_with_warmup", "inverse_sqrt", "warmup_stable_decay",
    ] = "linear"  # fmt: skip
    """One of transformers' schedules."""
    lr_scheduler_kwargs: dict[str, Annotated[int | float | str, Field(union_mode="left_to_right")]] = {}
    """Its extra arguments, such as `{min_lr_rate: 0.1}`."""
    warmup_steps: float = Field(default=0, ge=0)
    """Steps of linear warm-up; below 1, a share of the run."""

    @property
    def shuffle_seed(self) -> int | None:
        return self.seed if self.train_sampling_strategy == "random" else None

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.max_steps if self.max_steps > 0 else math.ceil(self.num_train_epochs * steps_per_epoch)

    def learning_rates(self, peak: float, total_steps: int) -> Callable[[int], float]:
        """The learning rate after a number of steps. It has no state, so a resumed run needs none."""
        try:
            scheduler = get_scheduler(
                self.lr_scheduler_type,
                torch.optim.SGD([torch.zeros(())], lr=peak),
                in_steps(self.warmup_steps, total_steps),
                total_steps,
                self.lr_scheduler_kwargs,
            )
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UsageError(f"lr_scheduler_kwargs do not fit {self.lr_scheduler_type}: {error}") from error
        return lambda step: peak * scheduler.lr_lambdas[0](step)

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        check_steps_or_share("warmup_steps", self.warmup_steps)
        if self.max_steps == 0:
            raise UsageError("max_steps is 0; give a positive number, or -1 to go by num_train_epochs.")
        if self.lr_scheduler_type == "constant" and self.warmup_steps:
            raise UsageError("The constant schedule has no warm-up; use lr_scheduler_type: constant_with_warmup.")
        if self.lr_scheduler_type.startswith("constant") and self.lr_scheduler_kwargs:
            raise UsageError(f"{self.lr_scheduler_type} takes no lr_scheduler_kwargs; remove them.")
        return self
