"""Estimates the configured run and, if it does not fit, looks for settings with which it does."""

import itertools
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dist_pref.backends.traits import Traits
from dist_pref.cli.estimate.costs import Costs, link_gb_per_second
from dist_pref.cli.options import GPUS, EstimateOptions
from dist_pref.data.batch.shapes import Layout, Shapes
from dist_pref.data.batch.steps import step_indices, steps_per_epoch
from dist_pref.errors import UsageError
from dist_pref.models.fuse.budget import GIB
from dist_pref.models.load import LoadSpec
from dist_pref.models.memory import Memory, MemoryModel
from dist_pref.models.score.moe import asked_balancing_weight
from dist_pref.models.sizes import Sizes
from dist_pref.training.config import Config
from dist_pref.training.remedies import check_weights, remedies
from dist_pref.training.setup.models import policy_spec
from dist_pref.training.setup.start import check_sequence_parallel_size, read_training_data, unsharded_bytes

# The fraction of a GPU's memory that a run can fill. The rest goes to CUDA's context, NCCL's buffers and fragmentation.
_USABLE = 0.92
_CHANGES_RESULT = {"use_peft", "load_in_4bit", "dtype"}
_STEPS_TIMED, _LARGEST_STEPS_TRIED = 100, 20


class Estimate(NamedTuple):
    backend: str
    memory: Memory
    least_bytes: float  # the peak, if the layers recompute all that the config lets them
    graph_bytes: float  # what CUDA graphs take on top of the peak
    tokens: int  # of the largest micro-batch
    steps: int
    step_seconds: float  # in the first epoch
    seconds: float


class Estimator:
    def __init__(self, config: Config, options: EstimateOptions) -> None:
        config.check_for_training()
        self._config, self._options, self._gpu = config, options, GPUS[options.gpu]
        training = read_training_data(config)
        self._sources, self._data = training.inputs.sources, training.loader.sample(config.streaming_buffer_size)
        self._sizes: dict[bool, Sizes] = {}  # the policy's, by the value of `use_peft`
        self._reference = Sizes.of_spec(LoadSpec(self._sources.reference))

    def estimate(self, config: Config) -> Estimate:
        costs, lengths = self._costs(config), self._data.lengths
        ranks = self._options.gpus // config.sequence_parallel_size
        per_step = config.per_device_train_batch_size * config.gradient_accumulation_steps * ranks
        epoch = steps_per_epoch(len(lengths), per_step)
        total, planner = config.total_steps(epoch), config.planner(is_trained=True)
        if asked_balancing_weight(self._sources.policy.config, config.router_aux_loss_coef):
            planner = planner.with_balancing_loss()
        planner.check_fits(lengths, costs.layout)
        steps = list(itertools.islice(step_indices(len(lengths), per_step, config.shuffle_seed), total))

        # The peak comes in a step with many tokens or with a long row, so only those and the timed steps are planned.
        largest = {
            int(number)
            for measure in (np.sum, np.max)
            for number in np.argsort([measure(lengths.tokens[step]) for step in steps])[-_LARGEST_STEPS_TRIED:]
        }
        timed = range(min(total, epoch, _STEPS_TIMED))
        plans = {number: costs.plan(planner, steps[number], lengths, ranks) for number in {*largest, *timed}}
        batches = [(batch, len(plan)) for plan in plans.values() for batch in plan]
        parts = [(batch.lengths_on(rank, lengths), count) for batch, count in batches for rank in range(ranks)]
        loads = [costs.load(*each) for each in parts]
        memory = max(map(costs.memory.peak, loads), key=lambda each: each.total)
        least = max(costs.memory.peak(load, least=True).total for load in loads)
        # After the first epoch the reference's scores are remembered, unless it moves or the data is a stream.
        first, later = (
            float(np.mean([costs.seconds(plans[number], lengths, runs_reference=runs) for number in timed]))
            for runs in (config.needs_reference, config.needs_reference and (config.sync_ref_model or config.streaming))
        )
        seconds = first * min(total, epoch) + later * max(total - epoch, 0)
        tokens = max(Shapes.of(part, costs.layout).tokens for part, _ in parts)
        has_room = memory.total + costs.memory.graph_bytes <= _USABLE * self._gpu.gib * GIB
        graphs = costs.memory.graph_bytes if has_room and any(map(costs.is_graphed, loads)) else 0
        return Estimate(costs.memory.traits.name, memory, least, graphs, tokens, total, first, seconds)

    def fits(self, estimate: Estimate) -> bool:
        return estimate.least_bytes <= _USABLE * self._gpu.gib * GIB

    def fitting_keys(self) -> dict[str, Any] | None:
        """Returns keys with which the run fits, or None. It adds remedies until then, and drops any needless ones."""
        taken: list[dict[str, Any]] = []
        traits, has_experts = self._costs(self._config).memory.traits, self._reference.active_in_experts > 0
        candidates = remedies(self._config, traits, self._sources.policy, has_experts=has_experts)
        for remedy in (each.keys for each in candidates if each.is_searched):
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
                if changing := keys.keys() & _CHANGES_RESULT:
                    yield f"  Note that {' and '.join(sorted(changing))} would change the result."
            else:
                yield "None of the usual settings makes it fit; use more or larger GPUs, or a lower max_length."
            offloaded = {"backend": "fsdp2", "cpu_offload": "all"}
            if (not keys or keys.keys() & _CHANGES_RESULT) and self._fits_with([offloaded]):
                yield "Offloading to the host keeps the result, but is slow: --backend fsdp2 --cpu_offload all"
        yield "\nAssumptions:"
        for assumption in self._assumptions(estimate.backend):
            yield textwrap.fill(assumption, 110, initial_indent="- ", subsequent_indent="  ")

    def _fits_with(self, changes: list[dict[str, Any]]) -> bool:
        return (estimate := self._tried(changes)) is not None and self.fits(estimate)

    def _tried(self, changes: list[dict[str, Any]]) -> Estimate | None:
        """Returns the estimate for the changed config, or None if a run would refuse that config."""
        with suppress(UsageError):
            return self.estimate(self._config.with_keys(_joined(changes)))
        return None

    def _costs(self, config: Config) -> Costs:
        if config.bf16 is None and not config.fp16:  # the default is the named GPU's, whatever this machine has
            config = config.with_keys({"bf16": True})
        sources, gpus, gpu_bytes = self._sources, self._options.gpus, self._gpu.gib * GIB
        if config.sequence_parallel_size > 1:
            check_sequence_parallel_size(sources.policy, config.sequence_parallel_size, gpus)
        traits = Traits.of(config, gpus, lambda: unsharded_bytes(config, sources) / gpu_bytes)
        check_weights(config, traits, sources.policy)
        spec = policy_spec(config, sources, is_trained=True)
        if config.use_peft not in self._sizes:
            self._sizes[config.use_peft] = Sizes.of_spec(spec)
        layout: Layout = "padded" if config.layout == "padded" else "shared_prompt"
        if sources.policy.config.is_encoder_decoder:
            layout = "encoder_decoder"
        holds_reference = sources.holds_reference(config)
        memory = MemoryModel(
            config, traits, self._sizes[config.use_peft], self._reference if holds_reference else None, gpu_bytes,
            is_quantised=config.load_in_4bit or sources.policy.is_quantised, shares_prompts=layout == "shared_prompt",
            is_reference_quantised=config.load_in_4bit or sources.reference.is_quantised,
        )  # fmt: skip
        return Costs(memory, self._gpu, layout, self._data.with_images)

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


def _joined(changes: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for keys in changes for key, value in keys.items()}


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
