"""Starts a command on every rank: sets up the backend, opens the sources, and explains running out of memory."""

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
from dist_pref.parallel.world import World
from dist_pref.training.config import Config
from dist_pref.training.export import as_model_folder
from dist_pref.training.loader import TrainingData
from dist_pref.training.output.reporting import hide_libraries_bars
from dist_pref.training.remedies import explaining_out_of_memory
from dist_pref.training.setup.objects import Objects
from dist_pref.training.setup.sources import Sources

logger = logging.getLogger(__name__)

# A model in 4 bits counts for this share of its size, so that it is sharded only if it would nearly fill a GPU.
# Such models run on small cards, between which gathering is slow.
_IF_PACKED = 0.6


@contextmanager
def started(config: Config, objects: Objects | None = None) -> Iterator[tuple[Backend, Sources]]:
    device = "cuda" if config.on_gpu else "cpu"
    # A run must not depend on its caller's grad mode or autocast. Only the outermost autocast empties the cache
    # of cast weights, so with the cache on, every step would see the first step's weights.
    no_autocast = torch.autocast(device, enabled=False, cache_enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), no_autocast, hide_libraries_bars(config.disable_tqdm):
        backend, sources = _start(config, with_checkpoints_exported(config, objects))
        with closing(backend), explaining_out_of_memory(config, backend.traits, sources.policy):
            yield backend, sources


def with_checkpoints_exported(config: Config, objects: Objects | None = None) -> Objects:
    objects, reference = objects or Objects(), config.ref_model_name_or_path
    if objects.model is None:
        config.check_has_model()
        objects = replace(objects, model=as_model_folder(config.model_name_or_path, config))
    if objects.ref_model is None and reference:
        objects = replace(objects, ref_model=as_model_folder(reference, config))
    return objects


def read_training_data(config: Config) -> TrainingData:
    """Reads the training data for a command that runs in one process and loads no weights."""
    sources = Sources.open(config, with_checkpoints_exported(config))
    return TrainingData.read(config, sources, World.alone(on_gpu=False))


def _start(config: Config, objects: Objects) -> tuple[Backend, Sources]:
    open_sources = cache(partial(Sources.open, config, objects))
    if config.sequence_parallel_size > 1:  # check this before the backend makes the process groups
        for source in (open_sources().policy, open_sources().reference):
            check_sequence_parallel_size(source, config.sequence_parallel_size, launched_processes())
    backend = start_backend(config, lambda: unsharded_bytes(config, open_sources()))
    world = backend.world
    precision = str(backend.compute_dtype or config.dtype).removeprefix("torch.")
    logger.info("Backend: %s, %d x %s, computing in %s.", backend.name, world.size, world.device.type, precision)
    if world.sequence.size > 1:
        logger.info("Sequence parallelism: %d groups of %d.", world.data_size, world.sequence.size)
    return backend, world.on_all(open_sources)


def unsharded_bytes(config: Config, sources: Sources) -> int:
    """Returns what the models would take on each GPU under DDP with AdamW. `backend: auto` chooses by it."""
    policy, trains_adapter = sources.policy, sources.trains_adapter(config)
    if policy.is_quantised and (policy.adapter.use_dora if policy.adapter else config.use_dora):  # fsdp2 refuses it
        return 0
    own = _unsharded_bytes_of(policy, is_trained=not trains_adapter, keeps_mxfp4=trains_adapter)
    if not sources.has_separate_reference(config, is_trained=True):
        return own
    keeps_mxfp4 = sources.reference is not policy and not config.sync_ref_model
    reference = _unsharded_bytes_of(sources.reference, is_trained=False, keeps_mxfp4=keeps_mxfp4)
    return max(own, reference) if config.precompute_ref_log_probs else own + reference


def _unsharded_bytes_of(source: ModelSource, *, is_trained: bool, keeps_mxfp4: bool) -> int:
    with torch.device("meta"):
        model = source.skeleton()
    model.tie_weights()  # building a skeleton unties them
    if packed := source.packed_bytes(model, (), keeps_mxfp4=keeps_mxfp4):
        return int(_IF_PACKED * sum(packed.get(weight, weight.nbytes) for weight in model.parameters()))
    if is_trained:
        return int(sum(weight.numel() * sum(parameter_bytes(weight.itemsize)) for weight in model.parameters()))
    return sum(weight.nbytes for weight in model.parameters())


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
