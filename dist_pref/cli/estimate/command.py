"""Estimates the configured run and, if it does not fit, looks for settings with which it does."""

import itertools
import textwrap
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from dist_pref.backends.traits import Traits
from dist_pref.cli.estimate.costs import GPUS_PER_NODE, Costs, link_gb_per_second
from dist_pref.cli.options import EstimateOptions
from dist_pref.common.ragged import Ragged
from dist_pref.data.batch.planner import USABLE_MEMORY
from dist_pref.data.batch.shapes import Layout
from dist_pref.data.batch.steps import step_indices, steps_per_epoch
from dist_pref.data.lengths import Lengths
from dist_pref.errors import UsageError
from dist_pref.models.fuse.budget import GIB
from dist_pref.models.memory import Memory, MemoryModel
from dist_pref.models.score.moe import asked_balancing_weight
from dist_pref.models.sizes import Sizes
from dist_pref.training.config import Config
from dist_pref.training.planning import reference_sizes
from dist_pref.training.remedies import check_weights, remedies
from dist_pref.training.setup.models import policy_spec
from dist_pref.training.setup.sources import Sources
from dist_pref.training.setup.start import (
    check_sequence_parallel_size,
    read_training_data,
    unsharded_bytes,
    with_checkpoints_exported,
)

_CHANGES_RESULT = {"use_peft", "lora_target_modules", "load_in_4bit", "use_bnb_nested_quant", "dtype"}
_STEPS_TIMED, _LARGEST_STEPS_TRIED = 100, 20


class Estimate(NamedTuple):
    backend: str
    memory: Memory
    least_bytes: float  # the peak, if the layers recompute all that the config lets them
    graph_bytes: float  # what CUDA graphs take on top of the peak
    offloaded: Memory  # to the host, by all the ranks of a node
    loading_bytes: float  # of rank 0's host memory or, past `host_memory_gib`, of temporary files
    tokens: int  # of the largest micro-batch
    steps: int
    step_seconds: float  # in the first epoch
    seconds: float


class Estimator:
    def __init__(self, config: Config, options: EstimateOptions) -> None:
        config.check_for_training()
        self._config, self._options, self._gpu = config, options, options.chosen_gpu
        if options.rows:
            # Only the data needs a tokenizer, so a blank one spares the model's files.
            objects = replace(with_checkpoints_exported(config), tokenizer=PreTrainedTokenizerBase())
            self._sources, self._with_images = Sources.open(config, objects), False
            self._lengths = _given_lengths(config, options, self._sources)
        else:
            training = read_training_data(config)
            data = training.loader.sample(config.streaming_buffer_size)
            self._sources, self._lengths, self._with_images = training.inputs.sources, data.lengths, data.with_images
        # The sizes of the policy and of any reference, by the settings that they depend on.
        self._sizes: dict[Hashable, tuple[Sizes, Sizes | None]] = {}

    def estimate(self, config: Config) -> Estimate:
        costs, lengths = self._costs(config), self._lengths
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
        loads = [load for plan in plans.values() for load in costs.loads(plan, lengths)]
        moments = [(costs.memory, load) for load in loads]
        if alone := costs.of_precomputing:
            rows = np.concatenate([steps[number] for number in sorted(largest)])
            plan = alone.plan(planner.for_precomputing(config.precompute_ref_batch_size), rows, lengths, ranks)
            moments += [(alone.memory, load) for load in alone.loads(plan, lengths)]
        memory = max((model.peak(load) for model, load in moments), key=lambda each: each.total)
        least = max(model.peak(load, least=True).total for model, load in moments)
        offloaded = max((model.offloaded(load) for model, load in moments), key=lambda each: each.total)
        # After the first epoch the reference's scores are remembered, unless it moves or the data is a stream.
        first, later = (
            float(np.mean([costs.seconds(plans[number], lengths, runs_reference=runs) for number in timed]))
            for runs in (config.needs_reference, config.needs_reference and (config.sync_ref_model or config.streaming))
        )
        seconds = first * min(total, epoch) + later * max(total - epoch, 0)
        tokens = round(config.sequence_parallel_size * max(load.tokens for load in loads))
        has_room = memory.total + costs.memory.graph_bytes <= USABLE_MEMORY * self._gpu.gib * GIB
        graphs = costs.memory.graph_bytes if has_room and any(map(costs.is_graphed, loads)) else 0
        host = self._host_bytes(config, costs, offloaded)
        return Estimate(costs.memory.traits.name, memory, least, graphs, *host, tokens, total, first, seconds)

    def _host_bytes(self, config: Config, costs: Costs, offloaded: Memory) -> tuple[Memory, float]:
        """Returns `Estimate.offloaded` and `Estimate.loading_bytes`. `offloaded` is one rank's."""
        memory, ranks, loading = costs.memory, min(self._options.gpus, GPUS_PER_NODE), 0.0
        # One model is loaded after the other.
        for source, sizes in (self._sources.policy, memory.policy), (self._sources.reference, costs.reference):
            if memory.traits.shards_weights or not (config.load_in_4bit or source.is_quantised):
                loading = max(loading, memory.loaded_bytes(sizes))
        if config.sync_ref_model and memory.compute_dtype.itemsize == 2:  # the reference's masters
            loading += 4 * memory.policy.total
        return Memory(*(ranks * each for each in offloaded)), loading

    def fits(self, estimate: Estimate) -> bool:
        return estimate.least_bytes <= USABLE_MEMORY * self._gpu.gib * GIB and self._fits_host(estimate)

    def _fits_host(self, estimate: Estimate) -> bool:
        return estimate.offloaded.total <= USABLE_MEMORY * (self._options.host_gib or np.inf) * GIB

    def fitting_keys(self) -> dict[str, Any] | None:
        """Returns keys with which the run fits, or None. It adds remedies until then, and drops any needless ones."""
        taken: list[dict[str, Any]] = []
        memory = self._costs(self._config).memory
        traits, has_experts = memory.traits, memory.policy.active_in_experts > 0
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
        config = self._config
        estimate = self.estimate(config)
        yield self._verdict(estimate)
        yield from self._describe(estimate)
        if not self.fits(estimate):
            yield ""
            if keys := self.fitting_keys():
                yield "It fits with: " + " ".join(f"--{key} {_as_flag(value)}" for key, value in keys.items())
                yield from self._describe(self.estimate(config.with_keys(keys)))
                if changing := keys.keys() & _CHANGES_RESULT:
                    yield f"  These would change the result: {', '.join(sorted(changing))}."
            else:
                yield "None of the usual settings makes it fit; use more or larger GPUs, or a lower max_length."
            offloading = self._tried([{"backend": "fsdp2", "cpu_offload": "all"}])
            if (not keys or keys.keys() & _CHANGES_RESULT) and offloading and self.fits(offloading):
                yield (
                    f"Offloading keeps the result, but is slow, and takes {offloading.offloaded.total / GIB:,.0f} GiB "
                    "of host memory a node: --backend fsdp2 --cpu_offload all"
                )
        yield "\nAssumptions:"
        for assumption in self._assumptions(estimate.backend):
            yield textwrap.fill(assumption, 110, initial_indent="- ", subsequent_indent="  ")

    def _verdict(self, estimate: Estimate) -> str:
        options, needed = self._options, f"{estimate.offloaded.total / GIB:,.1f} GiB of host memory"
        gpus = f"on {options.gpus} x {options.gpu if options.knows_speed else 'GPU'}, of {self._gpu.gib:g} GiB each"
        if not self._fits_host(estimate):
            return f"It does not fit {gpus}: a node needs {needed}, and has {options.host_gib:,g}."
        if not self.fits(estimate):
            return f"It does not fit {gpus}."
        is_assumed = estimate.offloaded.total and not options.host_gib
        return f"It fits {gpus}, if each node also has {needed} to spare." if is_assumed else f"It fits {gpus}."

    def _describe(self, estimate: Estimate) -> Iterator[str]:
        yield from _describe_memory(estimate)
        if self.fits(estimate) and self._options.knows_speed:
            yield _describe_time(estimate)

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
        sources = self._sources.with_both(lambda source: source.with_options(config))
        gpus, gpu_bytes = self._options.gpus, self._gpu.gib * GIB
        if config.sequence_parallel_size > 1:
            check_sequence_parallel_size(sources.policy, config.sequence_parallel_size, gpus)
        traits = Traits.of(config, gpus, lambda: unsharded_bytes(config, sources) / gpu_bytes)
        check_weights(config, traits, sources.policy)
        spec = policy_spec(config, sources, is_trained=True)
        is_held = sources.holds_reference(config, is_trained=True)
        has_reference = is_held or sources.precomputes_named_reference(config)
        adapter = config.use_peft, str(config.lora_target_modules)
        key = adapter, config.load_in_4bit, config.use_bnb_nested_quant, traits.takes_4_bits, has_reference
        if key not in self._sizes:
            reference = reference_sizes(config, sources, traits) if has_reference else None
            self._sizes[key] = Sizes.of_spec(spec, traits), reference
        policy, reference = self._sizes[key]
        held, freed = (reference, None) if is_held else (None, reference)
        layout: Layout = "padded" if config.layout == "padded" else "shared_prompt"
        if sources.policy.config.is_encoder_decoder:
            layout = "encoder_decoder"
        memory = MemoryModel(config, traits, policy, held, gpu_bytes, shares_prompts=layout == "shared_prompt")
        return Costs(memory, self._gpu, layout, self._with_images, sources.runs_one_family_at_once(config), freed)

    def _assumptions(self, backend: str) -> Iterator[str]:
        options, gpu = self._options, self._gpu
        which = "the stream's first" if self._config.streaming else "the"
        lengths = f"Lengths are those of {which} {len(self._lengths)} rows, as tokenised and cut."
        if options.rows:
            lengths = "All pairs have the given lengths. With real data, the longest pairs decide the peak."
        yield f"{lengths} A run fits if the least that it needs is within {USABLE_MEMORY:.0%} of the memory."
        speed = f"The GPU sustains {gpu.tflops:g} TFLOP/s on bf16 matmuls."
        if not options.knows_speed:
            speed = "The GPU's speed is unknown; for a time, also name a similar one with --gpu."
        layers = "The model's layers are fused, and share the prompt. A model that the log calls padded or unfused"
        if self._config.layout == "padded":
            layers = "The layers are as fast and as lean as fused ones. A real run in the padded layout"
        yield f"{speed} {layers} may take far more."
        if options.gpus > 1 and options.knows_speed:
            yield (
                f"GPUs send {link_gb_per_second(gpu, options.gpus):g} GB/s, in nodes of up to 8, without "
                "overlap. This has not been compared with separate GPUs."
            )
        if backend == "fsdp2":
            yield (
                "fsdp2 also spends spare memory on gathering and reducing less often. That is left out, so its peak "
                "may be higher, and its steps shorter."
            )
        yield "Evaluating, saving, the time to load, and any vision tower's work on images are left out."


def _given_lengths(config: Config, options: EstimateOptions, sources: Sources) -> Lengths:
    assert options.rows and options.prompt_tokens and options.answer_tokens
    limit = sources.policy.context_length if config.max_length == "auto" else config.max_length
    if limit and (length := options.prompt_tokens + options.answer_tokens) > limit:
        raise UsageError(
            f"A prompt and an answer have {length} tokens, and the run would cut them to {limit}. "
            "Give shorter lengths, or a larger max_length."
        )
    answers = Ragged(np.full(2 * options.rows, options.answer_tokens), np.full(options.rows, 2))
    return Lengths(np.full(options.rows, options.prompt_tokens), answers)


def _as_flag(value: Any) -> str:
    return " ".join(value) if isinstance(value, list) else str(value).lower()


def _joined(changes: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for keys in changes for key, value in keys.items()}


def _listed(memory: Memory) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in memory._asdict().items() if size)


def _describe_memory(estimate: Estimate) -> Iterator[str]:
    yield f"  Backend: {estimate.backend}"
    yield f"  Peak:    {estimate.memory.total / GIB:.1f} GiB a GPU ({_listed(estimate.memory)})"
    if estimate.least_bytes < estimate.memory.total:
        yield f"  Least:   {estimate.least_bytes / GIB:.1f} GiB a GPU, by recomputing when memory is short"
    if estimate.graph_bytes:
        yield f"  Graphs:  up to {estimate.graph_bytes / GIB:.1f} GiB more for CUDA graphs, while there is room"
    if estimate.offloaded.total:
        yield f"  Host:    {estimate.offloaded.total / GIB:.1f} GiB a node ({_listed(estimate.offloaded)})"
    if estimate.loading_bytes:
        yield f"  Loading: up to {estimate.loading_bytes / GIB:.1f} GiB of host memory or temporary files"
    yield f"  Largest micro-batch: {estimate.tokens:,} tokens"


def _describe_time(estimate: Estimate) -> str:
    hours, minutes = divmod(round(estimate.seconds / 60), 60)
    time = f"{hours} h {minutes} min" if hours else f"{minutes} min" if minutes > 1 else f"{estimate.seconds:.3g} s"
    return f"  Time:    {time} for {estimate.steps:,} steps, at {estimate.step_seconds:.3g} s a step in the first epoch"
