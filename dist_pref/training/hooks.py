"""What a run does between its steps. `train.py` lists these hooks in the order in which they run."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tqdm import tqdm

from dist_pref.backends.options import in_steps
from dist_pref.errors import UsageError
from dist_pref.training.checkpoint.format import Checkpoint
from dist_pref.training.checkpoint.keeper import Checkpoints
from dist_pref.training.divergence import explain_divergence, has_diverged
from dist_pref.training.evaluation import score_sets
from dist_pref.training.loop import Hook, RunState
from dist_pref.training.output.reporting import Reporter
from dist_pref.training.output.result import Result
from dist_pref.training.output.samples import Sampler, sample_metrics
from dist_pref.training.reference.reference import Reference
from dist_pref.training.setup.data import BatchedData
from dist_pref.training.signals import Stopped

logger = logging.getLogger(__name__)

# The relative gap that is allowed between the log-probs of equal models. In 16 bits, a batch's shape affects rounding.
_MAX_FIRST_GAP = 0.01


@dataclass
class ShowProgress(Hook):
    bar: tqdm

    def run(self, state: RunState) -> None:
        self.bar.set_postfix_str(f"{state.progress.tokens / state.progress.seconds:,.0f} tokens/s", refresh=False)
        self.bar.update()


@dataclass
class CheckEqualStart(Hook):
    """A policy and a reference with the same weights must give the same log-probs in the first step."""

    def due(self, state: RunState, step: int) -> bool:
        config, models = state.config, state.models
        is_equal = models.fingerprint == models.reference_fingerprint and config.disable_dropout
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
    checkpoints: Checkpoints
    result: Result
    resumed: Checkpoint | None

    catches_up = True

    def run(self, state: RunState) -> None:
        progress, config, world = state.progress, state.config, state.backend.world
        if not has_diverged(progress, config, is_last=state.is_last, loss=state.metrics.get("loss", 0.0)):
            return
        self.checkpoints.wait()
        message = world.on_main(lambda: explain_divergence(progress, config, self.resumed), no_timeout=True)
        if state.is_last and progress.skipped_in_a_row < progress.step:  # don't lose the run to a few bad rows
            with suppress(UsageError):
                message += f" The weights as they are now are in {self.result.save_unfinished()}."
        raise UsageError(message)


@dataclass
class MoveReference(Hook):
    reference: Reference

    needs_models = True

    def due(self, state: RunState, step: int) -> bool:
        return step % state.config.ref_model_sync_steps == 0

    def run(self, state: RunState) -> None:
        self.reference.move_towards(state.models.policy)


@dataclass
class FreeReference(Hook):
    """Frees the reference model once it has scored all the data, unless the run is about to end."""

    reference: Reference

    needs_models = catches_up = True

    def due(self, state: RunState, step: int) -> bool:
        return self.reference.has_scored_all and step + 1 < state.total_steps

    def run(self, state: RunState) -> None:
        logger.info("The reference has scored all the data, and does not run again.")
        self.reference.free_model()


@dataclass
class SaveCheckpoint(Hook):
    checkpoints: Checkpoints

    needs_models = catches_up = True

    def tell(self, state: RunState) -> int:
        return self.checkpoints.is_busy()

    def hear(self, state: RunState, largest: int) -> None:
        if not largest:  # all ranks are done, so this only learns the outcome
            self.checkpoints.wait()

    def due(self, state: RunState, step: int) -> bool:
        return self.checkpoints.is_due(step)

    def run(self, state: RunState) -> None:
        self.checkpoints.save()


@dataclass
class SaveModel(Hook):
    result: Result

    needs_models = catches_up = True

    def due(self, state: RunState, step: int) -> bool:
        return step == state.total_steps

    def run(self, state: RunState) -> None:
        self.result.save()


@dataclass
class Evaluate(Hook):
    sets: dict[str, BatchedData]
    checkpoints: Checkpoints
    reporter: Reporter
    sampler: Sampler | None

    needs_models = catches_up = True

    def start(self, state: RunState) -> None:
        if not state.progress.step and state.config.eval_on_start:
            state.eval_metrics = self._score(state)
        elif state.progress.step_metrics:  # the run that wrote the checkpoint stopped before it logged that step
            self.catch_up(state)

    def due(self, state: RunState, step: int) -> bool:
        is_scheduled = state.config.evaluates_after(step, state.epoch_steps, state.total_steps)
        return is_scheduled and not state.history.has_evaluation(step)

    def run(self, state: RunState) -> None:
        _raise_if_signalled(state)
        with self.checkpoints.guarding_evaluation():
            state.eval_metrics = self._score(state)
        losses = [value for name, value in state.eval_metrics.items() if name.endswith("_loss")]
        if state.is_last and not all(map(math.isfinite, losses)):
            logger.warning("The last evaluation's loss is not finite, so the last update may have broken the model.")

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

    catches_up = True

    def due(self, state: RunState, step: int) -> bool:
        config = state.config
        if state.eval_metrics and not state.history.has_evaluation(step):
            return True
        is_regular = step % in_steps(config.logging_steps, state.total_steps) == 0
        is_scheduled = is_regular or step == state.total_steps or (step == 1 and config.logging_first_step)
        return is_scheduled and bool(state.progress.step_metrics)

    def run(self, state: RunState) -> None:
        progress = state.progress
        training_metrics = progress.take_summary() | state.meter.take_summary() if progress.step_metrics else {}
        self.reporter.write(progress.step, training_metrics | state.eval_metrics)

    def tell(self, state: RunState) -> int:
        return state.meter.own_peak_bytes()

    def hear(self, state: RunState, largest: int) -> None:
        state.meter.peak_bytes = largest


@dataclass
class TrackBest(Hook):
    """After each evaluation: keeps the best step's checkpoint, and ends a run that has stopped improving."""

    checkpoints: Checkpoints

    needs_models = True

    def due(self, state: RunState, step: int) -> bool:
        return state.config.evaluates_after(step, state.epoch_steps, state.total_steps)

    def run(self, state: RunState) -> None:
        metric, history = state.config.best_metric, state.history
        if state.progress.step and state.eval_metrics:
            self.checkpoints.keep_if_best()
            if metric not in state.eval_metrics and not history.best():
                logger.warning("This evaluation has no %s, so it cannot be the best.", metric)
        if state.backend.world.on_main(lambda: history.is_out_of_patience):
            state.end_early("early_stopping_patience")

    start = run
