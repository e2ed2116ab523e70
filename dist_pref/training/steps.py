"""The steps of a run: update, log, evaluate, save."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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
    _queued: _Queued | None = None

    def run(
        self, steps: Iterator[Step], learning_rate_after: Callable[[int], float], is_asked_to_stop: Callable[[], bool]
    ) -> None:
        config, models, progress = self.config, self.models, self.progress
        if self.eval_data and config.eval_on_start and not progress.step:
            self.reporter.write(0, score_dataset(self.eval_data, models, self.backend, config))
        if progress.step == self.total_steps and progress.step_metrics:  # resumed at a step that was not logged
            self._log({})
        try:
            numbers, asked_for_data = range(progress.step + 1, self.total_steps + 1), 0.0
            for number, step in zip(numbers, self._saving_on_bad_data(steps), strict=False):
                # The device gets the start of this step before the host waits for the end of the last.
                began, begun = time.perf_counter(), self._begin(step, number)
                if self._queued:
                    self._finish(data_seconds=began - asked_for_data)
                    self._stop_if(is_asked_to_stop())
                    began = time.perf_counter()
                self._queued = self._update(step, begun, learning_rate_after(progress.step), began)
                del begun  # it may hold images
                if self._needs_models_after(number) or is_asked_to_stop():
                    self._finish()
                    self._stop_if(is_asked_to_stop())
                asked_for_data = time.perf_counter()
        finally:
            self._finish()  # if the next step could not begin, the last is still logged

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

    def _stop_if(self, is_asked: bool) -> None:
        if is_asked and self.progress.step < self.total_steps:
            self._stop("SIGTERM")
            raise SystemExit(128 + signal.SIGTERM)

    def _saving_on_bad_data(self, steps: Iterator[Step]) -> Iterator[Step]:
        """A stream shows its faults only when they are reached."""
        try:
            yield from steps
        except UsageError:
            self._finish()
            self._stop("a fault in the data")
            raise

    def _stop(self, cause: str) -> None:
        self._save()
        outcome = "resume_from_checkpoint: true goes on" if self.checkpoints else "save_strategy is no, so it is lost"
        logger.warning("Stopped by %s after step %d; %s.", cause, self.progress.step, outcome)

    def _save(self) -> None:
        if self.checkpoints and self.saved_step < self.progress.step:
            self.checkpoints.save(self.progress)
            self.saved_step = self.progress.step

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
        """Waits for the queued step, if there is one, and does what follows it. Waiting for data is not its time."""
        config, models, queued, self._queued = self.config, self.models, self._queued, None
        if queued is None:
            return
        grad_norm, metrics = queued.read_grad_norm(), queued.read_metrics()
        self._count(queued.step, metrics, grad_norm, time.perf_counter() - queued.began - data_seconds)
        if models.reference and self._syncs_after(self.progress.step):
            move_reference(models.policy.wrapper, models.reference.wrapper, config.ref_model_mixup_alpha, self.backend)
        self._log({"grad_norm": grad_norm, "learning_rate": queued.learning_rate, "epoch": queued.step.epoch})
        if self._saves_after(self.progress.step):
            self._save()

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

    def _log(self, last_step: dict[str, float]) -> None:
        config, step = self.config, self.progress.step
        is_log_step = step == self.total_steps or step % in_steps(config.logging_steps, self.total_steps) == 0
        scores = {}
        if self.eval_data and self._evaluates_after(step):
            scores = score_dataset(self.eval_data, self.models, self.backend, config)
        if scores:
            scores["eval_num_tokens"] = self.progress.num_tokens  # TRL repeats the training's count
        if scores or is_log_step or (step == 1 and config.logging_first_step):
            self.reporter.write(step, self.progress.summarise() | last_step | scores)
