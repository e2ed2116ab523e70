"""The training run, from config to saved model."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from dist_pref.errors import UsageError
from dist_pref.host import sparing_full_collections
from dist_pref.log import guarding_log
from dist_pref.training.checkpoint_folders import Access
from dist_pref.training.checkpoints import CheckpointWriter, find_checkpoint
from dist_pref.training.config import Config
from dist_pref.training.disk_space import count_saves, saved_bytes
from dist_pref.training.feeds import open_feed
from dist_pref.training.models import load_models, policy_recipe
from dist_pref.training.out_of_memory import explaining_out_of_memory
from dist_pref.training.output import OutputDir, holding_output_dir
from dist_pref.training.reference_cache import Reading, check_reference_cache
from dist_pref.training.reporting import Progress, Reporter, progress_bar
from dist_pref.training.resuming import RunIdentity
from dist_pref.training.start import started
from dist_pref.training.steps import Steps
from dist_pref.training.stopping import deferring_signals
from dist_pref.training.trackers import Trackers
from dist_pref.training.trained_model import TrainedModel

logger = logging.getLogger(__name__)

T = TypeVar("T")


def train(config: Config) -> dict[str, float]:
    """Train, and leave the model in `config.output_dir`. Returns the last line of `metrics.jsonl`.

    After a signal it ends the step and writes a checkpoint. Then it raises `SystemExit` for SIGTERM or SIGHUP, and
    `KeyboardInterrupt` for Ctrl-C.
    """
    if config.streaming and config.max_steps < 0:
        raise UsageError("A stream's length is unknown; set max_steps in place of num_train_epochs.")
    with guarding_log(), explaining_out_of_memory(config), ExitStack() as held:
        return _train(config, held)


def _train(config: Config, held: ExitStack) -> dict[str, float]:
    backend, inputs = held.enter_context(started(config))
    world, output_dir = backend.world, Path(config.output_dir)
    on_main = partial(world.on_main, patient=True)  # any work on the disk may take longer than ddp_timeout
    on_main(lambda: held.enter_context(holding_output_dir(config)))
    checkpoint = find_checkpoint(config, world)
    output = OutputDir(config, inputs, checkpoint)
    on_main(output.check)
    on_main(lambda: check_reference_cache(config))

    feed = open_feed(inputs.train_source, inputs, world)
    readings = [Reading(feed.sample(config.streaming_buffer_size), config.shuffle_seed, config.train_batching)]
    eval_data = None
    if config.evaluates:
        eval_data = open_feed(partial(inputs.eval_source, held_out=True), inputs, world).sample()
        readings.append(Reading(eval_data, None, config.eval_batching))

    pairs_per_step = config.per_device_train_batch_size * config.gradient_accumulation_steps * world.data_size
    if checkpoint:
        checkpoint.identity.check_settings(config, world.data_size, backend.state_format, readings[0].data.digest)
        checkpoint.verify(world)
        inputs.hold_towers_as(checkpoint.identity.sets_towers_aside)
        pairs_per_step = checkpoint.identity.pairs_per_step
    progress = checkpoint.progress if checkpoint else Progress()
    epoch_steps = feed.epoch_steps(pairs_per_step) or config.max_steps
    total_steps = config.total_steps(epoch_steps)
    if progress.step > total_steps:
        raise UsageError(f"The checkpoint is at step {progress.step}, past the run's {total_steps}; raise max_steps.")
    learning_rate_after = backend.learning_rates(total_steps)
    last_line = on_main(lambda: output.check_resume(total_steps))

    models = load_models(config, inputs, backend, policy_recipe(config, inputs, is_trained=True), readings)
    if checkpoint:
        checkpoint.identity.check_models(models.policy_fingerprint, models.reference_fingerprint)
    if last_line:
        logger.info("%s holds the finished run, and stays as it is.", output_dir)
        return last_line
    saves = count_saves(config, progress.step, epoch_steps, total_steps)
    on_main(lambda: output.check_space(*saved_bytes(models, config, backend), saves))
    if checkpoint:
        checkpoint.load(models, backend, output_dir)
    trackers = held.enter_context(closing(Trackers()))
    on_main(lambda: trackers.start(config))
    on_main(output.prepare)
    identity = RunIdentity(
        config=config.resolved(),
        processes=world.data_size,
        pairs_per_step=pairs_per_step,
        state_format=backend.state_format,
        data=readings[0].data.digest,
        policy=models.policy_fingerprint,
        reference=models.reference_fingerprint,
        sets_towers_aside=inputs.policy.sets_towers_aside,
    )
    writer = CheckpointWriter(config, identity, models, backend, Access.to_write(output_dir, world))

    def with_model(save: Callable[[TrainedModel], T]) -> T:
        return on_main(partial(save, TrainedModel(models, backend, inputs)))

    _warn_of_likely_mistakes(config)
    logger.info("Training for %d steps of up to %d pairs.", total_steps, pairs_per_step)
    with (
        progress_bar("Training", total_steps, "step", config, initial=progress.step) as bar,
        closing(feed.steps(pairs_per_step, progress, models)) as steps,
        deferring_signals(world) as stop_signal,
        sparing_full_collections(world.device),
    ):
        reporter = Reporter(config, trackers, bar, checkpoint.metric_lines if checkpoint else "")
        Steps(
            config=config,
            backend=backend,
            models=models,
            eval_data=eval_data,
            progress=progress,
            reporter=reporter,
            checkpoints=None if config.save_strategy == "no" else writer,
            epoch_steps=epoch_steps,
            total_steps=total_steps,
            saved_step=progress.step,
            stop_signal=stop_signal,
            save_model=lambda: with_model(output.save_model),
            save_unfinished_model=lambda: with_model(partial(output.save_unfinished_model, step=progress.step)),
        ).run(steps, learning_rate_after)
        return on_main(lambda: output.finish(reporter.lines))


def _warn_of_likely_mistakes(config: Config) -> None:
    if not config.learning_rate:
        logger.warning("learning_rate is 0, so nothing will be learnt.")
    trains_whole_weights = not config.use_peft or config.lora_modules_to_save
    if config.dtype == "bfloat16" and trains_whole_weights and not config.save_dtype:
        logger.warning("Saving in bfloat16 rounds a small update away; save_dtype: float32 writes all of it.")
    has_long_pairs = config.sequence_parallel_size > 1 or config.activation_offloading or config.mlp_tiles > 1
    size = config.per_device_eval_batch_size
    is_larger = size > 2 * config.per_device_train_batch_size and not config.max_tokens_per_batch
    if config.evaluates and has_long_pairs and is_larger:
        logger.warning("per_device_eval_batch_size is %d, so evaluation may need more memory than training.", size)
