"""Every key that a DeepSpeed JSON may have, and what becomes of it. A key that is not here is refused."""

import json
from dataclasses import dataclass
from enum import Enum
from typing import Any

from dist_pref.common.options import nearest
from dist_pref.errors import UsageError


class Rule(Enum):
    PASSED = "goes to DeepSpeed; the tests compare a run that sets it with the oracle"
    SETTLED = "is checked against the run's config, or applied, by `ZeroConfig`"
    IGNORED = "never reaches DeepSpeed; the update is right without it"


@dataclass(frozen=True)
class Only:
    """A key that goes to DeepSpeed if it has one of `values`, and is refused otherwise."""

    values: tuple[Any, ...]
    cause: str


@dataclass(frozen=True)
class Off:
    """A feature that is refused unless it is switched off."""

    cause: str


def _each(rule: Any, keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), rule)


_ROUNDS = Off("it rounds weights, gradients or optimizer state, which changes the update")
_SPLITS = Off("the loop does not know of DeepSpeed's own parallelism (the run has sequence_parallel_size)")
_CASTS = Off("the run's bf16 and fp16 set the precision")
_OWN_ADAM = Off("it needs DeepSpeed's own Adam, and every backend steps torch's optimizer")
_CHANGES = Off("it changes the model, the data or the steps of the run")

_OFFLOAD = {
    "device": Only(("none", "cpu"), "NVMe offload is not supported"),
    "pin_memory": Rule.PASSED,
    **_each(Rule.IGNORED, "nvme_path buffer_count"),
}

_ZERO = {
    **_each(Rule.SETTLED, "stage round_robin_gradients"),
    **_each(
        Rule.PASSED,
        """contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce overlap_comm
        allgather_partitions allgather_bucket_size parameter_alignment ignore_unused_parameters sub_group_size
        retain_gpu_grad_partition_until_step memory_efficient_linear override_module_apply log_trace_cache_warnings
        enable_sanity_checks cpu_offload cpu_offload_param cpu_offload_use_pin_memory""",
    ),
    **{
        prefix + key: Rule.PASSED
        for prefix in ("stage3_", "")  # DeepSpeed takes both names
        for key in (
            "prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold",
            "max_live_parameters", "max_reuse_distance", "use_all_reduce_for_fetch_params", "allgather_sequential",
            "gather_16bit_weights_on_model_save",
        )
    },
    "offload_param": _OFFLOAD | _each(Rule.IGNORED, "buffer_size max_in_cpu"),
    "offload_optimizer": _OFFLOAD | {
        "ratio": Only((1,), _OWN_ADAM.cause),
        "super_offload": _OWN_ADAM,
        **_each(Rule.IGNORED, "pipeline_read pipeline_write fast_init cpuadam_cores_perc"),
    },
    # These make modules leaves. ZeRO-3 reduces a leaf's gradients too early if no positional input needs a gradient.
    **_each(Rule.IGNORED, "leaf_module stage3_module_granularity_threshold module_granularity_threshold"),
    # These shard over groups that DeepSpeed can make only once, but we call it again for each layer.
    **_each(Rule.IGNORED, "zero_hpz_partition_size mics_shard_size mics_hierarchical_params_gather"),
    # Our checkpoints always have the same layout, and are always loaded whole.
    **_each(
        Rule.IGNORED,
        """elastic_checkpoint load_from_fp32_weights pipeline_loading_checkpoint
        stage3_gather_fp16_weights_on_model_save save_muon_momentum_buffer_in_memory""",
    ),
    **_each(
        _ROUNDS, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param"
    ),
    "zenflow": Off("it delays the update of most weights"),
    "reflow": _OWN_ADAM,
    "legacy_stage1": Off("DeepSpeed has removed it"),
    "compute_grad_norm": Only((True,), "every step needs the norm"),
}  # fmt: skip

_BF16 = {
    **_each(Rule.SETTLED, "enabled check_grad_overflow"),
    "immediate_grad_update": Rule.PASSED,
    **_each(_ROUNDS, "bf16_master_weights_and_grads bf16_optimizer_states"),
}

KEYS: dict[str, Any] = {
    "zero_optimization": _ZERO,
    "bf16": _BF16,
    "bfloat16": _BF16,
    "fp16": {
        "enabled": Rule.SETTLED,
        **_each(
            Rule.PASSED,
            "loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale",
        ),
        "auto_cast": Rule.IGNORED,  # some inputs must stay in float32
        "fp16_master_weights_and_grads": _ROUNDS,
    },
    "data_types": {
        **_each(Rule.SETTLED, "grad_accum_dtype param_dtype"),
        "buffer_dtype": Only((), "it would cast the policy's buffers, such as RoPE's frequencies"),
        "keep_in_fp32_modules": Only(("auto", []), "the model's forward does not expect float32 weights there"),
    },
    **_each(
        Rule.SETTLED,
        """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping optimizer
        scheduler communication_data_type zero_allow_untested_optimizer zero_force_ds_cpu_optimizer""",
    ),
    **_each(
        Rule.PASSED,
        """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers comms_logger tensorboard
        csv_monitor disable_python_gc""",
    ),
    # The profiler hooks rank 0 alone, which would change the order of that rank's gradients.
    "flops_profiler": Rule.IGNORED,
    # These only change when gradients are divided by the number of ranks, and stage 2 fails with them.
    **_each(Rule.IGNORED, "prescale_gradients gradient_predivide_factor"),
    # The run has its own keys for these, or never calls the part of DeepSpeed that reads them.
    **_each(
        Rule.IGNORED,
        """activation_checkpointing checkpoint datastates compile aio wandb comet dataloader_drop_last vocabulary_size
        disable_allgather sparse_gradients graph_harvesting seq_parallel_communication_data_type
        use_data_before_expert_parallelism""",
    ),
    "gradient_allreduce_op": Only(("mean",), "gradients must be averaged over the ranks"),
    "managed_gradient_accumulation": Only((True,), "the loop tells DeepSpeed where a step ends"),
    "deterministic_mode": Off("it changes torch's settings for the whole process, and has not been tested"),
    "tensor_parallel": {"autotp_size": Only((0, 1), _SPLITS.cause), "enabled": _SPLITS},
    "sequence_parallel_size": Only((1,), _SPLITS.cause),
    **_each(_SPLITS, "data_parallel_size pipeline expert_parallel hybrid_engine elasticity"),
    **_each(_CASTS, "torch_autocast amp"),
    **_each(_ROUNDS, "quantization weight_quantization quantize_training compression_training hifloat8"),
    **_each(
        _CHANGES,
        "data_efficiency curriculum_learning progressive_layer_drop sparse_attention eigenvalue autotuning nebula",
    ),
}


def screen(
    section: dict[str, Any], ignored: list[str], rules: dict[str, Any] = KEYS, prefix: str = ""
) -> dict[str, Any]:
    """Returns `section` without the keys that DeepSpeed must not get. Those that were switched on go in `ignored`."""
    kept = {}
    for key, value in section.items():
        path, rule = prefix + key, rules.get(key)
        if rule is None:
            raise UsageError(f"{path} is not a key that has been tested; remove it.{nearest(key, rules)}")
        if value is None:
            continue
        if isinstance(rule, dict):
            if not isinstance(value, dict):
                raise UsageError(f'{path} must be a section, as in "{key}": {{...}}.')
            kept[key] = screen(value, ignored, rule, f"{path}.")
        elif isinstance(rule, Off):
            if not _is_off(value):
                raise UsageError(f"{path} is not supported: {rule.cause}. Remove it.")
        elif isinstance(rule, Only) and value not in rule.values:
            others = "".join(f", or set it to {json.dumps(allowed)}" for allowed in rule.values[-1:])
            raise UsageError(f"{path} is {json.dumps(value)}, but {rule.cause}. Remove it{others}.")
        elif rule is not Rule.IGNORED:
            kept[key] = value
        elif not _is_off(value):
            ignored.append(path)
    return kept


def _is_off(value: Any) -> bool:
    # An empty section switches some features on, with their defaults.
    return value.get("enabled") is False if isinstance(value, dict) else not value
