"""Shortens the configured run to one small step, and checks it."""

import copy
import logging
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from dist_pref.backends.base import Backend
from dist_pref.checking.comparison import Comparison, Row
from dist_pref.checking.observed import observe
from dist_pref.checking.plain import Arithmetic
from dist_pref.models.building import Recipe
from dist_pref.models.loading import ModelSource
from dist_pref.training.config import Config
from dist_pref.training.feeds import open_feed
from dist_pref.training.inputs import Inputs
from dist_pref.training.models import load_models, policy_recipe
from dist_pref.training.reference_cache import Reading
from dist_pref.training.start import started

logger = logging.getLogger(__name__)

_LARGE_MODEL, _LAYERS_KEPT = 400e6, 4
_PAIRS_PER_DEVICE, _MOST_TOKENS = 2, 256


def check(config: Config) -> list[Row]:
    with started(config) as (backend, inputs):
        return _check(config, backend, inputs)


def _check(config: Config, backend: Backend, inputs: Inputs) -> list[Row]:
    world = backend.world
    data = open_feed(inputs.train_source, inputs, world).sample(config.streaming_buffer_size)
    for source in {inputs.policy, inputs.reference}:
        _keep_first_layers(source)
    # Plain SGD shows the gradient; dropout and a cached reference would leave nothing to compare.
    plain = {"optim": "sgd", "weight_decay": 0.0, "max_grad_norm": 0.0, "disable_dropout": True}
    short = {"per_device_train_batch_size": min(config.per_device_train_batch_size, _PAIRS_PER_DEVICE)}
    config = config.model_copy(update=plain | short | {"precompute_ref_log_probs": False, "router_aux_loss_coef": 0.0})
    backend.options = config

    # Accumulation, if the run has it, with a last micro-batch that is one pair short.
    micro_batch = config.per_device_train_batch_size * world.data_size
    count = micro_batch if config.gradient_accumulation_steps == 1 else max(2, 2 * micro_batch - 1)
    indices = np.argsort(data.lengths.sum(1).clip(min=_MOST_TOKENS), kind="stable")[:count]
    recipe = policy_recipe(config, inputs, is_trained=True)
    if recipe.new_adapter:  # as it starts, at zero, half of its gradient is zero
        recipe = replace(recipe, new_adapter=replace(recipe.new_adapter, init_lora_weights=False))
    readings = [Reading(data, None, config.train_batching)]
    observed = observe(data, indices, load_models(config, inputs, backend, recipe, readings), backend, config)

    pairs = list(zip(data.take(indices.tolist()), data.image_prompts(indices.tolist()), strict=True))
    comparison = Comparison(pairs, observed, world.device, _arithmetic(config, backend))
    return world.on_main(lambda: comparison.rows(recipe, Recipe(inputs.reference), micro_batch, config))


def _keep_first_layers(source: ModelSource) -> None:
    """The oracle must fit one device, in float32."""
    config = source.config.get_text_config()
    if config.num_hidden_layers <= _LAYERS_KEPT or (whole := source.skeleton()).num_parameters() <= _LARGE_MODEL:
        return
    uncut = copy.deepcopy(vars(config))
    for key, value in config.to_dict().items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers:
            setattr(config, key, value[:_LAYERS_KEPT])
    config.num_hidden_layers = _LAYERS_KEPT
    if _shapes(source.skeleton()) <= _shapes(whole):
        logger.info("Checking the first %d layers of %s, with its own head.", _LAYERS_KEPT, source.name)
    else:
        vars(config).update(uncut)
        logger.info("Checking all the layers of %s, since their number shapes its other weights.", source.name)


def _shapes(model: nn.Module) -> set[tuple[str, torch.Size]]:
    return {(name, parameter.shape) for name, parameter in model.named_parameters()}


def _arithmetic(config: Config, backend: Backend) -> Arithmetic | None:
    weights = backend.compute_dtype if backend.casts_weights and backend.compute_dtype else getattr(torch, config.dtype)
    return (
        None if weights == torch.float32 and not backend.compute_dtype else Arithmetic(weights, backend.compute_dtype)
    )
