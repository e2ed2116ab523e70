"""Estimates the configured run and, if it does not fit, looks for settings with which it does."""

import itertools
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from dist_pref.backends.choice import torch_backend
from dist_pref.backends.deepspeed.config import ZeroConfig
from dist_pref.cli.estimate.costs import GIB, Costs, Memory, Sizes, link_gb_per_second
from dist_pref.cli.options import GPUS, EstimateOptions
from dist_pref.data.batch.plan import Layout, step_indices, steps_per_epoch, tokens_of
from dist_pref.errors import UsageError
from dist_pref.models.load import Recipe
from dist_pref.models.towers import remove_towers
from dist_pref.parallel.world import World
from dist_pref.training.config import Config
from dist_pref.training.loader import training_loader
from dist_pref.training.setup.inputs import Inputs
from dist_pref.training.setup.models import policy_recipe
from dist_pref.training.setup.start import check_sequence_parallel_size, unsharded_bytes, with_checkpoints_exported

# The rest goes to CUDA's context, NCCL's buffers and fragmentation.
_USABLE = 0.92
_CHANGING = {"use_peft", "load_in_4bit", "dtype"}
_STEPS_TIMED, _LARGEST_STEPS_TRIED = 100, 20


class Estimate(NamedTuple):
    backend: str
    memory: Memory
    least_bytes: float  # if the layers keep nothing that they need not
    graph_bytes: float  # beside the peak
    tokens: int  # of the largest micro-batch
    steps: int
    step_seconds: float  # in the first epoch
    seconds: float


class Estimator:
    def __init__(self, config: Config, options: EstimateOptions) -> None:
        config.check_for_training()
        self._config, self._options, self._gpu = config, options, GPUS[options.gpu]
        self._inputs = Inputs(config, with_checkpoints_exported(config))
        self._data = training_loader(self._inputs, World.alone(on_gpu=False)).sample(config.streaming_buffer_size)
        self._sizes: dict[bool, Sizes] = {}  # without and with a new adapter
        self._reference = _sizes_of(Recipe(self._inputs.reference))

    def estimate(self, config: Config) -> Estimate:
        costs, lengths = self._costs(config), self._data.lengths
        ranks = self._options.gpus // config.sequence_parallel_size
        per_step = config.per_device_train_batch_size * config.gradient_accumulation_steps * ranks
        epoch = steps_per_epoch(len(lengths), per_step)
        total, batching = config.total_steps(epoch), config.train_batching
        batching.check_fits(lengths, costs.layout)
        steps = list(itertools.islice(step_indices(len(lengths), per_step, config.shuffle_seed), total))

        # The peak comes in a step with many tokens, or with a long row.
        suspects = {
            int(number)
            for measure in (np.sum, np.max)
            for number in np.argsort([measure(lengths[step].sum(1)) for step in steps])[-_LARGEST_STEPS_TRIED:]
        }
        timed = range(min(total, epoch, _STEPS_TIMED))
        plans = {number: batching.plan(steps[number], lengths, ranks, [costs.layout]) for number in {*suspects, *timed}}
        parts = [(lengths[part], len(plan)) for plan in plans.values() for batch in plan for part in batch]
        memory = max((costs.memory(*each) for each in parts), key=lambda each: each.total)
        least = max(costs.memory(*each, least=True).total for each in parts)
        first, later = (
            float(np.mean([costs.seconds(plans[number], lengths, runs_reference=runs) for number in timed]))
            for runs in (config.needs_reference, config.needs_reference and (config.sync_ref_model or config.streaming))
        )
        seconds = first * min(total, epoch) + later * max(total - epoch, 0)
        tokens = max(tokens_of(part, costs.layout) for part, _ in parts)
        has_room = memory.total + costs.graph_bytes <= _USABLE * self._gpu.gib * GIB
        graphs = costs.graph_bytes if has_room and any(costs.is_graphed(*each) for each in parts) else 0
        return Estimate(costs.backend, memory, least, graphs, tokens, total, first, seconds)

    def fits(self, estimate: Estimate) -> bool:
        return estimate.least_bytes <= _USABLE * self._gpu.gib * GIB

    def fitting_keys(self) -> dict[str, Any] | None:
        """It adds remedies until the run fits, and then takes back those that are not needed."""
        taken: list[dict[str, Any]] = []
        for remedy in self._remedies():
            if self._tried([*taken, remedy]):
                taken.append(remedy)
                if self._fits_with(taken):
                    for spare in taken[-2::-1]:
                        others = [each for each in taken if each is not spare]
                        taken = others if self._fits_with(others) else taken
                    return _joined(taken)
        return None

    def report(self) -> Iterator[str]:
        options, config, gpu = self._options, self._config, self._gpu
        estimate = self.estimate(config)
        verdict = "It fits" if self.fits(estimate) else "It does not fit"
        yield f"{verdict} on {options.gpus} x {options.gpu}, of {gpu.gib:g} GiB each."
        yield from _describe(estimate)
        if not self.fits(estimate):
            yield ""
            if keys := self.fitting_keys():
                yield "It fits with: " + " ".join(f"--{key} {_as_flag(value)}" for key, value in keys.items())
                yield from _describe(self.estimate(config.with_keys(keys)))
                if changing := keys.keys() & _CHANGING:
                    yield f"  Note that {' and '.join(sorted(changing))} would change the result."
            else:
                yield "None of the usual settings makes it fit; use more or larger GPUs, or a lower max_length."
            offloaded = {"backend": "fsdp2", "cpu_offload": "all"}
            if (not keys or keys.keys() & _CHANGING) and self._fits_with([offloaded]):
                yield "Offloading to the host keeps the result, but is slow: --backend fsdp2 --cpu_offload all"
        yield "\nAssumptions:"
        for assumption in self._assumptions(estimate.backend):
            yield textwrap.fill(assumption, 110, initial_indent="- ", subsequent_indent="  ")

    def _fits_with(self, remedies: list[dict[str, Any]]) -> bool:
        return (estimate := self._tried(remedies)) is not None and self.fits(estimate)

    def _tried(self, remedies: list[dict[str, Any]]) -> Estimate | None:
        with suppress(UsageError):
            return self.estimate(self._config.with_keys(_joined(remedies)))
        return None

    def _remedies(self) -> Iterator[dict[str, Any]]:
        """The cheapest first. Those that change the result come last."""
        config, gpus = self._config, self._options.gpus
        size, accumulation = config.per_device_train_batch_size, config.gradient_accumulation_steps
        yield {"gradient_checkpointing": True}
        yield {"layer_memory_gib": 0}
        if self._inputs.has_separate_reference(is_trained=True):
            yield {"precompute_ref_log_probs": True}
        if gpus > 1:
            yield {"backend": "fsdp2"}
        if not (config.couples_pairs or config.needs_kl):
            for smaller in (each for each in range(size - 1, 0, -1) if size % each == 0):
                yield {
                    "per_device_train_batch_size": smaller,
                    "gradient_accumulation_steps": accumulation * size // smaller,
                }
            rows = size * accumulation // config.sequence_parallel_size
            for group in (each for each in (2, 4, 8) if each > config.sequence_parallel_size and rows):
                keys = {"per_device_train_batch_size": 1, "sequence_parallel_size": group}
                yield keys | {
                    "gradient_accumulation_steps": size * accumulation * group // config.sequence_parallel_size
                }
        yield {"mlp_tiles": max(8, config.mlp_tiles)}
        yield {"activation_offloading": True}
        yield {"dtype": "bfloat16"}
        if not self._inputs.trains_adapter:
            has_experts = self._reference.active < self._reference.layer_matrices  # `all-linear` would adapt them all
            yield {"use_peft": True, "lora_target_modules": ["q_proj", "v_proj"] if has_experts else ["all-linear"]}
        yield {"load_in_4bit": True}

    def _costs(self, config: Config) -> Costs:
        if config.bf16 is None and not config.fp16:  # the default of the GPU that is asked about, not of this machine
            config = config.with_keys({"bf16": True})
        inputs, gpus, memory = self._inputs, self._options.gpus, self._gpu.gib * GIB
        if config.sequence_parallel_size > 1:
            check_sequence_parallel_size(inputs.policy, config.sequence_parallel_size, gpus)
        if config.backend == "single" and gpus > 1:
            raise UsageError(f"backend is single, but gpus is {gpus}; choose another, such as auto.")
        if gpus % (config.fsdp_shard_size or 1):
            raise UsageError(f"fsdp_shard_size {config.fsdp_shard_size} does not divide {gpus} GPUs; change one.")
        is_quantised = config.load_in_4bit or inputs.policy.is_quantised
        if is_quantised and config.backend in ("fsdp", "zero3"):
            raise UsageError(f"{config.backend} cannot shard 4-bit weights; use backend fsdp2.")
        inputs.config = config
        if config.use_peft not in self._sizes:
            self._sizes[config.use_peft] = _sizes_of(policy_recipe(config, inputs, is_trained=True))
        zero = ZeroConfig(config, gpus) if config.uses_deepspeed else None
        layout: Layout = "padded" if config.layout == "padded" else "shared_prompt"
        return Costs(
            config,
            self._sizes[config.use_peft],
            self._reference if inputs.has_separate_reference(is_trained=True) else None,
            self._gpu,
            gpus,
            "encoder_decoder" if inputs.policy.config.is_encoder_decoder else layout,
            is_quantised,
            zero.backend if zero else torch_backend(config, gpus, lambda: unsharded_bytes(config, inputs) / memory),
            zero,
        )

    def _assumptions(self, backend: str) -> Iterator[str]:
        config, gpu = self._config, self._gpu
        rows = f"the stream's first {len(self._data)} rows" if config.streaming else f"the {len(self._data)} rows"
        yield f"Lengths are those of {rows}, as tokenised and cut. A run fits in {_USABLE:.0%} of the GPU's memory."
        yield (
            f"The GPU sustains {gpu.tflops:g} TFLOP/s on bf16 matmuls. The model's layers are fused, and share the "
            "prompt. A model that the log calls padded or unfused may take far more."
        )
        if self._options.gpus > 1:
            yield (
                f"GPUs send {link_gb_per_second(gpu, self._options.gpus):g} GB/s, in nodes of up to 8, without "
                "overlap. This has not been compared with separate GPUs."
            )
        if backend == "fsdp2":
            yield (
                "fsdp2 also spends spare memory on gathering and reducing less often. That is left out, so its peak "
                "may be higher, and its steps shorter."
            )
        yield "Loading, evaluating, saving and any vision tower's work on images are left out."


def _as_flag(value: Any) -> str:
    return " ".join(value) if isinstance(value, list) else str(value).lower()


def _joined(remedies: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for remedy in remedies for key, value in remedy.items()}


def _sizes_of(recipe: Recipe) -> Sizes:
    with torch.device("meta"):
        model = recipe.source.skeleton()
        model.tie_weights()  # a skeleton has come apart
        root, _ = recipe.assemble(model, has_weights=False)
    if recipe.source.sets_towers_aside:
        remove_towers(model)
    return Sizes.of(root, model)


def _describe(estimate: Estimate) -> Iterator[str]:
    parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in estimate.memory._asdict().items() if size)
    yield f"  Backend: {estimate.backend}"
    yield f"  Peak:    {estimate.memory.total / GIB:.1f} GiB a GPU ({parts})"
    if estimate.least_bytes < estimate.memory.total:
        yield f"  Least:   {estimate.least_bytes / GIB:.1f} GiB a GPU, by recomputing when memory is short"
    if estimate.graph_bytes:
        yield f"  Graphs:  up to {estimate.graph_bytes / GIB:.1f} GiB more for CUDA graphs, while there is room"
    yield f"  Largest micro-batch: {estimate.tokens:,} tokens"
    hours, minutes = divmod(round(estimate.seconds / 60), 60)
    time = f"{hours} h {minutes} min" if hours else f"{minutes} min" if minutes > 1 else f"{estimate.seconds:.3g} s"
    yield f"  Time:    {time} for {estimate.steps:,} steps, at {estimate.step_seconds:.3g} s a step in the first epoch"
