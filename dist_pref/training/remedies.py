"""The settings that save GPU memory. The out-of-memory error lists them, and `dist-pref estimate` searches them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from dist_pref.backends.traits import Traits
from dist_pref.errors import UsageError
from dist_pref.models.source import ModelSource
from dist_pref.training.config import Config

_CAPS_TRIED = (32768, 16384, 8192, 4096, 2048)


class Remedy(NamedTuple):
    advice: str  # its line in the out-of-memory error
    keys: dict[str, Any]  # the config keys that apply it; empty if the user has to choose a value
    is_advised: bool = True  # whether it would help the run as that is configured now
    is_searched: bool = True  # whether `estimate` tries it, which is together with the remedies before it


def remedies(config: Config, traits: Traits, policy: ModelSource, *, has_experts: bool = False) -> Iterator[Remedy]:
    """Yields the cheapest first, and last those that change the result. The run may still refuse a remedy's keys."""
    has_adapter = config.use_peft or policy.adapter is not None
    yield Remedy("gradient_checkpointing: true", {"gradient_checkpointing": True}, not config.gradient_checkpointing)
    yield Remedy("layer_memory_gib: 0", {"layer_memory_gib": 0}, config.layer_memory_gib != 0)
    if config.needs_reference and (config.ref_model_name_or_path or not has_adapter):
        helps = not config.precompute_ref_log_probs
        yield Remedy("precompute_ref_log_probs: true", {"precompute_ref_log_probs": True}, helps)
    helps, has_several = not traits.shards_weights, traits.processes > 1
    yield Remedy("backend: fsdp2, on several GPUs", {"backend": "fsdp2"}, helps, is_searched=has_several)
    yield from _smaller_micro_batches(config)
    yield Remedy(
        "a lower head_memory_gib", {}, config.head_memory_gib > 0.5 and not config.is_reward, is_searched=False
    )
    yield Remedy("for long pairs: more mlp_tiles", {"mlp_tiles": max(8, config.mlp_tiles)})
    helps = not config.activation_offloading
    yield Remedy("for long pairs: activation_offloading: true", {"activation_offloading": True}, helps)
    yield Remedy("dtype: bfloat16", {"dtype": "bfloat16"}, config.dtype == "float32" and not config.fp16)
    in_attention = ["q_proj", "k_proj", "v_proj", "o_proj"]  # `all-linear` would adapt every expert
    if not has_adapter and not config.sync_ref_model:
        targets = in_attention if has_experts else ["all-linear"]
        yield Remedy("use_peft: true", {"use_peft": True, "lora_target_modules": targets})
    helps = has_adapter and not (policy.is_quantised or policy.stored_quantisation)
    yield Remedy("load_in_4bit: true, for an adapter's base model", {"load_in_4bit": True}, helps)
    helps = config.load_in_4bit and not config.use_bnb_nested_quant
    yield Remedy("use_bnb_nested_quant: true", {"use_bnb_nested_quant": True}, helps)
    if has_experts and config.lora_target_modules == ["all-linear"]:
        yield Remedy("lora_target_modules without the experts", {"lora_target_modules": in_attention})
    yield Remedy("for long pairs: a lower max_length", {}, is_searched=False)


def _smaller_micro_batches(config: Config) -> Iterator[Remedy]:
    """Yields ways to put fewer tokens on a GPU at once. Those that `estimate` searches keep the rows of each step."""
    size, group = config.per_device_train_batch_size, config.sequence_parallel_size
    rows, keeps_result = size * config.gradient_accumulation_steps, not (config.couples_pairs or config.needs_kl)
    advice = "a lower max_tokens_per_batch, such as half the tokens of the log's step plan"
    yield Remedy(advice, {}, config.plan_steps, is_searched=False)
    if config.plan_steps and not keeps_result:  # a cap is then the only way to make micro-batches smaller
        for tokens in (cap for cap in _CAPS_TRIED if cap < (config.max_tokens_per_batch or math.inf)):
            yield Remedy(advice, {"max_tokens_per_batch": tokens}, is_advised=False)
    advice = "a lower per_device_train_batch_size, with more gradient_accumulation_steps"
    advice += "" if keeps_result else ", which changes this loss"
    yield Remedy(advice, {}, size > 1 and not config.max_tokens_per_batch, is_searched=False)
    for smaller in range(size - 1, 0, -1):
        if size % smaller == 0:
            keys = {"per_device_train_batch_size": smaller, "gradient_accumulation_steps": rows // smaller}
            yield Remedy(advice, keys, is_advised=False, is_searched=keeps_result)
    advice = "plan_steps: false, without which a lower batch size may be merged again"
    yield Remedy(advice, {}, config.plan_steps and not config.max_tokens_per_batch, is_searched=False)
    yield Remedy("a lower per_device_eval_batch_size", {}, config.per_device_eval_batch_size > 1, is_searched=False)
    for larger in (2, 4, 8):
        if larger > group:
            keys = {"per_device_train_batch_size": 1, "sequence_parallel_size": larger}
            keys["gradient_accumulation_steps"] = rows * larger // group
            advice = "for long pairs: a larger sequence_parallel_size, on several GPUs"
            yield Remedy(advice, keys, is_searched=keeps_result and rows >= group)


def check_weights(config: Config, traits: Traits, policy: ModelSource) -> None:
    """Raises the `UsageError` that a run with `config` would get from its backend, but loads no weights."""
    in_4_bits = config.load_in_4bit or policy.is_quantised
    with_dora = policy.adapter.use_dora if policy.adapter else config.use_dora
    traits.check_weights(in_4_bits=in_4_bits, in_bfloat16=config.dtype == "bfloat16", with_dora=with_dora)


@contextmanager
def explaining_out_of_memory(config: Config, traits: Traits, policy: ModelSource) -> Iterator[None]:
    """Adds a note to an out-of-memory error, with the remedies that would help and that the run would accept."""

    def is_accepted(keys: dict[str, Any]) -> bool:
        try:
            changed = config.with_keys(keys)
            check_weights(changed, Traits.of(changed, traits.processes), policy)
        except UsageError:
            return False
        return True

    try:
        yield
    except torch.OutOfMemoryError as error:
        advised = [remedy for remedy in remedies(config, traits, policy) if remedy.is_advised]
        lines = dict.fromkeys(remedy.advice for remedy in advised if not remedy.keys or is_accepted(remedy.keys))
        error.add_note("\n  ".join(["Settings that would help:", *lines]))
        raise
