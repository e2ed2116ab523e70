"""The training run, from config to saved model."""

import copy
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor
from transformers import TrainingArguments

from dist_pref.common.host import frozen_gc
from dist_pref.common.log import guarding_log
from dist_pref.errors import UsageError
from dist_pref.models.in_memory import InMemorySource, give_tokens, write_back
from dist_pref.training import hooks
from dist_pref.training.callbacks import Callbacks, RunCallbacks
from dist_pref.training.checkpoint.disk_space import count_saves, saved_bytes
from dist_pref.training.checkpoint.folders import explaining_writes
from dist_pref.training.checkpoint.format import find_checkpoint, read_checkpoint
from dist_pref.training.checkpoint.identity import RunIdentity, held_out_record
from dist_pref.training.checkpoint.transfer import Access
from dist_pref.training.checkpoint.writer import CheckpointWriter, background_for
from dist_pref.training.config import Config
from dist_pref.training.divergence import has_diverged
from dist_pref.training.loader import evaluation_sets, training_loader
from dist_pref.training.loop import Hook, Loop, RunState
from dist_pref.training.output.best import best_checkpoint, best_saved_step, is_out_of_patience
from dist_pref.training.output.directory import OutputDir, holding_output_dir
from dist_pref.training.output.hub import Repository
from dist_pref.training.output.lineage import read_lineage
from dist_pref.training.output.model import TrainedModel, stored_base
from dist_pref.training.output.reporting import Reporter, progress_bar
from dist_pref.training.output.samples import Sampler
from dist_pref.training.output.summary import DataSummary
from dist_pref.training.output.trackers import Trackers
from dist_pref.training.output.usage import Usage
from dist_pref.training.progress import Progress
from dist_pref.training.reference.cache import check_reference_cache
from dist_pref.training.reference.remembered import RememberedScores
from dist_pref.training.reference.sync import MovingReference
from dist_pref.training.setup.data import BatchedData, Launch, Overlap, check_best_metric, report_balance
from dist_pref.training.setup.inputs import Inputs
from dist_pref.training.setup.models import Models, check_settings_fit, load_models, policy_recipe
from dist_pref.training.setup.objects import Objects, taking_objects
from dist_pref.training.setup.rewind import forget_start, remember_start, rewound
from dist_pref.training.setup.start import started, with_checkpoints_exported
from dist_pref.training.signals import deferring_signals

logger = logging.getLogger(__name__)

T = TypeVar("T")


def train(
    config: Config | TrainingArguments,
    extra_hooks: Sequence[Hook] = (),
    *,
    model: Any = None,
    ref_model: Any = None,
    tokenizer: Any = None,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    callbacks: Sequence[Any] = (),
) -> dict[str, float]:
    """Train, and leave the model in `config.output_dir`. Returns the last line of `metrics.jsonl`.

    Loaded models, a tokenizer and `datasets.Dataset`s replace the keys that would name them, and `model` ends up with
    the trained weights. `callbacks` are transformers' `TrainerCallback`s. `config` may also be TRL's, as `DPOConfig`.

    After a signal it ends the step and writes a checkpoint. Then it raises `SystemExit` for SIGTERM or SIGHUP, and
    `KeyboardInterrupt` for Ctrl-C. `extra_hooks` run after the built-in ones; they are not yet a stable interface.
    """
    with (
        taking_objects(config, model, ref_model, tokenizer, train_dataset, eval_dataset) as (ours, objects),
        guarding_log(),
        ExitStack() as held,
    ):
        ours.check_for_training()
        return _train(ours, objects, Callbacks(callbacks, ours), extra_hooks, held)


def _train(
    config: Config, objects: Objects, callbacks: Callbacks, extra_hooks: Sequence[Hook], held: ExitStack
) -> dict[str, float]:
    backend, inputs = held.enter_context(started(config, objects))
    world, output_dir = backend.world, Path(config.output_dir)
    on_main = partial(world.on_main, no_timeout=True)  # any work on the disk may take longer than ddp_timeout
    on_main(lambda: held.enter_context(holding_output_dir(config)))
    _log_loss(config)
    checkpoint = find_checkpoint(config, world)
    launch, split = Launch(config.per_device_train_batch_size, world.data_size), None
    start = rewound(objects, checkpoint.identity.policy) if checkpoint else None
    if start:
        inputs = world.on_all(partial(Inputs, config, with_checkpoints_exported(config, start)))
    if checkpoint:
        config = checkpoint.identity.keep_tokenising(config)
        launch, split = checkpoint.identity.first_launch, checkpoint.identity.split(config)
        inputs.resume(config, checkpoint.identity.token_changes, launch)
    output = OutputDir(config, inputs, checkpoint)
    on_main(output.check)
    on_main(lambda: check_reference_cache(config))
    repository = on_main(lambda: Repository.for_run(config, inputs.model_names))
    lineage = on_main(lambda: read_lineage(inputs.policy, config))

    def push() -> None:
        if repository:
            on_main(lambda: repository.push(output_dir))

    # Read the data.
    loader = training_loader(inputs, world, split)
    sample = inputs.batched(loader.sample(config.streaming_buffer_size), is_trained=True)
    eval_sets = evaluation_sets(inputs, world, loader) if config.evaluates else {}
    overlap = Overlap(eval_sets)
    overlap.add(sample.data)
    report_balance(sample.data, config)

    # Count the steps.
    per_step = config.per_device_train_batch_size * config.gradient_accumulation_steps * world.data_size
    evaluation = " ".join(f"{name}:{each.data.digest}" for name, each in eval_sets.items())
    if checkpoint:
        evaluation = checkpoint.identity.evaluation_after(evaluation, config)
        checkpoint.identity.check_settings(config, world.data_size, backend.state_format, sample.data.digest)
        checkpoint.verify(world)
        inputs.hold_towers_as(checkpoint.identity.sets_towers_aside)
        per_step = checkpoint.identity.pairs_per_step
    progress = checkpoint.progress if checkpoint else Progress()
    epoch_steps = loader.epoch_steps(per_step) or config.max_steps
    total_steps = config.total_steps(epoch_steps)
    if progress.step > total_steps:
        raise UsageError(f"The checkpoint is at step {progress.step}, past the run's {total_steps}; raise max_steps.")
    learning_rate_after = backend.learning_rates(total_steps)
    earlier_lines = checkpoint.metric_lines if checkpoint else ""
    last_step = progress.step if is_out_of_patience(earlier_lines, config) else total_steps
    last_line = on_main(lambda: output.check_resume(last_step))

    # Load the models. Only then is anything in `output_dir` changed.
    started_from, source = config.model_name_or_path, inputs.policy
    if isinstance(source, InMemorySource) and inputs.trains_adapter:
        store = explaining_writes(output_dir)(stored_base)
        started_from = on_main(lambda: store(source, inputs, checkpoint.folder.parent if checkpoint else None))
    elif objects.model is None and source.name != started_from:  # a checkpoint's export, which outlasts it
        started_from = source.name if os.path.isabs(started_from) else os.path.relpath(source.name)
    models = load_models(
        config, inputs, backend, policy_recipe(config, inputs, is_trained=True), [sample, *eval_sets.values()]
    )
    if checkpoint:
        checkpoint.identity.check_models(models.policy_fingerprint, models.reference_fingerprint)
    check_best_metric(eval_sets, config, balances_experts=models.balancing_weight > 0)
    # A loaded model has yet to get the trained weights.
    if last_line and objects.model is None and not has_diverged(progress, config, is_last=True):
        logger.info("%s holds the finished run, and stays as it is.", output_dir)
        push()
        return last_line
    saves = count_saves(config, progress.step, epoch_steps, total_steps)
    checkpoint_bytes, model_bytes = on_main(lambda: saved_bytes(models, config, backend))
    on_main(lambda: output.check_space(checkpoint_bytes, model_bytes, saves))
    if models.reference and config.sync_ref_model:
        models.moving_reference = MovingReference(models.reference.wrapper, backend, config.spiller)
    elif models.reference and not config.streaming:
        scored = [part.data for batched in (sample, *eval_sets.values()) for part in batched.parts]
        models.remembered = RememberedScores(scored, models.precomputed, world, config.ld_alpha)
    if checkpoint:
        checkpoint.load(models, backend, output_dir)
    trackers = held.enter_context(closing(Trackers()))
    on_main(lambda: trackers.start(config))
    on_main(output.prepare)
    identity = RunIdentity(
        config=config.resolved() | {"model_name_or_path": started_from},
        processes=world.data_size,
        pairs_per_step=per_step,
        state_format=backend.state_format,
        data=sample.data.digest,
        policy=models.policy_fingerprint,
        reference=models.reference_fingerprint,
        sets_towers_aside=inputs.policy.sets_towers_aside,
        working_folder=os.getcwd(),
        evaluation=evaluation,
        tokens=asdict(inputs.policy.tokens),
        held_out=held_out_record(loader.held_out, split),
        launch=list(launch),
    )
    reporter = Reporter(config, trackers, earlier_lines)
    is_given = config.chat_template_path or config.eos_token or objects.tokenizer is not None
    own_tokenizer = copy.deepcopy(inputs.processor or inputs.tokenizer) if is_given else None  # a thread saves it
    access = Access.to_write(output_dir, world)
    writer = CheckpointWriter(
        config, identity, models, backend, access, reporter, own_tokenizer, checkpoint_bytes,
        held.enter_context(background_for(access, world, config)),
    )  # fmt: skip
    held.callback(writer.wait)  # an error in a step does not cost the checkpoint before it

    def with_model(save: Callable[[TrainedModel], T]) -> T:
        return on_main(partial(save, TrainedModel.gathered(models, backend, inputs)))

    def is_policy_the_result() -> bool:
        return on_main(lambda: best_saved_step(reporter.lines, config)) in (None, progress.step)

    def save_result() -> None:
        save = partial(output.save_model, fingerprint=models.policy_fingerprint)
        if is_policy_the_result():
            with_model(save)
        else:
            on_main(lambda: save(_best_model(reporter.lines, models, inputs)))

    def check_data(batched: BatchedData) -> None:
        overlap.add(batched.data)
        for plan in models.plans:
            check_settings_fit(plan, config, [batched])

    # Train.
    _warn_of_likely_mistakes(config)
    logger.info("Training for %d steps of up to %d rows.", total_steps, per_step)
    bar = held.enter_context(progress_bar("Training", total_steps, "step", config, initial=progress.step))
    steps = held.enter_context(closing(loader.steps(per_step, progress, check_data)))
    deferring = held.enter_context(ExitStack())
    stop_signal = deferring.enter_context(deferring_signals(world))
    held.enter_context(frozen_gc(world.device))
    state = RunState(
        config=config, backend=backend, models=models, progress=progress, epoch_steps=epoch_steps,
        total_steps=total_steps, stop_signal=stop_signal,
    )  # fmt: skip
    save_checkpoint = hooks.SaveCheckpoint(
        None if config.save_strategy == "no" else writer,
        progress.step,
        lambda: with_model(partial(output.save_unfinished_model, step=progress.step)),
    )
    evaluate = hooks.Evaluate(
        eval_sets, save_checkpoint, reporter, Sampler(eval_sets, inputs) if config.num_eval_samples else None
    )
    run_callbacks = RunCallbacks(callbacks, reporter)
    in_order = [
        hooks.ShowProgress(bar),
        hooks.CheckEqualStart(),
        hooks.StopIfDiverged(save_checkpoint, checkpoint),
        hooks.MoveReference(),
        # Saving comes before evaluating and logging, so that their failures cost no work.
        save_checkpoint,
        *[hooks.SaveModel(save_result)] * (not config.load_best_model_at_end),
        *[evaluate] * bool(eval_sets),
        hooks.Log(reporter),
        *[hooks.TrackBest(evaluate)] * config.tracks_best,
        *[hooks.SaveModel(save_result)] * config.load_best_model_at_end,
        *[run_callbacks] * bool(callbacks.callbacks),
        hooks.FreeReference(),
        *extra_hooks,
    ]
    Loop(state, in_order).run(steps, learning_rate_after)
    others = [each.data.reports for each in eval_sets.values() if each.data is not loader.held_out]
    data = DataSummary(
        loader.reports,
        [report for reports in others for report in reports],
        overlap.findings(),
        len(loader.held_out or ()),
    )
    last_line = on_main(lambda: output.finish(reporter.lines, data, lineage, Usage.of(inputs, models.shell)))
    if isinstance(source, InMemorySource):
        # A second copy of a whole model is worth its memory only while the run has steps left.
        if config.save_strategy == "no" or (progress.step == total_steps and not inputs.trains_adapter):
            forget_start(objects.model)
        elif not start:
            keys = {"trains_adapter": inputs.trains_adapter, "has_weights": world.is_main}
            remember_start(objects, source, models.policy_fingerprint, **keys)
        masters: Iterable[tuple[str, Tensor]] = ()
        if is_policy_the_result():
            masters = backend.full_parameters(models.policy.wrapper, only_trained=True)
        elif world.is_main:
            masters = _best_model(reporter.lines, models, inputs).weights.items()
        if not start:  # or it has them already
            give_tokens(objects.model, source, inputs.tokenizer, inputs.stop_ids())
        if objects.tokenizer is not None:
            inputs.edits.apply(objects.tokenizer)
        write_back(objects.model, models.shell and models.shell.root, masters, world)
    run_callbacks.on_train_end(state)
    deferring.close()  # all is saved, so a signal may end the upload at once
    push()
    return last_line


def _best_model(lines: str, models: Models, inputs: Inputs) -> TrainedModel:
    """On rank 0."""
    folder = best_checkpoint(lines, inputs.config)
    assert folder and models.shell
    logger.info("%s is the best by %s.", folder, inputs.config.best_metric)
    return TrainedModel.of_checkpoint(models.shell, read_checkpoint(folder).weights(inputs.config.spiller()), inputs)


def _log_loss(config: Config) -> None:
    """Other trainers choose the loss by their script, so their recipes may not name it."""
    if config.is_given("loss_type"):
        logger.info("Loss: %s.", config.describe_loss())
        return
    logger.info("Loss: %s. That is the default; loss_type chooses another.", config.describe_loss())
    names = f"{Path(config.output_dir).name} {config.run_name} {config.hub_model_id}".lower()
    if meant := re.search(r"(?<![a-z])(orpo|simpo|cpo|kto|ipo)(?![a-z])", names):
        logger.warning(
            "The run is named after %s, but it trains DPO. If that is not meant, set loss_type: %s.", meant[1], meant[1]
        )


def _warn_of_likely_mistakes(config: Config) -> None:
    if not config.learning_rate:
        logger.warning("learning_rate is 0, so nothing will be learnt.")
    has_long_pairs = config.sequence_parallel_size > 1 or config.activation_offloading or config.mlp_tiles > 1
    size = config.per_device_eval_batch_size
    is_larger = size > 2 * config.per_device_train_batch_size and not config.max_tokens_per_batch
    if config.evaluates and has_long_pairs and is_larger:
        logger.warning("per_device_eval_batch_size is %d, so evaluation may need more memory than training.", size)
