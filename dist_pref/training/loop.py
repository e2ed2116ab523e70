"""The training loop: take a step, then run the hooks that are due."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from dist_pref.backends.base import Backend
from dist_pref.common.host import Pending, leave_room_outside_torch
from dist_pref.errors import UsageError
from dist_pref.training.config import Config
from dist_pref.training.loader import StepData
from dist_pref.training.progress import DataWaits, Progress
from dist_pref.training.setup.models import Models
from dist_pref.training.signals import Stopped
from dist_pref.training.step import Pass

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class RunState:
    """What hooks see. Only the loop and the built-in hooks change it; another hook may call `end_early`, or raise."""

    config: Config
    backend: Backend
    models: Models
    progress: Progress
    epoch_steps: int
    total_steps: int
    # A collective call. It returns the signal that any rank has received, or 0.
    stop_signal: Callable[[], int]
    # The run will end early, after this step's hooks.
    is_stopping: bool = False
    # Of the step that has just ended, and of its evaluation once that has run.
    metrics: dict[str, float] = field(default_factory=dict)
    eval_metrics: dict[str, float] = field(default_factory=dict)
    early_end: str = ""

    def end_early(self, cause: str) -> None:
        """Makes this step the last, once its hooks have run. Every rank must call it."""
        self.early_end = cause

    @property
    def is_last(self) -> bool:
        return self.progress.step == self.total_steps


class Hook:
    """Work between steps. Every rank calls each method at the same point, so they may use collectives."""

    # If false, the next step's first forward may already be queued when `run` is called, which keeps the GPU busy.
    # Sharded weights may then show their gathered copies.
    needs_models = False

    def start(self, state: RunState) -> None:
        """Before the first step. A resumed run catches up here on what followed its checkpoint."""

    def before_step(self, state: RunState, step: int) -> None:
        """Before any work on `step` is queued. The step before it may still be running."""

    def due(self, state: RunState, step: int) -> bool:
        """Whether to `run` after `step`. It is also asked ahead of time, and all ranks must agree."""
        return True

    def run(self, state: RunState) -> None:
        """After step `state.progress.step`."""

    def on_early_end(self, state: RunState) -> None:
        """The step has become the last after its hooks ran. This does what the last step is owed."""

    def on_stop(self, state: RunState, cause: str) -> None:
        """When a signal or bad data ends the run early."""


class _Queued(NamedTuple):
    """A step that the GPU may still be working on."""

    data: StepData
    learning_rate: float
    metrics: Pending[dict[str, float]]
    grad_norm: Pending[float]
    began: float


class Loop:
    def __init__(self, state: RunState, hooks: Sequence[Hook]) -> None:
        self._state, self._hooks = state, hooks
        self._queued: _Queued | None = None

    def run(self, steps: Iterator[StepData], learning_rate_after: Callable[[int], float]) -> None:
        try:
            for hook in self._hooks:
                hook.start(self._state)
            self._end_if_asked()
            self._take(self._stopping_on_bad_data(steps), learning_rate_after)
        except Stopped as stopped:
            self._stop(stopped.cause.name)
            raise
        except Exception:
            self._finish()  # the next step could not begin, but the last is still logged
            raise

    def _take(self, steps: Iterator[StepData], learning_rate_after: Callable[[int], float]) -> None:
        state, asked_for_data, waits = self._state, None, DataWaits(self._state.progress.train_runtime)
        for step, data in zip(range(state.progress.step + 1, state.total_steps + 1), steps, strict=False):
            # The GPU gets the start of this step before the CPU waits for the end of the last.
            began = time.perf_counter()
            if asked_for_data is not None:  # the wait for the first step's data is part of starting
                waits.add(step, began - asked_for_data, state.progress.train_runtime)
                began = asked_for_data
            training_pass = self._begin(step, data)
            if self._queued:  # its time takes in the wait
                self._finish_or_stop()
                began = time.perf_counter()
            if state.is_last:
                return

            learning_rate = learning_rate_after(step - 1)
            metrics = training_pass.run()
            self._queued = _Queued(data, learning_rate, metrics, state.backend.step(learning_rate), began)

            needs_models = any(hook.needs_models and hook.due(state, step) for hook in self._hooks)
            if step == state.total_steps:
                self._finish()
            elif needs_models or state.stop_signal():
                self._finish_or_stop()
            if state.is_last:
                return
            asked_for_data = time.perf_counter()

    def _begin(self, step: int, data: StepData) -> Pass:
        state, config = self._state, self._state.config
        for hook in self._hooks:
            hook.before_step(state, step)
        # Seeded for each step, so that a checkpoint needs no random state for dropout.
        seeds = np.random.SeedSequence([config.seed, step - 1, state.backend.world.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        return Pass(data.batched, data.indices, state.models, state.backend, config, trains=True)

    def _finish_or_stop(self) -> None:
        self._wait()
        signal = self._state.stop_signal()
        self._state.is_stopping = bool(signal)
        self._run_hooks()
        if signal:
            raise Stopped(signal)

    def _finish(self) -> None:
        if self._queued:
            self._wait()
            self._run_hooks()

    def _wait(self) -> None:
        """Waits for the queued step, and counts it."""
        progress, queued, self._queued = self._state.progress, self._queued, None
        assert queued
        grad_norm, metrics = queued.grad_norm(), queued.metrics()
        lengths = queued.data.batched.data.lengths[queued.data.indices]
        progress.add_step(metrics, lengths, time.perf_counter() - queued.began)
        self._state.metrics = metrics
        progress.stream = queued.data.position
        progress.last_step = {"grad_norm": grad_norm, "learning_rate": queued.learning_rate, "epoch": queued.data.epoch}
        progress.skipped_in_a_row = 0 if math.isfinite(grad_norm) else progress.skipped_in_a_row + 1
        if progress.skipped_in_a_row:
            progress.skipped_steps += 1
            logger.warning("Step %d was skipped: its gradient is not finite.", progress.step)
        elif graphs := self._state.models.policy.graphs:
            graphs.begin()

    def _run_hooks(self) -> None:
        state = self._state
        state.eval_metrics = {}
        for hook in self._hooks:
            if hook.due(state, state.progress.step):
                if hook.needs_models and state.config.on_gpu:  # NCCL allocates for the first collective of each kind
                    leave_room_outside_torch(state.backend.world.device)
                hook.run(state)
        self._end_if_asked()

    def _end_if_asked(self) -> None:
        state = self._state
        if not state.early_end or state.is_last:
            return
        if not state.progress.step:
            raise UsageError(f"The run was ended by {state.early_end} before its first step.")
        logger.info("The run is ended after step %d by %s.", state.progress.step, state.early_end)
        state.total_steps = state.progress.step
        for hook in self._hooks:
            hook.on_early_end(state)

    def _stopping_on_bad_data(self, steps: Iterator[StepData]) -> Iterator[StepData]:
        """A stream's bad rows are only found when they are reached."""
        try:
            yield from steps
        except UsageError:
            self._state.is_stopping = True
            self._finish()
            self._stop("a fault in the data")
            raise

    def _stop(self, cause: str) -> None:
        for hook in self._hooks:
            hook.on_stop(self._state, cause)
