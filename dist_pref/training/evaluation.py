"""Scores a dataset without training."""

import time
from collections.abc import Callable

import numpy as np

from dist_pref.backends.base import Backend
from dist_pref.log import guarding_log
from dist_pref.models.layers import evaluating
from dist_pref.training.config import Config
from dist_pref.training.loader import evaluation_sets
from dist_pref.training.output.reporting import eval_prefix, progress_bar
from dist_pref.training.setup.data import BatchedData
from dist_pref.training.setup.models import Models, load_models, policy_recipe
from dist_pref.training.setup.start import explaining_out_of_memory, started
from dist_pref.training.step import Pass


def evaluate(config: Config) -> dict[str, float]:
    """The loss and metrics of the evaluation data, else of the training data, under keys that start with `eval_`."""
    with guarding_log(), explaining_out_of_memory(config), started(config) as (backend, inputs):
        sets = evaluation_sets(inputs, backend.world, None)
        recipe = policy_recipe(config, inputs, is_trained=False)
        return score_sets(sets, load_models(config, inputs, backend, recipe, list(sets.values())), backend, config)


def score_sets(
    sets: dict[str, BatchedData],
    models: Models,
    backend: Backend,
    config: Config,
    check_for_stop: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Every rank calls `check_for_stop` between micro-batches. It ends the evaluation by raising."""

    def after_micro_batch(examples: int) -> None:
        progress.update(examples)
        check_for_stop()

    scores: dict[str, float] = {}
    for name, batched in sets.items():
        began, count = time.perf_counter(), len(batched.data)
        with (
            evaluating(models.policy.model),
            progress_bar(f"Evaluating {name}".strip(), count, "row", config, leave=False) as progress,
        ):
            scoring = Pass(batched, np.arange(count), models, backend, config, trains=False)
            means = scoring.run(after_micro_batch)()
        seconds, batches = time.perf_counter() - began, len(scoring.micro_batches)
        speed = {"runtime": seconds, "samples_per_second": count / seconds, "steps_per_second": batches / seconds}
        scores |= {eval_prefix(name) + key: value for key, value in (means | speed).items()}
    return scores
