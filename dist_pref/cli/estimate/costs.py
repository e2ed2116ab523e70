"""A model of a run's peak memory and time on one of its GPUs. docs/benchmarks.md compares it with measurements."""

import re
import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dist_pref.backends.deepspeed.config import ZeroConfig
from dist_pref.cli.options import Gpu
from dist_pref.data.batch.plan import Layout, MicroBatch, tokens_of
from dist_pref.kernels.attention.dispatch import MAX_SHORT
from dist_pref.models.fuse.budget import Reserve, TokenBytes
from dist_pref.models.fuse.decoder import FusedLayer
from dist_pref.models.fuse.families import family_of
from dist_pref.models.fuse.graphs import longest_graphed_row, pool_bytes
from dist_pref.models.layers import decoder_layers
from dist_pref.models.score.mixers import mixer_of
from dist_pref.training.config import Config

GIB = 2**30
# Fractions of the GPU's matmul rate: the layers with their elementwise work, flash attention, and cuDNN's.
_LAYER_RATE, _ATTENTION_RATE, _CUDNN_RATE, _FLOAT32_RATE = 0.84, 0.44, 0.73, 0.07
# The same for experts' matmuls with their routing, and for a recurrent layer's with its scan.
_EXPERT_RATE, _RECURRENT_RATE = 0.55, 0.48
# The host's seconds to launch one pass through one layer, kernel by kernel and as a CUDA graph.
_LAUNCH_SECONDS, _REPLAY_SECONDS = 0.9e-3, 0.4e-3
_BETWEEN_NODES_GB_PER_SECOND, _HOST_GB_PER_SECOND, _GPUS_PER_NODE = 50, 25, 8
# On one rank, where nothing is sent, over `single`.
_BACKEND_SLOWDOWN = {"fsdp": 1.05, "fsdp2": 1.05, "zero1": 1.1, "zero2": 1.1, "zero3": 1.15}


@dataclass(frozen=True)
class Sizes:
    """Counts of parameters, and the layers, without weights."""

    total: int
    trained: int
    layer_matrices: int  # those of the base model
    active: int  # of them, what one token is multiplied by
    layer_rate: float  # at which those run
    head: int
    layers: int
    width: int
    vocab: int
    modules: list[nn.Module]
    top_k: int
    attention_width: int
    windows: list[float]  # of each layer that attends

    @classmethod
    def of(cls, root: nn.Module, model: Any) -> "Sizes":
        config, layers = model.config.get_text_config(decoder=True), decoder_layers(model)
        top_k = _setting(config, "num_experts_per_tok") or _setting(config, "top_k_experts") or 1
        matrices = [matrix for layer in layers for matrix in _matrices(layer, top_k)]
        width = model.get_output_embeddings().weight.shape[1]
        heads, window = _setting(config, "num_attention_heads") or 1, _setting(config, "sliding_window") or np.inf
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
        mixers = filter(None, map(mixer_of, model.modules()))
        recurrent = {id(each) for mixer in mixers if mixer.kind.scan for each in mixer.module.parameters()}
        active = [each.numel() * used for _, each, used in matrices]
        rates = [
            _RECURRENT_RATE if id(each) in recurrent else _EXPERT_RATE if used < 1 else _LAYER_RATE
            for _, each, used in matrices
        ]
        return cls(
            total=sum(each.numel() for each in root.parameters()),
            trained=sum(each.numel() for each in root.parameters() if each.requires_grad),
            layer_matrices=sum(each.numel() for _, each, _ in matrices),
            active=int(sum(active)),
            layer_rate=statistics.harmonic_mean(rates, active) if rates else _LAYER_RATE,
            head=model.get_output_embeddings().weight.numel(),
            layers=max(len(layers), 1),
            width=width,
            vocab=len(model.get_output_embeddings().weight),
            modules=layers,
            top_k=top_k,
            attention_width=heads * (_setting(config, "head_dim") or width // heads),
            windows=[
                window if "sliding" in kind else np.inf
                for kind in kinds
                if not re.search("linear|mamba|conv|mlp|moe", kind)
            ],
        )

    @property
    def is_lora(self) -> bool:
        return self.trained < self.layer_matrices

    @cached_property
    def largest_layer(self) -> int:
        return max((sum(each.numel() for each in layer.parameters()) for layer in self.modules), default=1)

    def token_bytes(self, states: torch.dtype, dtype: torch.dtype, mlp_tiles: int) -> TokenBytes:
        """Of the mean layer, and the largest working memory. Layers that can be fused are counted as in training."""
        counts = np.array(
            [
                FusedLayer(layer, mlp_tiles=mlp_tiles).token_bytes(states, dtype)
                if family_of(layer)
                else self._guessed_bytes(layer, states, dtype, mlp_tiles)
                for layer in self.modules or [nn.Module()]
            ]
        )
        return TokenBytes(*counts.mean(0))._replace(working=counts[:, -1].max())

    def _guessed_bytes(self, layer: nn.Module, states: torch.dtype, dtype: torch.dtype, mlp_tiles: int) -> TokenBytes:
        """A layer keeps about one value for each row of its matrices."""
        rows = {name: each.numel() * used / self.width for name, each, used in _matrices(layer, self.top_k)}
        in_mlp = int(sum(count for name, count in rows.items() if "attn" not in name)) * dtype.itemsize
        others = int(sum(rows.values()) + 3 * self.width) * dtype.itemsize - in_mlp
        kept, working = others + in_mlp * (mlp_tiles == 1), 2 * (others + in_mlp // mlp_tiles)
        return TokenBytes(self.width * states.itemsize, self.attention_width * dtype.itemsize, kept, working)


def _setting(config: Any, name: str) -> Any:
    """The first layer's, where a model's layers have their own."""
    return getattr(config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config, name, None)


def _matrices(layer: nn.Module, top_k: int) -> list[tuple[str, nn.Parameter, float]]:
    """The base model's, each with the share of it that a token is multiplied by."""
    return [
        (name, weight, top_k / len(weight) if weight.ndim == 3 and "conv" not in name else 1)
        for name, weight in layer.named_parameters()
        if weight.ndim > 1 and "lora_" not in name
    ]


class Memory(NamedTuple):
    """In bytes, at the peak."""

    weights: float
    gradients: float
    optimizer: float
    reference: float
    activations: float
    buffers: float = 0  # ZeRO's

    @property
    def total(self) -> float:
        return sum(self)


@dataclass(frozen=True)
class Costs:
    config: Config
    policy: Sizes
    reference: Sizes | None  # if it has weights of its own
    gpu: Gpu
    gpus: int
    layout: Layout
    is_quantised: bool
    backend: str
    zero: ZeroConfig | None

    def memory(self, lengths: np.ndarray, micro_batches: int, *, least: bool = False) -> Memory:
        """For a rank whose micro-batch has these `lengths`, in a step of several. The `least` is without what the
        layers keep only because there is room."""
        config, sizes, state = self.config, self.policy, self._state()
        tokens, scored = self._tokens(lengths), lengths[:, 1:].sum() / config.sequence_parallel_size
        working = tokens * self._working_bytes
        head = min(scored * sizes.vocab * self._compute, (0.75 if sizes.is_lora else config.head_memory_gib) * GIB)
        head_gradient = 0 if sizes.is_lora else sizes.head * self._stored
        whole, attended = self._kept_layers(lengths, micro_batches, has_room=not least)
        kept = tokens * (whole * self._layer.everything + (attended - whole) * self._layer.attention)
        # Backward starts with all the activations, and ends with all the gradients.
        at_start = state._replace(
            gradients=state.gradients if micro_batches > 1 else 0,
            activations=self._inputs(tokens) + kept + max(head, working) + head_gradient,
        )
        at_end = state._replace(activations=max(working, head_gradient))
        # Each GPU loads a 4-bit model whole, before it is sharded.
        loading = Memory(self._frozen(sizes, sizes.total) * self._shards * self.is_quantised, 0, 0, 0, 0)
        return max(at_start, at_end, loading, key=lambda each: each.total)

    def seconds(self, step: list[MicroBatch], lengths: np.ndarray, *, runs_reference: bool) -> float:
        sizes = self.policy
        total = sum(
            max(self._compute_seconds(lengths[part], len(step), runs_reference) for part in batch) for batch in step
        )
        state = self._state()
        update = 2 * (state.optimizer + 2 * state.gradients) / (self.gpu.memory_tb_per_second * 1e12)
        if self._offload != "none":
            update += 8 * sizes.trained / self.gpus / (_HOST_GB_PER_SECOND * 1e9)
        sent = 2 * sizes.trained * self._stored
        if self._shards > 1:  # each pass gathers the weights, and each backward reduces the gradients
            sent = len(step) * ((2 + runs_reference) * sizes.total * self._compute + 4 * sizes.trained)
        link = link_gb_per_second(self.gpu, self.gpus)
        return (total + update) * _BACKEND_SLOWDOWN.get(self.backend, 1) + sent * (1 - 1 / self.gpus) / (link * 1e9)

    def _compute_seconds(self, lengths: np.ndarray, micro_batches: int, runs_reference: bool) -> float:
        sizes, tokens, group = self.policy, self._tokens(lengths), self.config.sequence_parallel_size
        recomputed, attended_again = (1 - kept / sizes.layers for kept in self._kept_layers(lengths, micro_batches))
        forwards, backward = 1 + runs_reference, 2 - sizes.is_lora
        # Recomputing a layer skips its last matmul.
        matmuls = sizes.active * tokens * (forwards + backward + 0.75 * recomputed) / sizes.layer_rate
        matmuls += sizes.head * lengths[:, 1:].sum() / group * (forwards + backward) / _LAYER_RATE
        prompts, answers = lengths[:, :1].astype(float), lengths[:, 1:].astype(float)
        copies = 1 if self.layout == "shared_prompt" else (answers > 0).sum(1, keepdims=True)
        attended = sum(
            (copies * prompts * np.minimum(prompts / 2, window)).sum()
            + (answers * np.minimum(prompts + answers / 2, window)).sum()
            for window in sizes.windows
        )
        attention = 2 * sizes.attention_width * attended / group * (forwards + attended_again + 2.5)
        rate = self.gpu.tflops * 1e12 * (1 if self._compute == 2 else _FLOAT32_RATE)
        attention_rate = _CUDNN_RATE if self._uses_cudnn(lengths) else _ATTENTION_RATE
        on_gpu = 2 * (matmuls + attention / attention_rate) / rate
        on_host = _REPLAY_SECONDS if self.is_graphed(lengths, micro_batches) else _LAUNCH_SECONDS
        return max(on_gpu, on_host * sizes.layers * (forwards + 2))

    def is_graphed(self, lengths: np.ndarray, micro_batches: int) -> bool:
        is_short = self._has_graphs and self._tokens(lengths) <= longest_graphed_row(self.policy.largest_layer)
        return is_short and self._kept_layers(lengths, micro_batches)[0] == self.policy.layers

    @property
    def graph_bytes(self) -> int:
        sizes, layer = self.policy, self._layer
        per_token = sizes.layers * (layer.input + layer.everything) + layer.working
        is_cast = self._stored != self._compute and not (sizes.is_lora or self.zero)
        casts = sizes.layer_matrices * self._compute * is_cast
        return pool_bytes(longest_graphed_row(sizes.largest_layer) * per_token, casts, sizes.largest_layer)

    @cached_property
    def _has_graphs(self) -> bool:
        """Training decides it from the loaded model and the GPU's trials, which are not to be had here."""
        config = self.config
        is_chosen = config.layer_memory_gib is None or not config.gradient_checkpointing
        is_padded = self.layout == "shared_prompt" and config.max_tokens_per_batch is None
        is_possible = self.gpu.capability == 9 and self._compute == 2 and not self.is_quantised
        is_whole = not self._shards_weights and config.sequence_parallel_size == 1
        layers = (
            family_of(layer) and FusedLayer(layer, mlp_tiles=config.mlp_tiles).can_be_graphed
            for layer in self.policy.modules
        )
        return is_chosen and is_padded and is_possible and is_whole and all(layers)

    def _tokens(self, lengths: np.ndarray) -> float:
        return tokens_of(lengths, self.layout) / self.config.sequence_parallel_size

    def _inputs(self, tokens: float) -> float:
        """Those of the layers, which checkpointing keeps."""
        return tokens * self._layer.input * (2 if self.config.activation_offloading else self.policy.layers)

    def _uses_cudnn(self, lengths: np.ndarray) -> bool:
        is_long = (lengths[:, 0] + lengths[:, 1:].max(1)).max(initial=0) > MAX_SHORT
        return is_long and self.gpu.capability >= 9 and self._compute == 2 and self.layout == "shared_prompt"

    def _kept_layers(self, lengths: np.ndarray, micro_batches: int, *, has_room: bool = True) -> tuple[int, int]:
        """How many keep everything, and how many keep at least attention's output."""
        config, sizes, tokens = self.config, self.policy, max(self._tokens(lengths), 1)
        if not config.gradient_checkpointing:
            return sizes.layers, sizes.layers
        if config.layer_memory_gib is not None:
            budget = config.layer_memory_gib * GIB
        elif config.activation_offloading or self.layout != "shared_prompt" or not has_room:
            return 0, 0
        else:
            state, total = self._state(), self.gpu.gib * GIB
            reserve = Reserve.of(
                config.head_memory_gib, vocab=sizes.vocab, head=sizes.head, trains_head=not sizes.is_lora,
                largest_layer=sizes.largest_layer, buffer_bytes=0,
            )  # fmt: skip
            held = state.total - state.gradients * (micro_batches == 1) + self._inputs(tokens)
            budget = total - held - reserve.bytes(tokens, self._working_bytes, total)
        room, output = budget / tokens, self._layer.attention * self._uses_cudnn(lengths)
        whole = int(np.clip((room - output * sizes.layers) // (self._layer.everything - output), 0, sizes.layers))
        whole *= config.sequence_parallel_size == 1 or config.layer_memory_gib is not None
        return whole, int(np.clip(room // output, whole, sizes.layers)) if output else whole

    @cached_property
    def _layer(self) -> TokenBytes:
        stored, compute = getattr(torch, self.config.dtype), torch.bfloat16 if self._compute == 2 else torch.float32
        states = stored if self.backend in ("single", "ddp") else compute
        return self.policy.token_bytes(states, compute, self.config.mlp_tiles)

    @property
    def _working_bytes(self) -> float:
        """For each token: a layer's activations and their gradients, and the buffers of the all-to-all."""
        return self._layer.working + 6 * self.policy.width * self._compute * (self.config.sequence_parallel_size > 1)

    def _state(self) -> Memory:
        config, sizes, backend, ranks = self.config, self.policy, self.backend, self.gpus
        # LoRA's factors are float32 beside any base model.
        itemsize = 4 if sizes.is_lora else self._stored
        moments = 0 if config.optim == "sgd" else 2 if config.optim.endswith("8bit") else 2 * itemsize
        # The bytes of a trained parameter: its weight, gradient and optimizer state.
        trained: list[float] = [itemsize, itemsize, moments + 2 * (itemsize == 2)]
        if self.zero:  # 16-bit weights and gradients, with float32 masters and their gradients
            gradients = self._compute / (1 if backend == "zero1" else ranks)
            trained = [self._compute / self._shards, gradients, (8 + 8 * bool(moments)) / ranks]
            trained[2] *= self._offload == "none"
        else:
            trained = [each / self._shards for each in trained]
        weights, gradients, optimizer = (each * sizes.trained for each in trained)
        weights += self._frozen(sizes, sizes.total - sizes.trained) if sizes.is_lora else 0
        reference = (
            self._frozen(self.reference, self.reference.total) if self.reference and self._holds_reference else 0
        )
        state = Memory(weights, gradients, optimizer, reference, 0, self._buffer_bytes)
        if not self._shards_weights:
            return state
        # What lies outside the layers is gathered whole, as are two layers at a time.
        gathered = (sizes.total - sizes.layer_matrices * (1 - 2 / sizes.layers)) * self._compute
        if self._offload == "all":
            return Memory(gathered, 0, 0, 0, 0, state.buffers)
        return state._replace(weights=weights + gathered)

    @cached_property
    def _buffer_bytes(self) -> float:
        sizes = self.policy
        return self.zero.buffered_values(sizes.width, sizes.modules, sizes.total) * self._compute if self.zero else 0

    def _frozen(self, sizes: Sizes, count: int) -> float:
        """The layers' matrices are held as they are multiplied."""
        narrowest = min(self._stored, self._compute)
        in_layers = (0.516 if self.config.use_bnb_nested_quant else 0.5625) if self.is_quantised else narrowest
        if self.backend not in ("single", "ddp"):
            is_cast = self.zero or sizes is self.reference
            others = narrowest if is_cast else self._stored
            in_layers = in_layers if self.is_quantised else others
        else:
            others = self._stored
        return (sizes.layer_matrices * in_layers + (count - sizes.layer_matrices) * others) / self._shards

    @property
    def _holds_reference(self) -> bool:
        return self.reference is not None and not self.config.precompute_ref_log_probs

    @property
    def _offload(self) -> str:
        return self.zero.offload if self.zero else self.config.cpu_offload

    @property
    def _shards_weights(self) -> bool:
        return self.backend in ("fsdp", "fsdp2", "zero3")

    @property
    def _shards(self) -> int:
        return (self.config.fsdp_shard_size or self.gpus) if self._shards_weights else 1

    @property
    def _stored(self) -> int:
        return getattr(torch, self.config.dtype).itemsize

    @property
    def _compute(self) -> int:
        return 2 if self.config.compute_dtype else self._stored


def link_gb_per_second(gpu: Gpu, gpus: int) -> float:
    """The slowest link sets the pace of a collective."""
    within = gpu.link_gb_per_second
    return within if gpus <= _GPUS_PER_NODE else min(within, _BETWEEN_NODES_GB_PER_SECOND)
