"""The training run, from config to saved model."""

import itertools
import logging
import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dist_pref.backends.base import Backend
from dist_pref.backends.schedule import in_steps
from dist_pref.data.order import step_indices, steps_per_epoch
from dist_pref.data.preparation import PairDataset
from dist_pref.errors import UsageError
from dist_pref.training import checkpoints
from dist_pref.training.config import Config
from dist_pref.training.evaluation import score_dataset
from dist_pref.training.models import Models, load_models, policy_recipe
from dist_pref.training.output import check_output_dir, prepare_output_dir, save_model
from dist_pref.training.passes import run_pairs
from dist_pref.training.reference_cache import Reading
from dist_pref.training.reference_sync import move_reference
from dist_pref.training.reporting import Progress, Reporter
from dist_pref.training.resuming import RunIdentity
from dist_pref.training.start import on_every_rank, start
from dist_pref.training.stopping import deferring_sigterm, explaining_out_of_memory

logger = logging.getLogger(__name__)

# Loss scaling may need 16 halvings to find its level.
_MOST_SKIPS_IN_A_ROW = 20
# Between the log-probs of equal models, relative. Other batch shapes round differently in 16 bits.
_LARGEST_FIRST_GAP = 0.01


def train(config: Config) -> dict[str, float]:
    """Train, and leave the model in `config.output_dir`. Returns the last line of `metrics.jsonl`.

    After SIGTERM it ends the step, writes a checkpoint and raises `SystemExit`.
    """
    with explaining_out_of_memory(config):
        return _train(config)


def _train(config: Config) -> dict[str, float]:
    backend, inputs = start(config)
    world = backend.world
    train_data = on_every_rank(inputs.train_pairs, world)
    eval_data = on_every_rank(lambda: inputs.eval_pairs(held_out=True), world) if config.evaluates else None

    checkpoint = world.on_main(lambda: checkpoints.find_checkpoint(config))
    resumed = checkpoint.folder if checkpoint else None
    world.on_main(lambda: check_output_dir(config, inputs.model_names, resumed))
    if config.save_strategy != "no":
        checkpoints.check_shared_folder(Path(config.output_dir), world)
    pairs_per_step = config.per_device_train_batch_size * config.gradient_accumulation_steps * world.data_size
    if checkpoint:
        config = checkpoint.identity.fill_in(config)
        checkpoint.identity.check_settings(config, world.data_size, backend.state_format, train_data.digest)
        pairs_per_step = checkpoint.identity.pairs_per_step
    progress = checkpoint.progress if checkpoint else Progress()
    epoch_steps = steps_per_epoch(len(train_data), pairs_per_step)
    total_steps = config.total_steps(epoch_steps)
    if progress.step > total_steps:
        raise UsageError(f"The checkpoint is at step {progress.step}, past the run's {total_steps}; raise max_steps.")
    learning_rate_after = backend.learning_rates(total_steps)

    readings = [Reading(train_data, config.shuffle_seed, config.train_batching)]
    if eval_data:
        readings.append(Reading(eval_data, None, config.eval_batching))
    models = load_models(config, inputs, backend, policy_recipe(config, inputs, is_trained=True), readings)
    if checkpoint:
        checkpoint.load(models, backend)
    world.on_main(lambda: prepare_output_dir(config, resumed))
    identity = RunIdentity(
        config=config.resolved(),
        processes=world.data_size,
        pairs_per_step=pairs_per_step,
        state_format=backend.state_format,
        data=train_data.digest,
        policy=models.policy_fingerprint,
        reference=models.reference_fingerprint,
    )

    _warn_of_likely_mistakes(config)
    logger.info("Training for %d steps of up to %d pairs.", total_steps, pairs_per_step)
    with Reporter(config, progress.step, total_steps, checkpoint.metric_lines if checkpoint else "") as reporter:
        steps = _Steps(
            config, backend, models, train_data, eval_data, identity, progress, reporter, epoch_steps, total_steps
        )
        with deferring_sigterm(world) as is_asked_to_stop:
            steps.run(learning_rate_after, is_asked_to_stop)
    weights = backend.weights_on_main(models.policy.wrapper, only_trained=inputs.trains_adapter)
    world.on_main(lambda: save_model(models.shell, weights, inputs, config))
    return world.on_main(reporter.last_line)


def _warn_of_likely_mistakes(config: Config) -> None:
    if not config.learning_rate:
        logger.warning("learning_rate is 0, so nothing will be learnt.")
    has_long_pairs = config.sequence_parallel_size > 1 or config.activation_offloading or config.mlp_tiles > 1
    size = config.per_device_eval_batch_size
    is_larger = size > 2 * config.per_device_train_batch_size and not config.max_tokens_per_batch
    if config.evaluates and has_long_pairs and is_larger:
        logger.warning("per_device_eval_batch_size is %d, so evaluation may need more memory than training.", size)


@dataclass
class _Steps:
    config: Config
    backend: Backend
    models: Models
    train_data: PairDataset
    eval_data: PairDataset | None
    identity: RunIdentity
    progress: Progress
    reporter: Reporter
    epoch_steps: int
    total_steps: int
    skipped_in_a_row: int = 0

    def run(self, learning_rate_after: Callable[[int], float], is_asked_to_stop: Callable[[], bool]) -> None:
        config, models, progress = self.config, self.models, self.progress
        if self.eval_data and config.eval_on_start and not progress.step:
            self.reporter.write(0, score_dataset(self.eval_data, models, self.backend, config))
        order = step_indices(len(self.train_data), self.identity.pairs_per_step, config.shuffle_seed)
        for indices in itertools.islice(order, progress.step, self.total_steps):
            learning_rate = learning_rate_after(progress.step)
            grad_norm = self._update(indices, learning_rate)
            if config.sync_ref_model and models.reference and progress.step % config.ref_model_sync_steps == 0:
                move_reference(
                    models.policy.wrapper, models.reference.wrapper, config.ref_model_mixup_alpha, self.backend
                )
            self._log(
                {"grad_norm": grad_norm, "learning_rate": learning_rate, "epoch": progress.step / self.epoch_steps}
            )
            stops, saves = is_asked_to_stop(), config.save_strategy != "no"
            if (stops and saves) or config.saves_after(progress.step, self.epoch_steps, self.total_steps):
                checkpoints.save_checkpoint(config, self.identity, progress, models, self.backend)
            if stops:
                outcome = (
                    "resume_from_checkpoint: true goes on from here"
                    if saves
                    else "save_strategy is no, so nothing is saved"
                )
                logger.warning("Stopped by SIGTERM after step %d; %s.", progress.step, outcome)
                raise SystemExit(128 + signal.SIGTERM)

    def _update(self, indices: np.ndarray, learning_rate: float) -> float:
        config, backend, progress, began = self.config, self.backend, self.progress, time.perf_counter()
        # Seeded anew for each step, so that dropout needs no state in a checkpoint.
        torch.manual_seed(
            int(np.random.SeedSequence([config.seed, progress.step, backend.world.rank]).generate_state(1)[0])
        )
        metrics = run_pairs(self.train_data, indices, config.train_batching, self.models, backend, config)
        grad_norm = backend.step(learning_rate)
        prompt, chosen, rejected = self.train_data.lengths[indices].sum(0).tolist()
        progress.add_step(metrics, prompt, chosen + rejected, time.perf_counter() - began)
        self.reporter.show_step(progress)

        if progress.step == 1:
            self._check_equal_start(metrics)
        self.skipped_in_a_row = 0 if math.isfinite(grad_norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row:
            progress.skipped_steps += 1
            logger.warning("Step %d was skipped: its gradient is not finite.", progress.step)
        if self.skipped_in_a_row == min(_MOST_SKIPS_IN_A_ROW, self.total_steps):
            raise UsageError(
                f"The gradient was not finite in {self.skipped_in_a_row} steps in a row. "
                "Lower learning_rate, or use bf16 or float32 in place of fp16."
            )
        return grad_norm

    def _check_equal_start(self, metrics: dict[str, float]) -> None:
        config = self.config
        is_equal = self.identity.policy == self.identity.reference and config.disable_dropout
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
        is_last = step == self.total_steps
        is_eval_step = is_last or step % config.steps_between_evaluations(self.epoch_steps, self.total_steps) == 0
        is_log_step = is_last or step % in_steps(config.logging_steps, self.total_steps) == 0
        scores = (
            score_dataset(self.eval_data, self.models, self.backend, config) if self.eval_data and is_eval_step else {}
        )
        if scores:
            scores["eval_num_tokens"] = self.progress.num_tokens  # TRL repeats the training's count
        if scores or is_log_step or (step == 1 and config.logging_first_step):
            self.reporter.write(step, self.progress.summarise() | last_step | scores)
