"""Tells the step's planner what a run's models cost, and how many tokens fit on its GPUs."""

import bisect
import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from dist_pref.backends.base import Backend
from dist_pref.backends.traits import Traits
from dist_pref.common.gpus import sustained_tflops
from dist_pref.common.host import available_bytes
from dist_pref.data.batch.micro_batch import MicroBatch
from dist_pref.data.batch.planner import Capacity, PlannerCosts
from dist_pref.data.batch.shapes import Layout, Shapes
from dist_pref.data.lengths import Lengths
from dist_pref.models.load import LoadSpec
from dist_pref.models.memory import Load, MemoryModel, PrecomputingMemory
from dist_pref.models.plan import ExecutionPlan
from dist_pref.models.score.moe import asked_balancing_weight
from dist_pref.models.sizes import Sizes
from dist_pref.parallel.world import World
from dist_pref.training.config import Config
from dist_pref.training.setup.data import BatchedData
from dist_pref.training.setup.inputs import Inputs
from dist_pref.training.setup.sources import Sources

logger = logging.getLogger(__name__)

# A micro-batch with more tokens than this on one GPU is no faster. On the CPU nothing measures the memory.
_MOST_TOKENS, _CPU_TOKENS = 32768, 2048
# The fraction of a GPU's matmul rate that each kind of work reaches. A layer's rate includes its elementwise work.
LAYER_RATE, ATTENTION_RATE, CUDNN_RATE = 0.84, 0.44, 0.73
# Attention's backward takes this many times as long as its forward. For a matmul it is 2.
ATTENTION_BACKWARD = 2.5
# The host's time to launch one pass through one layer.
LAUNCH_SECONDS = 0.9e-3
# A layer that runs module by module takes about this many times as long to launch.
_UNFUSED_LAUNCH = 2
# A micro-batch's matmuls end in a tile that is, on average, this many tokens short of full.
_TILE_TOKENS = 64
# A round of gathers and reductions takes about as long as this many tokens, whatever the model's size.
_SHARDED_ROUND_TOKENS = 2048
# Unpacking a 4-bit weight takes about as long as multiplying this many tokens by it.
UNPACKING_TOKENS = 256
# A resumed run keeps its plans if its GPUs have at least this fraction of the memory that it began with.
_SAME_MEMORY = 0.97


def costs_of(memory: MemoryModel, tflops: float) -> PlannerCosts:
    """For a model whose layers and head are fused, so that `memory` predicts it well. `tflops` is the GPU's rate."""
    sizes, traits = memory.policy, memory.traits
    group, layers = traits.options.sequence_parallel_size, len(sizes.layers)
    per_token = sizes.active
    # A step has the reference's forward, the policy's forward, and backward.
    per_key = 2 * sizes.attention_width * len(sizes.windows) * (2 + ATTENTION_BACKWARD) / 4

    def most_tokens(holds: Callable[[int], bool]) -> int:
        """The most tokens of a sequence group for which `holds` is true of each rank's share."""
        return group * bisect.bisect_left(range(1, _MOST_TOKENS + 1), True, key=lambda tokens: not holds(tokens))

    def kept(*, accumulates: bool) -> int:
        return most_tokens(lambda tokens: memory.kept_layers(Load(tokens, tokens, False, accumulates))[0] == layers)

    def fullness(tokens: int, accumulates: bool) -> float:
        load = Load(tokens / group, tokens / group, False, accumulates)
        return memory.peak(load, least=True).total / memory.gpu_bytes

    capacity = Capacity(most_tokens(memory.surely_fits), kept(accumulates=False), kept(accumulates=True), fullness)
    return _overheads(memory, tflops)._replace(
        # Offloaded activations take host memory in proportion to the tokens, and nothing predicts the room for that.
        capacity=None if memory.options.activation_offloading else capacity,
        scored_token=sizes.head / per_token,
        attended_key=per_key / per_token * LAYER_RATE / ATTENTION_RATE,
        long_attention=ATTENTION_RATE / CUDNN_RATE,
        windows=tuple(sizes.windows),
    )


def costs_of_padded(memory: MemoryModel, tflops: float) -> PlannerCosts:
    """Activations cannot be predicted here. Rows of like length may still get micro-batches of their own."""
    costs = _overheads(memory, tflops)
    return costs._replace(launch=_UNFUSED_LAUNCH * costs.launch, share_beside_gradients=memory.share_beside_gradients)


def _overheads(memory: MemoryModel, tflops: float) -> PlannerCosts:
    """What a micro-batch costs, however few tokens it has."""
    sizes, traits = memory.policy, memory.traits
    group, per_token = traits.options.sequence_parallel_size, max(sizes.active, 1)
    launch = LAUNCH_SECONDS * tflops * 1e12 / 2 * LAYER_RATE * len(sizes.layers) / per_token * traits.launch_slowdown
    # LoRA has hardly any gradients to add up.
    fixed = _TILE_TOKENS if sizes.is_lora else PlannerCosts().micro_batch
    fixed += UNPACKING_TOKENS * sizes.packed.in_layers / per_token
    fixed += _SHARDED_ROUND_TOKENS if traits.sends_each_micro_batch else 0
    return PlannerCosts(launch=group * launch, micro_batch=group * fixed)


def beside_states(costs: PlannerCosts, memory: MemoryModel, of_dataset: Lengths, rows: np.ndarray) -> PlannerCosts:
    """Leaves room for the recurrent states of a micro-batch, even if it gets the rows with the shortest sequences."""
    if not ((capacity := costs.capacity) and memory.tokens_per_sequence):
        return costs
    lengths = of_dataset[rows]
    states = memory.tokens_per_sequence * (1 + lengths.answer_counts)
    order = np.argsort(lengths.tokens / states, kind="stable")
    in_states, in_all = (np.append(0, each[order].cumsum()) for each in (states, states + lengths.tokens))
    tokens = int(capacity.tokens - np.interp(capacity.tokens, in_all, in_states))
    return costs._replace(capacity=capacity._replace(tokens=tokens))


def reference_sizes(config: Config, sources: Sources, traits: Traits) -> Sizes:
    # A reference that copies a fully trained policy is loaded as the policy is, without packed experts.
    spec = LoadSpec(sources.reference, is_synced=config.sync_ref_model)
    return Sizes.of_spec(spec, None if sources.reference is sources.policy else traits)


def agreed_gpu_bytes(world: World, earlier: int = 0) -> int:
    """Returns the memory that every rank has for a run, before its models load. `earlier` is a resumed run's value."""
    if (device := world.device).type != "cuda":
        return 0
    least = min(world.gather_objects(int(available_bytes(device) - torch.cuda.memory_allocated(device))))
    if least >= _SAME_MEMORY * earlier > 0:
        return earlier
    if earlier:
        logger.warning("The GPUs have less free memory than the checkpoint's had, so steps may be planned differently.")
    return least


def _agreed_tflops(world: World) -> float:
    """All ranks must make the same plans, so they go by the slowest GPU. The CPU plans as an H100 would."""
    if world.device.type != "cuda":
        return sustained_tflops("H100")
    return min(world.gather_objects(sustained_tflops(torch.cuda.get_device_name(world.device))))


class Planning:
    """Plans all of a run's passes: its steps, its evaluations, and the precomputing of the reference's scores."""

    def __init__(
        self,
        inputs: Inputs,
        spec: LoadSpec,
        backend: Backend,
        gpu_bytes: int,
        falls_back: Callable[[], bool] = lambda: False,
        *,
        for_reference_alone: bool = False,
    ) -> None:
        """`spec` is the policy's. `falls_back` says whether its fused layers run the model's own code for now."""
        self._inputs, self._spec, self._traits, self._ranks = inputs, spec, backend.traits, backend.world.data_size
        self.gpu_bytes, self._falls_back = gpu_bytes, falls_back
        self._for_reference_alone, self._tflops = for_reference_alone, _agreed_tflops(backend.world)
        self.logged: list[MicroBatch] = []  # the first step's plan

    def plan(self, batched: BatchedData, indices: np.ndarray, plans: Sequence[ExecutionPlan]) -> list[MicroBatch]:
        """Plans the rows at `indices` for the models that have these `plans`. The first is the one that matters."""
        data, planner, config = batched.data, batched.planner, self._inputs.config
        balances = plans[0].top_k and asked_balancing_weight(self._inputs.policy.config, config.router_aux_loss_coef)
        if balances:
            planner = planner.with_balancing_loss()
        layout = _layout(batched, indices, plans)
        costs = self._costs(batched, indices, layout, plans)
        return planner.plan(indices, data.lengths, self._ranks, layout, costs, images=data.with_images)

    def _costs(
        self, batched: BatchedData, indices: np.ndarray, layout: Layout, plans: Sequence[ExecutionPlan]
    ) -> PlannerCosts:
        if batched.planner.regroups and batched.data.with_images:
            return self._costs_with_images
        # If only the reference is padded, the policy's memory does not follow the padded tokens.
        if batched.planner.regroups and self.gpu_bytes and _layout(batched, indices, plans[:1]) == "padded":
            return self._costs_of_padded
        is_fused = all(plan.is_all_fused for plan in plans) and layout == "shared_prompt"
        # On the CPU all kernels are plain, and the budget is fixed.
        if self._falls_back() or (self.gpu_bytes and any(plan.has_costly_fallback for plan in plans)):
            is_fused = False
        config = self._inputs.config
        if not (batched.planner.regroups and is_fused and self._inputs.sources.runs_one_family_at_once(config)):
            return PlannerCosts()
        costs = beside_states(self._costs_of_fused, self._memory, batched.data.lengths, indices)
        if batched.is_trained or not costs.capacity:
            return costs
        # Nothing is kept for backward without gradients, so nothing is recomputed.
        return costs._replace(capacity=Capacity(costs.capacity.tokens))

    def log(
        self, planned: list[MicroBatch], batched: BatchedData, indices: np.ndarray, plans: Sequence[ExecutionPlan]
    ) -> None:
        """Says how one step is `planned`. The other arguments are those that `plan` was given."""
        self.logged = planned
        if not batched.planner.regroups:
            return
        lengths, layout = batched.data.lengths, _layout(batched, indices, plans)
        costs = self._costs(batched, indices, layout, plans)
        parts = (batch.lengths_on(rank, lengths) for batch in planned for rank in range(self._ranks))
        largest = max(Shapes.of(part, layout).tokens for part in parts)
        logger.info(
            "Step plan: this step's %d rows run in %d micro-batch%s (the recipe has %d) of up to %s tokens a rank. %s.",
            len(indices), len(planned), "" if len(planned) == 1 else "es",
            math.ceil(len(indices) / (batched.planner.per_device * self._ranks)),
            f"{largest:,}", self._describe_limit(costs.capacity, batched.planner.max_tokens, largest),
        )  # fmt: skip

    def _describe_limit(self, capacity: Capacity | None, max_tokens: int | None, largest: int) -> str:
        """Says what limits the size of a micro-batch, in a step whose largest one has `largest` tokens."""
        as_written = "no micro-batch is larger than the recipe's largest"
        if not capacity:
            limit = f"the limit is max_tokens_per_batch, {max_tokens:,}" if max_tokens else as_written
            return f"Its memory cannot be predicted, so {limit}"
        if not capacity.tokens:
            limit = f"Memory is short, so {as_written}"
        elif not self.gpu_bytes:
            limit = f"On the CPU, rows are merged up to {capacity.tokens:,} tokens"
        else:
            limit = f"A rank has room for {capacity.tokens:,} tokens"
            if capacity.kept < capacity.tokens:
                limit += f", and for {capacity.kept:,} without recomputing"
        if 0 < capacity.tokens < largest:
            limit += ". The recipe's own micro-batches may be larger"
        return f"{limit}. max_tokens_per_batch allows {max_tokens:,}" if max_tokens else limit

    @cached_property
    def policy_sizes(self) -> Sizes:
        return Sizes.of_spec(self._spec, self._traits)

    @cached_property
    def reference_sizes(self) -> Sizes:
        return reference_sizes(self._inputs.config, self._inputs.sources, self._traits)

    @cached_property
    def _memory(self) -> MemoryModel:
        config = self._inputs.config
        # A reference of the policy's size fits wherever training does. With the same plans, the two round alike.
        if self._for_reference_alone and _base_size(self.reference_sizes) != _base_size(self.policy_sizes):
            sizes = self.reference_sizes
            return PrecomputingMemory(config, self._traits, sizes, None, self.gpu_bytes, shares_prompts=True)
        has_reference = self._inputs.sources.holds_reference(config, is_trained=self._spec.is_trained)
        policy, reference = self.policy_sizes, self.reference_sizes if has_reference else None
        return MemoryModel(config, self._traits, policy, reference, self.gpu_bytes, shares_prompts=True)

    @cached_property
    def _costs_with_images(self) -> PlannerCosts:
        return _counted_or_default(lambda: PlannerCosts(pixel=self.policy_sizes.pixel_work))

    @cached_property
    def _costs_of_padded(self) -> PlannerCosts:
        return _counted_or_default(lambda: costs_of_padded(self._memory, self._tflops))

    @cached_property
    def _costs_of_fused(self) -> PlannerCosts:
        costs = costs_of(self._memory, self._tflops)
        return costs if self.gpu_bytes else costs._replace(capacity=costs.capacity and Capacity(_CPU_TOKENS), launch=0)


def _base_size(sizes: Sizes) -> tuple[int, int, float]:
    """Leaves out any adapter."""
    return sizes.layer_matrices, sizes.head, sizes.packed.bytes


def _counted_or_default(count: Callable[[], PlannerCosts]) -> PlannerCosts:
    try:
        return count()
    except Exception as error:  # a model's own code may raise anything, and the default costs are always safe
        logger.info("Steps are planned without the model's sizes, since those cannot be counted: %r", error)
        return PlannerCosts()


def _layout(batched: BatchedData, indices: np.ndarray, plans: Sequence[ExecutionPlan]) -> Layout:
    """If one model needs padding, the step is planned for that."""
    lengths = batched.data.lengths[indices]
    layouts = [plan.layout_for(lengths) for plan in plans]
    return next((each for each in layouts if each != "shared_prompt"), "shared_prompt")
