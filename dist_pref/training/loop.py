"""The training run, from config to saved model."""

import itertools
import logging
import math
from contextlib import closing, nullcontext

from transformers import set_seed

from dist_pref.backends.single import Single
from dist_pref.data.order import split, step_indices, steps_per_epoch
from dist_pref.data.preparation import PairDataset
from dist_pref.errors import UsageError
from dist_pref.models.training_mode import checkpoint_layers, dropout_off
from dist_pref.training.config import Config
from dist_pref.training.evaluation import score_dataset
from dist_pref.training.inputs import Inputs
from dist_pref.training.models import Models, load_models
from dist_pref.training.output import check_output_dir, save_model, write_config
from dist_pref.training.passes import run_pairs
from dist_pref.training.reporting import Reporter
from dist_pref.training.schedule import in_steps

logger = logging.getLogger(__name__)

# Loss scaling may need 16 halvings to find its level.
_MOST_SKIPS_IN_A_ROW = 20


def train(config: Config) -> dict[str, float]:
    """Train, and leave the model in `config.output_dir`. Returns the last line of `metrics.jsonl`."""
    backend = Single(config)
    inputs = Inputs(config)
    train_data = inputs.train_pairs()
    eval_data = inputs.eval_pairs(held_out=True) if config.evaluates else None
    check_output_dir(config)

    set_seed(config.seed)
    models = load_models(config, inputs, backend)
    model = models.policy.model.train()
    if config.gradient_checkpointing:
        checkpoint_layers(model)
    backend.prepare_training(model, config)

    write_config(config)
    with dropout_off(model) if config.disable_dropout else nullcontext():
        last_record = _run_steps(config, train_data, eval_data, models, backend)
    save_model(model, inputs.tokenizer, config)
    return last_record


def _run_steps(
    config: Config, train_data: PairDataset, eval_data: PairDataset | None, models: Models, backend: Single
) -> dict[str, float]:
    pairs_per_step = config.per_device_train_batch_size * config.gradient_accumulation_steps
    epoch_steps = steps_per_epoch(len(train_data), pairs_per_step)
    total_steps = config.total_steps(epoch_steps)
    learning_rate_after = config.learning_rates(config.learning_rate, total_steps)
    log_every = in_steps(config.logging_steps, total_steps)
    eval_every = config.steps_between_evaluations(epoch_steps, total_steps)
    order = step_indices(
        len(train_data), pairs_per_step, config.seed if config.train_sampling_strategy == "random" else None
    )
    logger.info("Training for %d steps of up to %d pairs on %s.", total_steps, pairs_per_step, backend.device)

    skipped = skipped_in_a_row = 0
    with closing(Reporter(config, total_steps)) as reporter:
        if eval_data and config.eval_on_start:
            with reporter.clock_stopped():
                reporter.write(0, score_dataset(eval_data, models, backend, config))

        for step, indices in enumerate(itertools.islice(order, total_steps), start=1):
            micro_batches = split(indices, config.per_device_train_batch_size)
            passed = run_pairs(train_data, indices, micro_batches, models, backend, config)
            learning_rate = learning_rate_after(step - 1)
            grad_norm = backend.step(learning_rate)
            reporter.add_step(passed)

            skipped_in_a_row = 0 if math.isfinite(grad_norm) else skipped_in_a_row + 1
            if skipped_in_a_row:
                skipped += 1
                logger.warning("Step %d was skipped: its gradient is not finite.", step)
            if skipped_in_a_row == min(_MOST_SKIPS_IN_A_ROW, total_steps):
                raise UsageError(
                    f"The gradient was not finite in {skipped_in_a_row} steps in a row. "
                    "Lower learning_rate, or use bf16 or float32 in place of fp16."
                )

            record: dict[str, float] = {}
            evaluates = eval_data is not None and (step % eval_every == 0 or step == total_steps)
            if evaluates or step % log_every == 0 or step == total_steps or (step == 1 and config.logging_first_step):
                record = reporter.summarise()
                record |= {"grad_norm": grad_norm, "learning_rate": learning_rate, "epoch": step / epoch_steps}
                record |= {"skipped_steps": skipped}
                if eval_data and evaluates:
                    with reporter.clock_stopped():
                        record |= score_dataset(eval_data, models, backend, config)
                reporter.write(step, record)
    return {"step": total_steps, **record}
