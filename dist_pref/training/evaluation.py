"""Scores a dataset without training."""

import logging

import numpy as np
import torch
from tqdm import tqdm

from dist_pref.backends.single import Single
from dist_pref.data.order import split
from dist_pref.data.preparation import PairDataset
from dist_pref.training.config import Config
from dist_pref.training.inputs import Inputs
from dist_pref.training.models import Models, load_models
from dist_pref.training.passes import run_pairs

logger = logging.getLogger(__name__)


def evaluate(config: Config) -> dict[str, float]:
    """The loss and metrics of `eval_dataset_name`, else of `dataset_name`, under keys that start with `eval_`."""
    backend = Single(config)
    inputs = Inputs(config)
    data = inputs.eval_pairs(held_out=False)
    if config.needs_reference and not config.ref_model_name_or_path:
        logger.warning("The model is its own reference, so every reward is 0. Set ref_model_name_or_path to compare.")
    return score_dataset(data, load_models(config, inputs, backend), backend, config)


@torch.no_grad()
def score_dataset(data: PairDataset, models: Models, backend: Single, config: Config) -> dict[str, float]:
    model, indices = models.policy.model, np.arange(len(data))
    was_training = model.training
    model.eval()
    batches = split(indices, config.per_device_eval_batch_size)
    with tqdm(batches, "Evaluating", unit="batch", leave=False, disable=config.disable_tqdm) as progress:
        means = run_pairs(data, indices, progress, models, backend, config).metrics.means()
    model.train(was_training)
    return {f"eval_{name}": value for name, value in means.items()}
