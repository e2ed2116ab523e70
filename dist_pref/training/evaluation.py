"""Scores a dataset without training."""

import time
from collections.abc import Callable

import numpy as np
import torch

from dist_pref.backends.base import Backend
from dist_pref.data.pairs import PairDataset
from dist_pref.log import guarding_log
from dist_pref.models.training_mode import evaluating
from dist_pref.training.config import Config
from dist_pref.training.feeds import open_feed
from dist_pref.training.models import Models, load_models, policy_recipe
from dist_pref.training.out_of_memory import explaining_out_of_memory
from dist_pref.training.passes import run_pairs
from dist_pref.training.reference_cache import Reading
from dist_pref.training.reporting import progress_bar
from dist_pref.training.start import started


def evaluate(config: Config) -> dict[str, float]:
    """The loss and metrics of `eval_dataset_name`, else of `dataset_name`, under keys that start with `eval_`."""
    with guarding_log(), explaining_out_of_memory(config), started(config) as (backend, inputs):
        data = open_feed(lambda: inputs.eval_source(held_out=False), inputs, backend.world).sample()
        readings = [Reading(data, None, config.eval_batching)]
        models = load_models(config, inputs, backend, policy_recipe(config, inputs, is_trained=False), readings)
        return score_dataset(data, models, backend, config)


@torch.no_grad()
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
        means = run_pairs(data, indices, config.eval_batching, models, backend, config, after_micro_batch)
    seconds = time.perf_counter() - began
    batches = len(
        config.eval_batching.plan(indices, data.lengths, backend.world.data_size, models.layouts(data.lengths))
    )
    speed = {"runtime": seconds, "samples_per_second": len(data) / seconds, "steps_per_second": batches / seconds}
    return {f"eval_{name}": value for name, value in (means | speed).items()}
