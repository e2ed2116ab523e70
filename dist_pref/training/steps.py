"""The steps of a run: update, save, evaluate, log. Saving comes first, so that what follows can cost no work."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dist_pref.backends.base import Backend
from dist_pref.backends.schedule import in_steps
from dist_pref.data.pairs import PairDataset
from dist_pref.errors import UsageError
from dist_pref.training.checkpoints import CheckpointWriter
from dist_pref.training.config import Config
from dist_pref.training.evaluation import score_dataset
from dist_pref.training.feeds import Step
from dist_pref.training.models import Models
from dist_pref.training.passes import Begun, begin_pairs, queue_pairs
from dist_pref.training.reference_sync import move_reference
from dist_pref.training.reporting import Progress, Reporter
from dist_pref.training.stopping import Stopped

logger = logging.getLogger(__name__)

# Loss scaling may need 16 halvings to find its level.
_MOST_SKIPS_IN_A_ROW = 20
# Between the log-probs of equal models, relative. Other batch shapes round differently in 16 bits.
_LARGEST_FIRST_GAP = 0.01


class _Queued(NamedTuple):
    """A step that the device may still be working on."""

    step: Step
    learning_rate: float
    read_grad_norm: Callable[[], float]
    read_metrics: Callable[[], dict[str, float]]
    began: float


@dataclass(kw_only=True)
class Steps:
    config: Config
    backend: Backend
    models: Models
    eval_data: PairDataset | None
    progress: Progress
    reporter: Reporter
    checkpoints: CheckpointWriter | None
    epoch_steps: int
    total_steps: int
    saved_step: int
    # All three are collective calls. The first gives the signal that any rank has had, or 0.
    stop_signal: Callable[[], int]
    save_model: Callable[[], None]
    save_unfinished_model: Callable[[], Path]
    _queued: _Queued | None = None
    _has_evaluated: bool = False

    def run(self, steps: Iterator[Step], learning_rate_after: Callable[[int], float]) -> None:
        try:
            if self.eval_data and self.config.eval_on_start and not self.progress.step:
                self.reporter.write(0, self._evaluate(self.eval_data))
            if self.progress.step_metrics and not self._is_last:  # resumed at a step that has no line yet
                self._log()
            self._take(steps, learning_rate_after)
            self._end()
        except Stopped as stopped:
            self._stop(stopped.cause.name)
            raise

    def _take(self, steps: Iterator[Step], learning_rate_after: Callable[[int], float]) -> None:
        try:
            numbers, asked_for_data = range(self.progress.step + 1, self.total_steps + 1), 0.0
            for number, step in zip(numbers, self._saving_on_bad_data(steps), strict=False):
                # The device gets the start of this step before the host waits for the end of the last.
                began, begun = time.perf_counter(), self._begin(step, number)
                if self._queued:
                    self._finish(data_seconds=began - asked_for_data)
                    began = time.perf_counter()
                self._queued = self._update(step, begun, learning_rate_after(self.progress.step), began)
                del begun  # it may hold images
                if self._needs_models_after(number) or self.stop_signal():
                    self._finish()
                asked_for_data = time.perf_counter()
        except Exception:
            if self._queued:  # the next step could not begin, but the last is still logged
                self._wait()
                self._log()
            raise

    def _end(self) -> None:
        try:
            self._write_checkpoint()
        except UsageError as error:  # the model is smaller, and is what the run is for
            logger.warning("The last step has no checkpoint: %s", error)
        self.save_model()
        if self.progress.step_metrics:
            self._log()

    @property
    def _is_last(self) -> bool:
        return self.progress.step == self.total_steps

    def _needs_models_after(self, step: int) -> bool:
        return (
            step == self.total_steps
            or self._syncs_after(step)
            or self._evaluates_after(step)
            or self._saves_after(step)
        )

    def _syncs_after(self, step: int) -> bool:
        return self.config.sync_ref_model and step % self.config.ref_model_sync_steps == 0

    def _evaluates_after(self, step: int) -> bool:
        every = self.config.steps_between_evaluations(self.epoch_steps, self.total_steps)
        return bool(self.eval_data) and (step == self.total_steps or step % every == 0)

    def _saves_after(self, step: int) -> bool:
        return self.config.saves_after(step, self.epoch_steps, self.total_steps)

    def _check_for_stop(self) -> None:
        if number := self.stop_signal():
            raise Stopped(number)

    def _saving_on_bad_data(self, steps: Iterator[Step]) -> Iterator[Step]:
        """A stream shows its faults only when they are reached."""
        try:
            yield from steps
        except UsageError:
            if self._queued:
                self._wait()
                self._save()
                self._log()
            self._stop("a fault in the data")
            raise

    def _stop(self, cause: str) -> None:
        if self._is_last:
            outcome = "the model is saved, but not evaluated"
        elif self.checkpoints:
            self._save()
            outcome = "resume_from_checkpoint: true goes on"
        else:
            outcome = "save_strategy is no, so it is lost"
        logger.warning("Stopped by %s after step %d; %s.", cause, self.progress.step, outcome)

    def _save(self, *, is_temporary: bool = False) -> None:
        """Without a checkpoint the run cannot go on safely, but its weights may still fit on the disk."""
        try:
            self._write_checkpoint(is_temporary=is_temporary)
        except UsageError as error:
            try:
                folder = self.save_unfinished_model()
            except UsageError:
                raise error from None
            raise UsageError(f"{error} The model as of step {self.progress.step} is in {folder}.") from error

    def _write_checkpoint(self, *, is_temporary: bool = False) -> None:
        if self.checkpoints and self.saved_step < self.progress.step:
            self.checkpoints.save(self.progress, self.reporter.lines)
            self.saved_step = self.progress.step
            # While steps are skipped the run may have diverged, and an older checkpoint be the last good one.
            if not is_temporary and not self.progress.skipped_in_a_row:
                self.checkpoints.keep_to_limit()

    def _begin(self, step: Step, number: int) -> Begun:
        config, backend = self.config, self.backend
        # Seeded anew for each step, so that dropout needs no state in a checkpoint.
        torch.manual_seed(
            int(np.random.SeedSequence([config.seed, number - 1, backend.world.rank]).generate_state(1)[0])
        )
        return begin_pairs(step.data, step.indices, config.train_batching, self.models, backend, config)

    def _update(self, step: Step, begun: Begun, learning_rate: float, began: float) -> _Queued:
        config, backend = self.config, self.backend
        read_metrics = queue_pairs(
            step.data, step.indices, config.train_batching, self.models, backend, config, None, begun
        )
        return _Queued(step, learning_rate, backend.queue_step(learning_rate), read_metrics, began)

    def _finish(self, data_seconds: float = 0.0) -> None:
        """Waits for the queued step, and does what follows it. What follows the last is left to `_end`."""
        self._wait(data_seconds)
        if self._is_last:
            return
        stop_signal = self.stop_signal()
        if stop_signal or self._saves_after(self.progress.step):
            self._save()
        self._log()
        if stop_signal:
            raise Stopped(stop_signal)

    def _wait(self, data_seconds: float = 0.0) -> None:
        """Waiting for data is not the step's time."""
        config, models, queued, self._queued = self.config, self.models, self._queued, None
        assert queued
        grad_norm, metrics = queued.read_grad_norm(), queued.read_metrics()
        self._count(queued.step, metrics, grad_norm, time.perf_counter() - queued.began - data_seconds)
        self.progress.last_step = {
            "grad_norm": grad_norm,
            "learning_rate": queued.learning_rate,
            "epoch": queued.step.epoch,
        }
        if models.reference and self._syncs_after(self.progress.step):
            move_reference(models.policy.wrapper, models.reference.wrapper, config.ref_model_mixup_alpha, self.backend)

    def _count(self, step: Step, metrics: dict[str, float], grad_norm: float, seconds: float) -> None:
        progress = self.progress
        prompt, chosen, rejected = step.data.lengths[step.indices].sum(0).tolist()
        progress.add_step(metrics, prompt, chosen + rejected, seconds)
        progress.stream = step.position
        self.reporter.show_step(progress)

        if progress.step == 1:
            self._check_equal_start(metrics)
        progress.skipped_in_a_row = 0 if math.isfinite(grad_norm) else progress.skipped_in_a_row + 1
        if progress.skipped_in_a_row:
            progress.skipped_steps += 1
            logger.warning("Step %d was skipped: its gradient is not finite.", progress.step)
        ends_diverged = progress.step == self.total_steps and 2 * progress.skipped_in_a_row > progress.step
        if progress.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW or ends_diverged:
            raise UsageError(
                f"The gradient was not finite in {progress.skipped_in_a_row} steps in a row. "
                "Start a new run with a lower learning_rate, or with bf16 or float32 in place of fp16."
            )

    def _check_equal_start(self, metrics: dict[str, float]) -> None:
        config, models = self.config, self.models
        is_equal = models.policy_fingerprint == models.reference_fingerprint and config.disable_dropout
        gap = metrics["rewards/chosen"] / config.beta
        if (
            is_equal
            and config.preference_losses[0].needs_reference
            and abs(gap) > _LARGEST_FIRST_GAP * (1 - metrics["logps/chosen"])
        ):
            logger.warning(
                "Policy and reference have equal weights, but their log-probs differ by %.3g; run `dist-pref check`.",
                gap,
            )

    def _log(self) -> None:
        config, step = self.config, self.progress.step
        is_log_step = self._is_last or step % in_steps(config.logging_steps, self.total_steps) == 0
        scores = {}
        if self.eval_data and self._evaluates_after(step):
            scores = self._evaluate(self.eval_data)
            scores["eval_num_tokens"] = self.progress.num_tokens  # TRL repeats the training's count
        if scores or is_log_step or (step == 1 and config.logging_first_step):
            self.reporter.write(step, self.progress.summarise() | scores)

    def _evaluate(self, data: PairDataset) -> dict[str, float]:
        """What fails in an evaluation, such as memory, tends to fail in the first, and then ranks cannot save together.

        So the first has a checkpoint before it even if none is due. That one is deleted once the evaluation has passed.
        """
        self._check_for_stop()
        saved_step = self.saved_step
        if not self._has_evaluated and not self._is_last:
            self._save(is_temporary=True)
        scores = score_dataset(data, self.models, self.backend, self.config, self._check_for_stop)
        if self.checkpoints and self.saved_step != saved_step:
            self.checkpoints.withdraw(self.saved_step)
            self.saved_step = saved_step
        # Before the first step, the optimizer's state takes no memory yet.
        self._has_evaluated = self.progress.step > 0
        return scores
