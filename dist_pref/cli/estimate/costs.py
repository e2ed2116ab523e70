"""Predicts the time of a run's steps. docs/benchmarks.md compares it with measurements."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dist_pref.cli.options import Gpu
from dist_pref.data.batch.micro_batch import MicroBatch
from dist_pref.data.batch.planner import Planner, PlannerCosts
from dist_pref.data.batch.shapes import Layout, Shapes, attended_keys
from dist_pref.data.lengths import Lengths
from dist_pref.kernels.attention import MAX_SHORT
from dist_pref.models.memory import Load, MemoryModel, PrecomputingMemory
from dist_pref.models.sizes import Sizes
from dist_pref.training.planning import (
    ATTENTION_BACKWARD,
    ATTENTION_RATE,
    CUDNN_RATE,
    LAUNCH_SECONDS,
    LAYER_RATE,
    UNPACKING_TOKENS,
    beside_states,
    costs_of,
    costs_of_padded,
)

# Further fractions of the GPU's matmul rate. The experts' includes their routing, and a recurrent layer's its scan.
_EXPERT_RATE, _RECURRENT_RATE, _FLOAT32_RATE = 0.55, 0.48, 0.07
# The host's time to launch one pass through one layer as a CUDA graph.
_REPLAY_SECONDS = 0.4e-3
_BETWEEN_NODES_GB_PER_SECOND, _HOST_GB_PER_SECOND, GPUS_PER_NODE = 50, 25, 8


@dataclass(frozen=True)
class Costs:
    memory: MemoryModel
    gpu: Gpu
    layout: Layout
    with_images: bool
    runs_one_family: bool  # the policy and any reference beside it
    freed_reference: Sizes | None  # a named reference whose scores are precomputed

    @property
    def reference(self) -> Sizes:
        """The policy's own sizes, unless the reference is a model apart."""
        return self.memory.reference or self.freed_reference or self.memory.policy

    def plan(self, planner: Planner, rows: np.ndarray, lengths: Lengths, ranks: int) -> list[MicroBatch]:
        costs = beside_states(self._planner_costs, self.memory, lengths, rows)
        return planner.plan(rows, lengths, ranks, self.layout, costs, images=self.with_images)

    @cached_property
    def _planner_costs(self) -> PlannerCosts:
        """Predicts the costs that `Planning` chooses, once a run has probed its models."""
        memory, tflops = self.memory, self.gpu.tflops
        if self.with_images:
            return PlannerCosts(pixel=memory.policy.pixel_work)
        if self.layout == "padded":
            return costs_of_padded(memory, tflops)
        is_predictable = memory.is_all_fused and self.runs_one_family and self._is_packed_in_16_bits
        return costs_of(memory, tflops) if is_predictable else PlannerCosts()

    @property
    def of_precomputing(self) -> "Costs | None":
        """The costs of a named reference that scores the rows before training."""
        memory, freed = self.memory, self.freed_reference
        if not freed:
            return None
        alone = PrecomputingMemory(memory.options, memory.traits, freed, None, memory.gpu_bytes, memory.shares_prompts)
        return replace(self, memory=alone, freed_reference=None)

    def loads(self, plan: list[MicroBatch], lengths: Lengths) -> list[Load]:
        """Returns what each rank has in each micro-batch of one step."""
        ranks = range(len(plan[0].parts))
        return [self.load(batch.lengths_on(rank, lengths), len(plan)) for batch in plan for rank in ranks]

    def load(self, lengths: Lengths, micro_batches: int) -> Load:
        """Returns each rank's load, when its sequence group runs rows of `lengths` as one of `micro_batches`."""
        group = self.memory.traits.options.sequence_parallel_size
        is_long = lengths.longest_sequences.max(initial=0) > MAX_SHORT
        uses_cudnn = is_long and self.gpu.capability >= 9 and self._is_packed_in_16_bits
        tokens, scored = Shapes.of(lengths, self.layout).tokens / group, lengths.answer_tokens.sum() / group
        return Load(tokens, scored, uses_cudnn, accumulates=micro_batches > 1)

    def is_graphed(self, load: Load) -> bool:
        """Graphs also need our attention kernel, which a run tries on its GPU, and rows of lengths that recur."""
        has_kernel = self.gpu.capability == 9 and self._is_packed_in_16_bits
        return has_kernel and self.memory.is_graphed(load)

    def seconds(self, step: list[MicroBatch], lengths: Lengths, *, runs_reference: bool) -> float:
        """Returns the time of a step, in which each micro-batch takes as long as its slowest rank."""
        memory, sizes, traits = self.memory, self.memory.policy, self.memory.traits
        ranks = range(len(step[0].parts))
        passes = sum(
            max(self._pass_seconds(batch.lengths_on(rank, lengths), len(step), runs_reference) for rank in ranks)
            for batch in step
        )
        update = 2 * (memory.state.optimizer + 2 * memory.state.gradients) / (self.gpu.memory_tb_per_second * 1e12)
        if traits.offload != "none":
            update += 8 * sizes.trained / traits.processes / (_HOST_GB_PER_SECOND * 1e9)
        sent = 2 * sizes.trained * memory.stored_dtype.itemsize
        if traits.weight_shards > 1:  # each pass gathers the weights, and each backward reduces the gradients
            gathered = 2 * sizes.total + runs_reference * self.reference.total
            sent = len(step) * (gathered * memory.compute_dtype.itemsize + 4 * sizes.trained)
        link = link_gb_per_second(self.gpu, traits.processes)
        return (passes + update) * traits.slowdown + sent * (1 - 1 / traits.processes) / (link * 1e9)

    def _pass_seconds(self, lengths: Lengths, micro_batches: int, runs_reference: bool) -> float:
        """Returns the time of one rank's forwards and backward: the GPU's, or the host's if that is slower."""
        sizes, load = self.memory.policy, self.load(lengths, micro_batches)
        recomputed, attended_again = (1 - kept / len(sizes.layers) for kept in self.memory.kept_layers(load))
        backward = 1 if sizes.is_lora else 2
        # Recomputing a layer skips its last matmul.
        passes = 1 + backward + 0.75 * recomputed, 1 + backward, 1 + attended_again + ATTENTION_BACKWARD
        work, launched = np.dot(passes, self._forward_work(sizes, lengths, load)), 3 * len(sizes.layers)
        if runs_reference:
            work += sum(self._forward_work(self.reference, lengths, load))
            launched += len(self.reference.layers)
        rate = self.gpu.tflops * 1e12 * (1 if self.memory.compute_dtype.itemsize == 2 else _FLOAT32_RATE)
        on_host = _REPLAY_SECONDS if self.is_graphed(load) else LAUNCH_SECONDS * self.memory.traits.launch_slowdown
        return max(2 * work / rate, on_host * launched)

    def _forward_work(self, sizes: Sizes, lengths: Lengths, load: Load) -> tuple[float, float, float]:
        """Returns one rank's time for the layers' matmuls, the head and attention, in multiply-adds at full rate."""
        per_token = sizes.active_dense / LAYER_RATE + sizes.active_in_experts / _EXPERT_RATE
        per_token += sizes.active_recurrent / _RECURRENT_RATE
        layers = per_token * load.tokens + sizes.packed.in_layers * UNPACKING_TOKENS
        keys = attended_keys(lengths, sizes.windows, self.layout).sum()
        keys /= self.memory.traits.options.sequence_parallel_size
        attention = 2 * sizes.attention_width * keys / (CUDNN_RATE if load.uses_cudnn else ATTENTION_RATE)
        return layers, sizes.head * load.scored_tokens / LAYER_RATE, attention

    @property
    def _is_packed_in_16_bits(self) -> bool:
        return self.layout == "shared_prompt" and self.memory.compute_dtype.itemsize == 2


def link_gb_per_second(gpu: Gpu, gpus: int) -> float:
    """Returns the speed of the slowest link, which sets the pace of a collective."""
    within = gpu.link_gb_per_second
    return within if gpus <= GPUS_PER_NODE else min(within, _BETWEEN_NODES_GB_PER_SECOND)
