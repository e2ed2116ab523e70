"""Shortens the configured run to one small step, takes that step, and passes its results to `comparison`."""

import copy
import logging
import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from dist_pref.backends.base import Backend
from dist_pref.cli.check.comparison import Comparison, Observed, Result
from dist_pref.cli.check.oracle import Arithmetic
from dist_pref.data.batch.device_batch import RankBatch
from dist_pref.data.batch.micro_batch import as_written
from dist_pref.data.dataset import ExampleDataset
from dist_pref.errors import UsageError
from dist_pref.kernels.head.types import TokenScores
from dist_pref.models.load import LoadSpec
from dist_pref.models.score.scorer import Scorer
from dist_pref.models.source import ModelSource
from dist_pref.training.config import Config
from dist_pref.training.loader import TrainingData
from dist_pref.training.setup.data import BatchedData
from dist_pref.training.setup.models import Models, load_models, policy_spec
from dist_pref.training.setup.sources import Sources
from dist_pref.training.setup.start import started
from dist_pref.training.step import Pass

logger = logging.getLogger(__name__)

_LARGE_MODEL, _LAYERS_KEPT, _MOST_LAYERS = 400e6, 4, 8
_ROWS_PER_DEVICE, _MAX_TOKENS = 2, 256
# Every backend's gradient can be read off one SGD step. With so large a rate, the weights' rounding is negligible.
_LEARNING_RATE = 2.0**16
_MAX_TRIES = 24


def check(config: Config) -> list[Result]:
    with started(config) as (backend, sources):
        return _check(config, backend, sources)


def _check(config: Config, backend: Backend, sources: Sources) -> list[Result]:
    world = backend.world
    # Plain SGD shows the gradient; dropout and a cached reference would leave nothing to compare.
    plain = {"optim": "sgd", "weight_decay": 0.0, "max_grad_norm": 0.0, "disable_dropout": True}
    short = {"per_device_train_batch_size": min(config.per_device_train_batch_size, _ROWS_PER_DEVICE)}
    short["plan_steps"] = bool(config.max_tokens_per_batch)  # or the two micro-batches below would become one
    config = config.model_copy(update=plain | short | {"precompute_ref_log_probs": False, "router_aux_loss_coef": 0.0})
    backend.options = config
    training = TrainingData.read(config, sources, world)
    inputs, batched, data = training.inputs, training.sample, training.sample.data
    for source in {inputs.policy, inputs.reference}:
        _keep_first_layers(source)

    # If the run accumulates gradients, the step has two micro-batches, and the second is one row short.
    micro_batch = config.per_device_train_batch_size * world.data_size
    count = micro_batch if config.gradient_accumulation_steps == 1 else max(2, 2 * micro_batch - 1)
    indices = np.argsort(data.lengths.tokens.clip(min=_MAX_TOKENS), kind="stable")[:count]
    spec = policy_spec(config, inputs.sources, is_trained=True)
    if spec.new_adapter:  # LoRA's B starts at zero by default, which would make A's gradient zero
        spec = replace(spec, new_adapter=replace(spec.new_adapter, init_lora_weights=False))
    models = load_models(inputs, backend, spec, [batched])
    observed, spec = _observe(batched, indices, models, backend, config), models.spec
    del models  # the oracle needs their memory

    comparison = Comparison(data, indices, observed, world.device, _arithmetic(config, backend))
    return world.on_main(lambda: comparison.results(spec, LoadSpec(inputs.reference), micro_batch, config))


def _keep_first_layers(source: ModelSource) -> None:
    """Cuts a large model to a few layers, of every type it has, so that the float32 oracle fits one device."""
    config = source.config.get_text_config()
    types = list(getattr(config, "layer_types", None) or ())[:_MOST_LAYERS]
    kept = max([_LAYERS_KEPT, *(types.index(each) + 1 for each in types)])
    if config.num_hidden_layers <= kept or (whole := source.skeleton()).num_parameters() <= _LARGE_MODEL:
        return
    uncut = copy.deepcopy(vars(config))
    for key, value in config.to_dict().items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers:
            setattr(config, key, value[:kept])
    config.num_hidden_layers = kept
    if _shapes(source.skeleton()) <= _shapes(whole):
        logger.info("Checking the first %d layers of %s, with its own head.", kept, source.name)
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


def _observe(batched: BatchedData, indices: np.ndarray, models: Models, backend: Backend, config: Config) -> Observed:
    data, size = batched.data, config.per_device_train_batch_size
    policy = _token_scores(models.policy, data, indices, size, backend)
    scorer = models.reference.scorer if models.reference else None
    reference = _token_scores(scorer, data, indices, size, backend).logps if scorer else None
    before = backend.weights_on_main(models.policy.wrapper, only_trained=True)
    for _ in range(_MAX_TRIES):  # loss scaling skips steps until it has found its scale
        step = Pass(batched, indices, models, backend, config, trains=True)
        loss = step.run()()["loss"]
        if math.isfinite(grad_norm := backend.step(_LEARNING_RATE)()):
            after = backend.weights_on_main(models.policy.wrapper, only_trained=True)
            gradients = {name: (before.pop(name) - after.pop(name)) / _LEARNING_RATE for name in list(before)}
            return Observed(policy, reference, None if step.kl is None else step.kl.cpu(), loss, grad_norm, gradients)
    raise UsageError("The gradient is not finite; use bf16 or float32 in place of fp16.")


def _token_scores(
    scorer: Scorer, data: ExampleDataset, indices: np.ndarray, size: int, backend: Backend
) -> TokenScores:
    world, longest = backend.world, int(data.scored_lengths[indices].flat.max())
    parts = []
    for micro_batch in as_written(indices, size, world.data_size):
        batch = RankBatch(data, micro_batch, world, [scorer.plan])
        scores = scorer(batch, trains=False, statistics=True, collision=True).tokens
        fields = torch.stack([field for field in scores if field is not None])
        padded = torch.nn.functional.pad(fields, (0, longest - fields.shape[-1]))
        answers = [len(data.scored_lengths[part].flat) for part in micro_batch.parts]
        parts.append(world.gather_parts(padded.mT, answers).mT)
    return TokenScores(*torch.cat(parts, 1).cpu())
