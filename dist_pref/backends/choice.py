"""Turns the `backend` key, and the launcher's environment, into a running backend."""

import os
import re
from collections.abc import Callable
from functools import cache, partial
from glob import glob
from importlib.util import find_spec

import torch
import torch.distributed as dist

from dist_pref.backends.base import Backend
from dist_pref.backends.ddp import Ddp
from dist_pref.backends.fsdp import Fsdp
from dist_pref.backends.fsdp2 import Fsdp2
from dist_pref.backends.options import EngineOptions
from dist_pref.backends.single import Single
from dist_pref.backends.traits import Traits
from dist_pref.errors import UsageError
from dist_pref.kernels.devices import compile_to_own_disk
from dist_pref.parallel.launcher import ON_ITS_OWN, launched_processes, refuse_bare_mpirun, srun_variables
from dist_pref.parallel.world import World

_TORCH_BACKENDS: dict[str, Callable[[Traits, World], Backend]] = {"ddp": Ddp, "fsdp": Fsdp, "fsdp2": Fsdp2}


def start_backend(options: EngineOptions, unsharded_bytes: Callable[[], int]) -> Backend:
    """Only `backend: auto` calls `unsharded_bytes`, which returns what the models would take on a GPU under DDP."""
    _check_accelerate_settings(options)
    if options.uses_bitsandbytes and find_spec("bitsandbytes") is None:
        raise UsageError(f"optim: {options.optim} needs bitsandbytes; run: pip install bitsandbytes")
    if not options.use_cpu:
        refuse_unusable_gpus()
    if not dist.is_initialized():
        refuse_bare_mpirun()
    if (processes := launched_processes()) > 1:
        compile_to_own_disk()
    joined = cache(partial(_join, options))

    def fraction_of_gpu() -> float:
        if not options.on_gpu:
            return 0
        world = joined()
        memory = min(world.gather_objects(torch.cuda.get_device_properties(world.device).total_memory))
        return world.on_main(unsharded_bytes) / memory

    traits = Traits.of(options, processes, fraction_of_gpu)
    if traits.name == "single":
        return Single(traits, World.alone(options.on_gpu))
    return _start_deepspeed(traits) if traits.zero else _TORCH_BACKENDS[traits.name](traits, joined())


def _join(options: EngineOptions) -> World:
    if not dist.is_initialized() and (variables := srun_variables()):
        world = _join_sruns_tasks(options, variables)
    else:
        world = World.join(options.on_gpu, options.ddp_timeout)
    return world.in_sequence_groups(options.sequence_parallel_size)


def _join_sruns_tasks(options: EngineOptions, variables: dict[str, str]) -> World:
    if options.on_gpu and (tasks := int(variables["LOCAL_WORLD_SIZE"])) > torch.cuda.device_count():
        raise UsageError(
            f"srun started {tasks} tasks on this node, but each sees {torch.cuda.device_count()} of its GPUs. "
            "Start one task per GPU, with --gpus-per-node in place of --gpus-per-task, or use launch/slurm.sh."
        )
    os.environ.update(variables)  # torch and DeepSpeed read them from the environment
    world = World.join(options.on_gpu, options.ddp_timeout)
    # People also use srun for sweeps, with another config in each task. Those must not be joined into one run.
    first, *others = world.gather_objects(options.model_dump())
    if keys := [key for key in first if any(other[key] != first[key] for other in others)]:
        raise UsageError(f"srun's tasks make one job, but their configs differ in {', '.join(keys)}. {ON_ITS_OWN}")
    return world


def _start_deepspeed(traits: Traits) -> Backend:
    if find_spec("deepspeed") is None:
        raise UsageError(f"The backend {traits.name} needs DeepSpeed; run: pip install 'deepspeed>=0.20.3,<0.21'")
    world = _join(traits.options)
    # DeepSpeed reads the local rank and the kind of device from the environment.
    os.environ.setdefault("LOCAL_RANK", "0")
    if not traits.options.on_gpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    from dist_pref.backends.deepspeed.engine import DeepSpeed

    return DeepSpeed(traits, world)


def _check_accelerate_settings(options: EngineOptions) -> None:
    """Refuses accelerate's settings that the run would ignore. `accelerate launch` only starts the processes."""
    for plugin in ("FSDP", "DEEPSPEED"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise UsageError(
                f"accelerate is set up for {plugin}, but here the backend key decides. "
                "Launch with --multi_gpu, and set backend (and deepspeed, for your own JSON) in the run's config."
            )
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if asked != "no" and {"bf16": torch.bfloat16, "fp16": torch.float16}.get(asked, asked) != options.compute_dtype:
        raise UsageError(f"accelerate is set up for {asked}, but the run is not; set bf16 or fp16 in the run's config.")


def refuse_unusable_gpus() -> None:
    """Raises `UsageError` if the machine has a GPU that torch cannot use, so that the run does not take the CPU."""
    if not torch.backends.cuda.is_built() or torch.cuda.is_available():
        return
    try:
        torch.cuda.init()  # its error has the reason, which `is_available` only gives once, as a warning
    except RuntimeError as error:
        # The count comes from NVML, which works with a driver of any age, and leaves out hidden GPUs.
        if torch.cuda.device_count() or _has_uncounted_gpu(str(error)):
            raise UsageError(
                f"This machine has a GPU, but torch {torch.__version__} cannot use it. Update or reload the driver, "
                f"or install a torch that is built for it; to run on the CPU, set use_cpu: true. torch says: {error}"
            ) from error


def _has_uncounted_gpu(reason: str) -> bool:
    """Whether there is a GPU that torch's count misses: a MIG device, or one whose new driver awaits a reboot."""
    is_shown = re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    blames_driver = re.search(r"too old|Error 80[234]", reason)
    return bool(is_shown and blames_driver and glob("/dev/nvidia[0-9]*"))
