"""What surrounds every command on every rank: the backend, the inputs, and advice on running out of memory."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial

import torch

from dist_pref.backends.base import Backend
from dist_pref.backends.choice import start_backend
from dist_pref.backends.traits import parameter_bytes
from dist_pref.errors import UsageError
from dist_pref.models.source import ModelSource
from dist_pref.parallel.launcher import launched_processes
from dist_pref.training.config import Config
from dist_pref.training.export import as_model_folder
from dist_pref.training.remedies import explaining_out_of_memory
from dist_pref.training.setup.inputs import Inputs
from dist_pref.training.setup.objects import Objects

logger = logging.getLogger(__name__)


@contextmanager
def started(config: Config, objects: Objects | None = None) -> Iterator[tuple[Backend, Inputs]]:
    device = "cuda" if config.on_gpu else "cpu"
    # A run depends neither on its caller's grad mode nor on its autocast. Only the outermost autocast empties the cache
    # of cast weights, so with the cache on, every step would see the first step's weights.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device, enabled=False, cache_enabled=False):
        backend, inputs = _start(config, with_checkpoints_exported(config, objects))
        with closing(backend), explaining_out_of_memory(config, backend.traits, inputs.policy):
            yield backend, inputs


def with_checkpoints_exported(config: Config, objects: Objects | None = None) -> Objects:
    objects, reference = objects or Objects(), config.ref_model_name_or_path
    if objects.model is None:
        config.check_has_model()
        objects = replace(objects, model=as_model_folder(config.model_name_or_path, config))
    if objects.ref_model is None and reference:
        objects = replace(objects, ref_model=as_model_folder(reference, config))
    return objects


def _start(config: Config, objects: Objects) -> tuple[Backend, Inputs]:
    read_inputs = cache(partial(Inputs, config, objects))
    if config.sequence_parallel_size > 1:  # before the groups are made
        for source in (read_inputs().policy, read_inputs().reference):
            check_sequence_parallel_size(source, config.sequence_parallel_size, launched_processes())
    backend = start_backend(config, lambda: unsharded_bytes(config, read_inputs()))
    world = backend.world
    precision = backend.compute_dtype or config.dtype
    logger.info(
        "Backend: %s, %d x %s, computing in %s.",
        backend.name,
        world.size,
        world.device.type,
        str(precision).removeprefix("torch."),
    )
    if world.sequence.size > 1:
        logger.info("Sequence parallelism: %d groups of %d.", world.data_size, world.sequence.size)
    return backend, world.on_all(read_inputs)


def unsharded_bytes(config: Config, inputs: Inputs) -> int:
    """Returns what the models would take on each GPU under DDP with AdamW. `backend: auto` chooses by it."""
    if inputs.policy.is_quantised:  # each GPU loads them whole in any case
        return 0
    with torch.device("meta"):
        model = inputs.policy.skeleton()
    model.tie_weights()  # a skeleton has come apart
    weights = sum(parameter.nbytes for parameter in model.parameters())
    trained = sum(weight.numel() * sum(parameter_bytes(weight.itemsize)) for weight in model.parameters())
    holds_reference = inputs.has_separate_reference(is_trained=True) and not config.precompute_ref_log_probs
    return int(weights if inputs.trains_adapter else trained) + (weights if holds_reference else 0)


def check_sequence_parallel_size(source: ModelSource, size: int, processes: int) -> None:
    config = source.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    sizes = [each for each in range(1, processes + 1) if processes % each == heads % each == 0]
    if processes == 1:
        raise UsageError(
            f"sequence_parallel_size {size} needs that many processes; start them with launch/torchrun.sh."
        )
    if size not in sizes:
        raise UsageError(
            f"sequence_parallel_size {size} must divide both the {processes} processes and the {heads} attention heads "
            f"of {source.name}; use one of: {', '.join(map(str, sizes))}."
        )
