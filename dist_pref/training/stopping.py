"""Ends a run in good order when it is asked to, and says what would help when memory runs out."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from dist_pref.parallel.world import World
from dist_pref.training.config import Config


@contextmanager
def deferring_sigterm(world: World) -> Iterator[Callable[[], bool]]:
    """Yields a collective call that tells whether any rank has had SIGTERM."""
    received = threading.Event()

    def is_asked_to_stop() -> bool:
        flag = torch.tensor(int(received.is_set()), device=world.device)
        if world.size > 1:
            dist.all_reduce(flag)
        return bool(flag)

    if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
        yield is_asked_to_stop
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield is_asked_to_stop
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


@contextmanager
def explaining_out_of_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        error.add_note("Settings that would help:" + "".join(f"\n  {remedy}" for remedy in _remedies(config)))
        raise


def _remedies(config: Config) -> list[str]:
    is_sharded = config.backend in ("fsdp", "fsdp2", "zero3")
    has_own_reference = config.needs_reference and bool(config.ref_model_name_or_path or not config.use_peft)
    applies = {
        "gradient_checkpointing: true": not config.gradient_checkpointing,
        "a lower per_device_train_batch_size, with more gradient_accumulation_steps": (
            config.per_device_train_batch_size > 1 and not config.max_tokens_per_batch
        ),
        "a lower max_tokens_per_batch": bool(config.max_tokens_per_batch),
        "a lower per_device_eval_batch_size": config.per_device_eval_batch_size > 1,
        "precompute_ref_log_probs: true": has_own_reference
        and not (config.precompute_ref_log_probs or config.sync_ref_model),
        "a lower head_memory_gib": config.head_memory_gib > 0.5,
        "backend: fsdp2, on several GPUs": not is_sharded,
        "use_peft: true, with dtype: bfloat16": not config.use_peft,
        "for long pairs: mlp_tiles, sequence_parallel_size, activation_offloading, or a lower max_length": True,
    }
    return [remedy for remedy, helps in applies.items() if helps]
