"""Predicts a run's memory on one GPU and on its host, without weights. docs/benchmarks.md has its errors.

The prediction is built from what the run itself goes by: the backend's `Traits` for weights, gradients and optimizer
state, and the rules of `fuse.budget` for activations.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from dist_pref.backends.traits import Traits
from dist_pref.models.fuse.budget import GIB, Reserve, TokenBytes, allows_graphs, budget_gib
from dist_pref.models.fuse.graphs import longest_graphed_row, pool_bytes
from dist_pref.models.options import ModelOptions
from dist_pref.models.sizes import Sizes

# To be sure that a micro-batch fits, this fraction of the memory is left for errors in the counts. Activations of
# changing sizes also leave gaps between them, of up to the second fraction of their own size.
_MARGIN, _GAPS = 0.1, 0.5
# A scan's backward holds about two and a half float32 copies of each sequence's state, however short the sequence is.
_STATE_BYTES = 10


class Memory(NamedTuple):
    """The bytes on one GPU."""

    weights: float
    gradients: float = 0
    optimizer: float = 0
    reference: float = 0
    activations: float = 0
    buffers: float = 0  # ZeRO's buckets and gathered weights, and unpacked 4-bit weights

    @property
    def total(self) -> float:
        return sum(self)


class Load(NamedTuple):
    """One rank's part of a micro-batch."""

    tokens: float
    scored_tokens: float
    uses_cudnn: bool  # whether attention is long enough for cuDNN's kernel, whose output is then worth keeping
    accumulates: bool  # whether the step has other micro-batches, whose gradients are held meanwhile


@dataclass(frozen=True)
class MemoryModel:
    options: ModelOptions
    traits: Traits
    policy: Sizes
    reference: Sizes | None  # None unless the reference holds weights of its own during training
    gpu_bytes: float
    shares_prompts: bool

    def peak(self, load: Load, *, least: bool = False) -> Memory:
        """Returns the memory at its fullest. With `least`, no layer keeps anything just because there is room."""
        sizes, state, layer = self.policy, self.state, self._layer
        working = load.tokens * self._working_bytes
        head = self._head_bytes(load)
        head_gradient = sizes.head * self.stored_dtype.itemsize if sizes.trains_head else 0
        whole, attended = self.kept_layers(load, least=least)
        kept = load.tokens * (whole * layer.everything + (attended - whole) * layer.attention)
        # Backward starts with all the activations, and ends with all the gradients.
        at_start = state._replace(
            gradients=state.gradients if load.accumulates else 0,
            activations=self._input_bytes(load.tokens) + kept + max(head, working) + head_gradient,
        )
        at_end = state._replace(activations=max(working, head_gradient))
        # Before training, the probes run the model's own code. Under sharding they make do with the memory there is.
        unpacked = 0 if self.traits.shards_weights else sizes.packed.unpacked_in_probes * self.stored_dtype.itemsize
        probing = Memory(state.weights, reference=state.reference, buffers=unpacked)
        return max(at_start, at_end, probing, key=lambda each: each.total)

    @cached_property
    def state(self) -> Memory:
        """Everything on the GPU but the activations."""
        sizes, traits, held, itemsize = self.policy, self.traits, self._held, self.compute_dtype.itemsize
        buffers = traits.buffer_bytes(sizes.hidden_size, sizes.layers, sizes.total)
        buffers += max(each.packed.unpacked_in_step for each in (sizes, self.reference) if each) * itemsize
        gathered = 0.0
        if traits.shards_weights:
            # The weights outside the layers are gathered whole, and so are two layers at a time.
            packed, absent = sizes.packed, 1 - 2 / len(sizes.layers)
            gathered = (sizes.total - packed.total - (sizes.layer_matrices - packed.in_layers) * absent) * itemsize
            gathered += packed.bytes * (1 - absent * packed.in_layers / max(packed.total, 1))
        if traits.offload == "all":
            return Memory(gathered, buffers=buffers)
        optimizer = held.optimizer if traits.offload == "none" else 0
        return held._replace(weights=held.weights + gathered, optimizer=optimizer, buffers=buffers)

    def offloaded(self, load: Load) -> Memory:
        """Returns what one rank keeps in host memory during training."""
        held, activations = self._held, 0
        if self.options.activation_offloading:  # torch rounds each block of pinned memory up to a power of 2
            activations = len(self.policy.layers) * 2 ** math.ceil(math.log2(max(load.tokens * self._layer.input, 1)))
        offloaded = {"none": Memory(0), "optimizer": Memory(0, optimizer=held.optimizer), "all": held}
        return offloaded[self.traits.offload]._replace(activations=activations)

    def loaded_bytes(self, sizes: Sizes) -> float:
        """What a model takes as it is loaded, before a backend moves or shards it."""
        return sizes.packed.bytes + (sizes.total - sizes.packed.total) * self.stored_dtype.itemsize

    @cached_property
    def _held(self) -> Memory:
        """One rank's share of the models and the optimizer, whether on its GPU or offloaded."""
        sizes = self.policy
        itemsize = 4 if sizes.is_lora else self.stored_dtype.itemsize  # LoRA's factors are always float32
        per_parameter = self.traits.trained_bytes(itemsize, with_offloaded=True)
        weights, gradients, optimizer = (each * sizes.trained for each in per_parameter)
        if sizes.is_lora:
            weights += self._frozen_bytes(sizes, sizes.total - sizes.trained, in_policy=True)
        reference = self._frozen_bytes(self.reference, self.reference.total, in_policy=False) if self.reference else 0
        return Memory(weights, gradients, optimizer, reference)

    def surely_fits(self, tokens: int) -> bool:
        """Whether a micro-batch fits with a wide margin, beside the gradients of earlier ones."""
        kept = tokens * self._layer.everything * self.kept_layers(Load(tokens, tokens, False, True), least=True)[0]
        activations = kept + self._input_bytes(tokens) + tokens * self._working_bytes
        return self._free_bytes(tokens, accumulates=True) - kept >= _GAPS * activations + self._margin_bytes

    @property
    def _margin_bytes(self) -> float:
        """LoRA's frozen weights can fill most of a GPU. They need no margin, since their size is known exactly."""
        is_exact = self.policy.is_lora and not self.traits.shards_weights
        return _MARGIN * max(self.gpu_bytes - self.state.weights * is_exact, 0)

    @property
    def share_beside_gradients(self) -> float:
        """If a step fits as one micro-batch, it also fits as several that each have this share of it.

        The later ones run beside the first one's gradients. This counts no activations, so it suits any layers whose
        activations shrink in proportion once both the tokens and the sequences do.
        """
        # With several micro-batches, FSDP2 may spend `gather_memory_gib` on whole gradients.
        gradients = self.state.gradients + (self.traits.options.gather_memory_gib or 0) * GIB
        reserved = self._reserve.bytes(0, 0, self.gpu_bytes) + self._reserve.head_bytes
        room = self.gpu_bytes - self._margin_bytes - (self.state.total - self.state.gradients) - reserved
        return 1 - gradients / room if room > gradients else 0

    @property
    def tokens_per_sequence(self) -> float:
        """How many tokens take as much memory as the recurrent state of one prompt or answer."""
        return _STATE_BYTES * self.policy.state_values / self._working_bytes

    def kept_layers(self, load: Load, *, least: bool = False) -> tuple[int, int]:
        """Returns how many layers keep all their activations, and how many keep at least attention's output."""
        layers, tokens = len(self.policy.layers), max(load.tokens, 1)
        if self._gib == math.inf:
            return layers, layers
        if self._gib is None and least:
            return 0, 0
        room = (self._free_bytes(tokens, load.accumulates) if self._gib is None else self._gib * GIB) / tokens
        output = self._layer.attention if load.uses_cudnn else 0
        whole = int(np.clip((room - output * layers) // (self._layer.everything - output), 0, layers))
        if self._gib is None and self.traits.options.sequence_parallel_size > 1:  # as in `ActivationBudget`
            whole = 0
        return whole, int(np.clip(room // output, whole, layers)) if output else whole

    def is_graphed(self, load: Load) -> bool:
        """Whether the layers would replay CUDA graphs, provided that the GPU and the attention kernel can."""
        is_short = self._allows_graphs and load.tokens <= longest_graphed_row(self.policy.largest_layer)
        return is_short and self.kept_layers(load)[0] == len(self.policy.layers)

    @property
    def graph_bytes(self) -> int:
        """The size of the graphs' pool, which comes on top of the peak."""
        sizes, layer = self.policy, self._layer
        per_token = len(sizes.layers) * (layer.input + layer.everything) + layer.working
        is_cast = self.stored_dtype.itemsize == 4 and self.compute_dtype.itemsize == 2
        casts = 2 * sizes.layer_matrices if is_cast and not (sizes.is_lora or self.traits.casts_weights) else 0
        return pool_bytes(longest_graphed_row(sizes.largest_layer) * per_token, casts, sizes.largest_layer)

    @property
    def is_all_fused(self) -> bool:
        """Predicts `ExecutionPlan.is_all_fused`. Under `fsdp`, fused layers cannot read LoRA's factors."""
        has_adapter = self.policy.is_lora and self.policy.trained > 0
        return self.policy.is_all_fused and not (has_adapter and self.traits.name == "fsdp")

    @property
    def stored_dtype(self) -> torch.dtype:
        return getattr(torch, self.options.dtype)

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.traits.options.compute_dtype or self.stored_dtype

    @property
    def _gib(self) -> float | None:
        return budget_gib(self.options, is_predictable=self.shares_prompts)

    @cached_property
    def _allows_graphs(self) -> bool:
        fused = self.policy.fused_layers(self.options.mlp_tiles)
        can_be_graphed = self.is_all_fused and all(layer.can_be_graphed for layer in fused)
        return allows_graphs(self.traits, self._gib) and can_be_graphed and not self.policy.packed.total

    @cached_property
    def _layer(self) -> TokenBytes:
        states = self.compute_dtype if self.traits.casts_weights else self.stored_dtype
        return self.policy.token_bytes(states, self.compute_dtype, self.options.mlp_tiles)

    @property
    def _working_bytes(self) -> float:
        """What one layer's backward takes for each token, with the buffers of sequence parallelism's all-to-all."""
        buffers = 6 if self.traits.options.sequence_parallel_size > 1 else 0
        return self._layer.working + buffers * self.policy.hidden_size * self.compute_dtype.itemsize

    def _head_bytes(self, load: Load) -> float:
        return min(load.scored_tokens * self.policy.vocab * self.compute_dtype.itemsize, self._reserve.head_bytes)

    def _input_bytes(self, tokens: float) -> float:
        """Checkpointing keeps each layer's input. Offloading leaves two of those on the GPU."""
        return tokens * self._layer.input * (2 if self.options.activation_offloading else len(self.policy.layers))

    def _free_bytes(self, tokens: float, accumulates: bool) -> float:
        """Returns the room for activations beyond the layers' inputs. A run measures this on the GPU."""
        held = self.state.total - (0 if accumulates else self.state.gradients) + self._input_bytes(tokens)
        return self.gpu_bytes - held - self._reserve.bytes(tokens, self._working_bytes, self.gpu_bytes)

    @cached_property
    def _reserve(self) -> Reserve:
        sizes = self.policy
        return Reserve.of(
            self.options.head_memory_gib, vocab=sizes.vocab, head=sizes.head, trains_head=sizes.trains_head,
            largest_layer=sizes.packed.rest_of_layer, buffer_bytes=0,  # `state` has the buffers
        )  # fmt: skip

    def _frozen_bytes(self, sizes: Sizes, parameters: int, *, in_policy: bool) -> float:
        """Returns what so many frozen `parameters` of a model take. They include all its layers' matrices."""
        matrix, other = (
            self.traits.frozen_bytes(self.stored_dtype.itemsize, is_layer_matrix=flag, in_policy=in_policy)
            for flag in (True, False)
        )
        packed = sizes.packed
        matrices = sizes.layer_matrices - packed.in_layers
        others = parameters - packed.total - matrices
        return packed.bytes / self.traits.weight_shards + matrices * matrix + others * other


class PrecomputingMemory(MemoryModel):
    """A separate reference scores all the rows before the policy is loaded. `policy` has that reference's sizes."""

    def peak(self, load: Load, *, least: bool = False) -> Memory:
        state, activations = self.state, max(self._head_bytes(load), load.tokens * self._working_bytes)
        return state._replace(weights=0, reference=state.reference + state.weights, activations=activations)

    def offloaded(self, load: Load) -> Memory:
        return super().offloaded(load)._replace(activations=0)  # nothing is kept for backward

    def kept_layers(self, load: Load, *, least: bool = False) -> tuple[int, int]:
        """Without backward, no layer has to keep anything, and yet none is recomputed."""
        layers = 0 if least else len(self.policy.layers)
        return layers, layers

    @cached_property
    def _held(self) -> Memory:
        return Memory(0, reference=self._frozen_bytes(self.policy, self.policy.total, in_policy=False))
