"""The first things every command does on every rank: read the inputs' configs, and start the backend."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache, partial

import torch

from dist_pref.backends.base import Backend
from dist_pref.backends.choice import start_backend
from dist_pref.models.slicing import check_can_slice
from dist_pref.parallel.world import launched_processes
from dist_pref.training.config import Config
from dist_pref.training.inputs import Inputs

logger = logging.getLogger(__name__)


@contextmanager
def started(config: Config) -> Iterator[tuple[Backend, Inputs]]:
    device = "cuda" if config.on_gpu else "cpu"
    # A run depends neither on its caller's grad mode nor on its autocast.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device, enabled=False):
        backend, inputs = _start(config)
        with closing(backend):
            yield backend, inputs


def _start(config: Config) -> tuple[Backend, Inputs]:
    read_inputs = cache(partial(Inputs, config))
    if config.sequence_parallel_size > 1:  # before the groups are made
        for source in (read_inputs().policy, read_inputs().reference):
            check_can_slice(source, config.sequence_parallel_size, launched_processes())
    backend = start_backend(config, lambda: _unsharded_bytes(config, read_inputs()))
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


def _unsharded_bytes(config: Config, inputs: Inputs) -> int:
    if inputs.policy.is_quantised:  # they cannot be sharded
        return 0
    weights = sum(parameter.nbytes for parameter in inputs.policy.skeleton().parameters())
    # A full fine-tune adds gradients and AdamW's two moments, and in bfloat16 the remainders.
    policy_copies = 1 if inputs.trains_adapter else 4 + (config.dtype == "bfloat16")
    holds_reference = inputs.has_separate_reference(is_trained=True) and not config.precompute_ref_log_probs
    return weights * (policy_copies + holds_reference)
