"""Scores a dataset without training."""

import time
from collections.abc import Callable

import numpy as np

from dist_pref.backends.base import Backend
from dist_pref.data.dataset import PairDataset
from dist_pref.log import guarding_log
from dist_pref.models.layers import evaluating
from dist_pref.training.config import Config
from dist_pref.training.loader import open_loader
from dist_pref.training.output.reporting import progress_bar
from dist_pref.training.setup.inputs import BatchedData
from dist_pref.training.setup.models import Models, load_models, policy_recipe
from dist_pref.training.setup.start import explaining_out_of_memory, started
from dist_pref.training.step import Pass


def evaluate(config: Config) -> dict[str, float]:
    """The loss and metrics of `eval_dataset_name`, else of `dataset_name`, under keys that start with `eval_`."""
    with guarding_log(), explaining_out_of_memory(config), started(config) as (backend, inputs):
        data = open_loader(lambda: inputs.eval_source(held_out=False), inputs, backend.world).sample()
        datasets = [BatchedData(data, None, config.eval_batching)]
        models = load_models(config, inputs, backend, policy_recipe(config, inputs, is_trained=False), datasets)
        return score_dataset(data, models, backend, config)


def score_dataset(
    data: PairDataset,
    models: Models,
    backend: Backend,
    config: Config,
    check_for_stop: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Every rank calls `check_for_stop` between micro-batches. It ends the evaluation by raising."""

    def after_micro_batch(pairs: int) -> None:
        progress.update(pairs)
        check_for_stop()

    began, indices = time.perf_counter(), np.arange(len(data))
    with (
        evaluating(models.policy.model),
        progress_bar("Evaluating", len(data), "pair", config, leave=False) as progress,
    ):
        scoring = Pass(data, indices, config.eval_batching, models, backend, config, trains=False)
        means = scoring.run(after_micro_batch)()
    seconds, batches = time.perf_counter() - began, len(scoring.micro_batches)
    speed = {"runtime": seconds, "samples_per_second": len(data) / seconds, "steps_per_second": batches / seconds}
    return {f"eval_{name}": value for name, value in (means | speed).items()}
