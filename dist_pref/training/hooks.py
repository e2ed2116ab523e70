"""What a run does between its steps. `train.py` lists these hooks in the order that they run."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqdm import tqdm

from dist_pref.backends.options import in_steps
from dist_pref.common.host import collect_garbage
from dist_pref.errors import UsageError
from dist_pref.training.checkpoint.format import Checkpoint
from dist_pref.training.checkpoint.writer import CheckpointWriter
from dist_pref.training.divergence import explain_divergence, has_diverged
from dist_pref.training.evaluation import score_sets
from dist_pref.training.loop import Hook, RunState
from dist_pref.training.output.best import best_kept_step, best_line, is_out_of_patience
from dist_pref.training.output.reporting import Reporter
from dist_pref.training.output.samples import Sampler, sample_metrics
from dist_pref.training.setup.data import BatchedData
from dist_pref.training.signals import Stopped

logger = logging.getLogger(__name__)

# Relative, between the log-probs of equal models. Batches of other shapes round differently in 16 bits.
_MAX_FIRST_GAP = 0.01


@dataclass
class ShowProgress(Hook):
    bar: tqdm

    def run(self, state: RunState) -> None:
        self.bar.set_postfix_str(f"{state.progress.tokens / state.progress.seconds:,.0f} tokens/s", refresh=False)
        self.bar.update()


class CheckEqualStart(Hook):
    """A policy and a reference with the same weights must give the same log-probs in the first step."""

    def due(self, state: RunState, step: int) -> bool:
        config, models = state.config, state.models
        is_equal = models.policy_fingerprint == models.reference_fingerprint and config.disable_dropout
        return step == 1 and is_equal and config.preference_losses[0].needs_reference

    def run(self, state: RunState) -> None:
        metrics = state.metrics
        side = "chosen" if "rewards/chosen" in metrics else "rejected"
        gap = metrics[f"rewards/{side}"] / state.config.beta
        if abs(gap) > _MAX_FIRST_GAP * (1 - metrics[f"logps/{side}"]):
            logger.warning(
                "Policy and reference have equal weights, but their log-probs differ by %.3g; run `dist-pref check`.",
                gap,
            )


@dataclass
class StopIfDiverged(Hook):
    checkpoints: "SaveCheckpoint"
    resumed: Checkpoint | None

    def start(self, state: RunState) -> None:
        if state.is_last:
            self.run(state)

    def run(self, state: RunState) -> None:
        progress, config = state.progress, state.config
        if not has_diverged(progress, config, is_last=state.is_last, loss=state.metrics.get("loss", 0.0)):
            return
        if self.checkpoints.writer:
            self.checkpoints.writer.wait()
        message = state.backend.world.on_main(
            lambda: explain_divergence(progress, config, self.resumed), no_timeout=True
        )
        if state.is_last and progress.skipped_in_a_row < progress.step:  # a few bad rows must not cost the whole run
            with suppress(UsageError):
                message += f" The weights as they are now are in {self.checkpoints.save_unfinished_model()}."
        raise UsageError(message)

    on_early_end = run


class MoveReference(Hook):
    needs_models = True

    def due(self, state: RunState, step: int) -> bool:
        return state.config.sync_ref_model and step % state.config.ref_model_sync_steps == 0

    def run(self, state: RunState) -> None:
        models = state.models
        assert models.moving_reference
        models.moving_reference.move_towards(models.policy.wrapper, state.config.ref_model_mixup_alpha)


class FreeReference(Hook):
    """Once it has scored all the data, unless the run is about to end."""

    needs_models = True

    def start(self, state: RunState) -> None:
        if self.due(state, state.progress.step):
            self.run(state)

    def due(self, state: RunState, step: int) -> bool:
        models = state.models
        is_done = bool(models.reference and models.remembered and models.remembered.has_all)
        return is_done and step + 1 < state.total_steps

    def run(self, state: RunState) -> None:
        models = state.models
        assert models.reference
        logger.info("The reference has scored all the data, and does not run again.")
        if models.reference.wrapper is not models.policy.wrapper:
            state.backend.release(models.reference.wrapper)
        models.reference = None
        collect_garbage(state.backend.world.device)


@dataclass
class SaveCheckpoint(Hook):
    writer: CheckpointWriter | None  # None with `save_strategy: no`
    saved_step: int
    save_unfinished_model: Callable[[], Path]
    # The last one failed in the background, so the next step tries again, and waits for it.
    _retries: bool = False

    needs_models = True

    def before_step(self, state: RunState, step: int) -> None:
        if self.writer and not self.writer.is_busy():
            self._wait()

    def due(self, state: RunState, step: int) -> bool:
        return (
            self._retries or state.is_stopping or state.config.saves_after(step, state.epoch_steps, state.total_steps)
        )

    def complete(self, state: RunState) -> None:
        """Waits for a checkpoint that is being written in the background."""
        self._wait()
        if self._retries:
            self.run(state)

    def _wait(self) -> None:
        if self.writer and not self.writer.wait():
            self._retries, self.saved_step = True, 0

    def run(self, state: RunState) -> None:
        if not state.is_last:
            self._save(state, may_return_early=not state.is_stopping)
            return
        try:
            self._write(state)
        except UsageError as error:  # the model is smaller, and is what the run is for
            logger.warning("The last step has no checkpoint: %s", error)

    def on_early_end(self, state: RunState) -> None:
        if state.config.save_strategy != "no":
            self.run(state)

    def on_stop(self, state: RunState, cause: str) -> None:
        if state.is_last and not state.config.load_best_model_at_end:
            outcome = "the model is saved, but not evaluated"
        elif self.writer:
            self._save(state)
            outcome = "resume_from_checkpoint: true goes on"
        elif state.progress.step:
            outcome = f"save_strategy is no, so only the model is saved, in {self.save_unfinished_model()}"
        else:
            outcome = "nothing was trained"
        logger.warning("Stopped by %s after step %d; %s.", cause, state.progress.step, outcome)

    @contextmanager
    def temporary_checkpoint(self, state: RunState) -> Iterator[None]:
        """Makes sure that this step has a checkpoint. One written for the purpose is deleted if the block succeeds."""
        saved_step = self.saved_step
        self._save(state, is_temporary=True)
        yield
        if self.writer and self.saved_step != saved_step:
            self.writer.withdraw(self.saved_step)
            self.saved_step = saved_step

    def _save(self, state: RunState, *, is_temporary: bool = False, may_return_early: bool = False) -> None:
        """Without a checkpoint the run cannot go on safely, but its weights may still fit on the disk."""
        try:
            self._write(state, is_temporary=is_temporary, may_return_early=may_return_early)
        except UsageError as error:
            try:
                folder = self.save_unfinished_model()
            except UsageError:
                raise error from None
            raise UsageError(f"{error} The model as of step {state.progress.step} is in {folder}.") from error

    def _write(self, state: RunState, *, is_temporary: bool = False, may_return_early: bool = False) -> None:
        self._wait()
        progress, retries, self._retries = state.progress, self._retries, False
        if self.writer and self.saved_step < progress.step:
            # While steps are skipped the run may have diverged, and an older checkpoint be the last good one.
            keeps_to_limit = not is_temporary and not progress.skipped_in_a_row
            self.writer.save(progress, keeps_to_limit=keeps_to_limit, may_return_early=may_return_early and not retries)
            self.saved_step = progress.step


@dataclass
class SaveModel(Hook):
    save: Callable[[], None]

    needs_models = True

    def start(self, state: RunState) -> None:
        if state.is_last:
            self.save()

    def due(self, state: RunState, step: int) -> bool:
        return step == state.total_steps

    def run(self, state: RunState) -> None:
        self.save()

    on_early_end = run


@dataclass
class Evaluate(Hook):
    sets: dict[str, BatchedData]
    checkpoints: SaveCheckpoint
    reporter: Reporter
    sampler: Sampler | None
    _has_run: bool = False

    needs_models = True

    def start(self, state: RunState) -> None:
        progress = state.progress
        if not progress.step and state.config.eval_on_start:
            state.eval_metrics = self._score(state)
        elif progress.step_metrics and self.due(state, progress.step):  # its line of metrics was never written
            self.run(state)

    def due(self, state: RunState, step: int) -> bool:
        every = state.config.steps_between_evaluations(state.epoch_steps, state.total_steps)
        return step == state.total_steps or step % every == 0

    def run(self, state: RunState) -> None:
        _raise_if_signalled(state)
        self.checkpoints.complete(state)
        # An evaluation that runs out of memory tends to be the first after a step, and ranks cannot save after that.
        with nullcontext() if self._has_run or state.is_last else self.checkpoints.temporary_checkpoint(state):
            try:
                state.eval_metrics = self._score(state)
            except Exception as error:
                if state.backend.world.size == 1 and not isinstance(error, Stopped):
                    with suppress(Exception):  # the evaluation's error is the one to show
                        self.checkpoints.on_stop(state, "an error in the evaluation")
                raise
        self._has_run = True
        losses = [value for name, value in state.eval_metrics.items() if name.endswith("_loss")]
        if state.is_last and not all(map(math.isfinite, losses)):
            logger.warning("The last evaluation's loss is not finite, so the last update may have broken the model.")

    def on_early_end(self, state: RunState) -> None:
        if not self.reporter.has_evaluation(state.progress.step):
            self.run(state)

    def _score(self, state: RunState) -> dict[str, float]:
        check_for_stop = partial(_raise_if_signalled, state)
        scores = score_sets(self.sets, state.models, state.backend, state.config, check_for_stop)
        if self.sampler:
            samples = self.sampler.generate(state.models.policy, check_for_stop)
            self.reporter.write_samples(state.progress.step, samples)
            scores |= sample_metrics(samples)
        return scores


def _raise_if_signalled(state: RunState) -> None:
    if signal := state.stop_signal():
        raise Stopped(signal)


@dataclass
class Log(Hook):
    reporter: Reporter

    def start(self, state: RunState) -> None:
        if not state.progress.step and state.eval_metrics:
            self.reporter.write(0, state.eval_metrics)
        elif state.progress.step_metrics and self.due(state, state.progress.step):
            self.run(state)

    def due(self, state: RunState, step: int) -> bool:
        config = state.config
        is_regular = step % in_steps(config.logging_steps, state.total_steps) == 0
        return (
            bool(state.eval_metrics)
            or is_regular
            or step == state.total_steps
            or (step == 1 and config.logging_first_step)
        )

    def run(self, state: RunState) -> None:
        self.reporter.write(state.progress.step, state.progress.summarise() | state.eval_metrics)

    def on_early_end(self, state: RunState) -> None:
        if state.progress.step_metrics:
            self.run(state)
        elif state.eval_metrics and not self.reporter.has_evaluation(state.progress.step):
            self.reporter.write(state.progress.step, state.eval_metrics)


@dataclass
class TrackBest(Hook):
    """Gives the best evaluation's step a checkpoint until it is beaten, and ends a run whose patience is spent."""

    evaluate: Evaluate
    _extra_step: int = 0  # whose checkpoint was written only because it was the best

    needs_models = True

    def start(self, state: RunState) -> None:
        if state.progress.step and state.eval_metrics:  # the resumed step has only now been evaluated
            self.run(state)
        else:
            self._check_patience(state)

    def due(self, state: RunState, step: int) -> bool:
        return self.evaluate.due(state, step)

    def run(self, state: RunState) -> None:
        config, checkpoints, lines = state.config, self.evaluate.checkpoints, self.evaluate.reporter.lines
        on_main, step = state.backend.world.on_main, state.progress.step
        if checkpoints.writer and on_main(lambda: best_kept_step(lines, config, also=step)) == step:
            is_extra = on_main(lambda: best_kept_step(lines, config)) != step
            if is_extra:  # a resumed step's checkpoint may be in another folder
                checkpoints.saved_step = 0
            checkpoints.run(state)
            checkpoints.complete(state)
            if checkpoints.saved_step == step:
                checkpoints.writer.withdraw(self._extra_step)
                self._extra_step = step if is_extra else 0
            checkpoints.writer.keep_to_limit()
        if config.best_metric not in state.eval_metrics and not best_line(lines, config):
            logger.warning("This evaluation has no %s, so it cannot be the best.", config.best_metric)
        self._check_patience(state)

    def _check_patience(self, state: RunState) -> None:
        if state.backend.world.on_main(lambda: is_out_of_patience(self.evaluate.reporter.lines, state.config)):
            state.end_early("early_stopping_patience")
