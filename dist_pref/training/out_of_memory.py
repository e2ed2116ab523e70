"""Says what would help when the GPU's memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from dist_pref.training.config import Config


@contextmanager
def explaining_out_of_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        error.add_note("Settings that would help:" + "".join(f"\n  {remedy}" for remedy in _remedies(config)))
        raise


def _remedies(config: Config) -> list[str]:
    is_sharded = config.backend in ("fsdp", "fsdp2", "zero3")
    has_adapter = config.use_peft or Path(config.model_name_or_path, "adapter_config.json").exists()
    has_own_reference = config.needs_reference and bool(config.ref_model_name_or_path or not has_adapter)
    applies = {
        "gradient_checkpointing: true": not config.gradient_checkpointing,
        "a lower per_device_train_batch_size, with more gradient_accumulation_steps": (
            config.per_device_train_batch_size > 1 and not config.max_tokens_per_batch
        ),
        "a lower max_tokens_per_batch": bool(config.max_tokens_per_batch),
        "a lower per_device_eval_batch_size": config.per_device_eval_batch_size > 1,
        "precompute_ref_log_probs: true": has_own_reference
        and not (config.precompute_ref_log_probs or config.sync_ref_model),
        "layer_memory_gib: 0": config.gradient_checkpointing and config.layer_memory_gib != 0,
        "a lower head_memory_gib": config.head_memory_gib > 0.5,
        "backend: fsdp2, on several GPUs": not (is_sharded or config.load_in_4bit),
        "dtype: bfloat16": config.dtype == "float32" and not config.fp16,
        "use_peft: true": not has_adapter,
        "load_in_4bit: true, for an adapter's base model": has_adapter and not (config.load_in_4bit or is_sharded),
        "for long pairs: mlp_tiles, sequence_parallel_size, activation_offloading, or a lower max_length": True,
    }
    return [remedy for remedy, helps in applies.items() if helps]
