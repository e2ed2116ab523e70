"""Runs each decoder layer of Llama's form as one autograd node, on packed rows.

The node reads the layer's weights within the layer's forward, where FSDP has gathered them.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dist_pref import private
from dist_pref.kernels.attention.dispatch import AttentionKind, RowAttention, Triton
from dist_pref.kernels.attention.segments import Segments
from dist_pref.kernels.devices import matmul_dtype
from dist_pref.kernels.layer.decoder import Attention, DecoderLayer, ThroughAutograd, kept_values_per_token, run_layer
from dist_pref.kernels.layer.linear import Projection, make_adjacent
from dist_pref.kernels.layer.mlp import why_no_gated_matmul
from dist_pref.models.fuse.guard import FallbackGuard, has_hooks
from dist_pref.models.fuse.linear import as_projection, is_projection
from dist_pref.models.fuse.norm_gate_rope import activation_of
from dist_pref.models.score.attention import PackedMask, PackedRow

# Listed by name, since a short probe would not see what a family does only at far positions or large values.
_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_LAYER_CLASSES = {f"transformers.models.{key}.modeling_{key}.{name}DecoderLayer" for key, name in _FAMILIES.items()}
# In these, the last layer's output goes only to a norm and the head, which treat each token separately.
_MODEL_CLASSES = {f"transformers.models.{key}.modeling_{key}.{name}ForCausalLM" for key, name in _FAMILIES.items()}
_SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
# The default activation budget: this fraction of the GPU, unless less than this would stay free for backward.
_GPU_FRACTION, _LEFT_FREE = 0.04, 16 * 2**30


class _Parts:
    """A layer's modules, in the order that `DecoderLayer` takes them."""

    def __init__(self, layer: Any) -> None:
        self.attention, mlp = layer.self_attn, layer.mlp
        self.containers = [self.attention, mlp, mlp.act_fn]
        self.linears = [getattr(self.attention, f"{name}_proj") for name in "qkvo"]
        self.linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        self.norms = [layer.input_layernorm, layer.post_attention_layernorm]
        self.norms += [getattr(self.attention, name) for name in ("q_norm", "k_norm") if hasattr(self.attention, name)]
        self.activation: Any = activation_of(mlp.act_fn)

    def classes(self) -> list[type]:
        return [type(module) for module in (*self.containers, *self.norms)]

    def projections(self) -> list[Projection]:
        return [as_projection(linear) for linear in self.linears]

    def layer(
        self, dtype: torch.dtype, mask: PackedMask, cos: Tensor, sin: Tensor, only: Tensor | None
    ) -> DecoderLayer:
        projections, head_dim = self.projections(), cos.shape[2]
        heads, key_heads = (projection.weight.shape[0] // head_dim for projection in projections[:2])
        kind = AttentionKind(dtype, heads, key_heads, head_dim, head_dim, mask.window)
        return DecoderLayer(
            projections=projections,
            norm_weights=[norm.weight for norm in self.norms],
            epsilon=self.norms[0].variance_epsilon,
            activation=self.activation,
            cos=cos[0].contiguous(),
            sin=sin[0].contiguous(),
            attention=_attention(mask.row, kind, self.attention.scaling),
            dtype=dtype,
            only=only,
        )


def _attention(row: PackedRow, kind: AttentionKind, scale: float) -> Attention:
    kernel = row.attention.kernel(kind)
    if isinstance(kernel, Triton) and row.sequence.size == 1:  # calling its backward directly saves CPU time
        return kernel.with_scale(scale)
    return ThroughAutograd(functools.partial(row.attend, kernel, scale, 0.0))


def why_layers_unfused(layers: Sequence[Any]) -> list[str | None]:
    """For each layer, why it must keep the model's own code."""
    configs = {type(layer): layer.self_attn.config for layer in layers if _class_path(layer) in _LAYER_CLASSES}
    twins = {kind: _matching_twin(kind, config) for kind, config in configs.items()}
    return [
        _why_unlike(layer, twins[type(layer)]) if type(layer) in twins else f"{type(layer).__name__} has no fused form"
        for layer in layers
    ]


def _class_path(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _why_unlike(layer: Any, twin: Any) -> str | None:
    if twin is None:
        return f"the fused code does not compute what this model's {type(layer).__name__} does"
    has_same_children = list(map(type, layer.children())) == list(map(type, twin.children()))
    if not has_same_children or (parts := _Parts(layer)).classes() != _Parts(twin).classes():
        return "a module in the layer has been replaced, as by lora_modules_to_save"
    if any(map(has_hooks, (*parts.containers, *parts.norms, *parts.linears))):
        return "a module in the layer has a hook"
    if not all(map(is_projection, parts.linears)):
        return "a linear layer is quantised or replaced, or has DoRA or dropout"
    return "attention has dropout" if parts.attention.training and parts.attention.attention_dropout else None


@torch.no_grad()
def _matching_twin(kind: type, config: Any) -> nn.Module | None:
    """A small layer with the model's settings, if the fused code computes what it does. A release may change it."""
    small = copy.deepcopy(config)
    vars(small).update(_SMALL)
    private.set_attention_implementation(small, "eager")
    row = PackedRow(RowAttention(Segments.of(np.array([[2, 3, 1]]), torch.device("cpu")), {}))
    # The rejected token sees the prompt and itself.
    mask = torch.full((6, 6), -torch.inf).triu(1)
    mask[5, 2:5] = -torch.inf
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        twin = kind(small, 0).eval()
        for parameter in twin.parameters():
            parameter.normal_(std=0.5)
        states, (cos, sin) = torch.randn(1, 6, 16) * torch.logspace(-3, 2, 6)[:, None], torch.randn(2, 1, 6, 8)
    try:
        want = twin(states, attention_mask=mask[None, None], position_embeddings=(cos, sin))
        fused = _Parts(twin).layer(states.dtype, PackedMask(row, None, is_plain=True), cos, sin, None)
        got = run_layer(fused, states, recomputes=False)
    except Exception:  # another activation, or code that a library has patched for the GPU
        return None
    return twin if torch.allclose(got, want, rtol=1e-4, atol=1e-4) else None


def why_separate_activation(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a fused layer's MLP applies its activation in a kernel of its own."""
    *_, gate, up, _ = _Parts(layer).projections()
    return why_no_gated_matmul(gate, up, device, dtype)


def may_skip_prompt(model: nn.Module) -> bool:
    """Whether nothing reads the last layer's output at positions that predict no answer token."""
    return _class_path(model) in _MODEL_CLASSES


def modules_after_skip(model: Any, last_layer: nn.Module) -> list[nn.Module]:
    """Those whose hooks would see the stale states of the skipped positions."""
    return [last_layer, model.model.norm, model.model, model.lm_head]


def fuse_layers(layers: Sequence[nn.Module], guard: FallbackGuard, *, last_skips_prompt: bool) -> None:
    for following, layer in enumerate(reversed(layers)):
        guard.watch(module for module in layer.modules() if module is not layer)
        skips = last_skips_prompt and not following
        layer.forward = functools.partial(_fused, _Parts(layer), guard, following, skips, layer.forward)


def _fused(
    parts: _Parts,
    guard: FallbackGuard,
    following: int,
    skips_prompt: bool,
    forward: Callable[..., Tensor],
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    mask = kwargs.get("attention_mask")
    if len(args) != 1 or not isinstance(mask, PackedMask) or not mask.is_plain or guard.falls_back:
        return forward(*args, **kwargs)  # a padded batch, or a forward that is not ours, as in generation
    (states,), (cos, sin) = args, kwargs["position_embeddings"]
    layer = parts.layer(matmul_dtype(states), mask, cos, sin, mask.row.needed_positions if skips_prompt else None)
    return run_layer(layer, states, recomputes=following >= mask.row.kept_layers)


def repack_weights(layer: nn.Module, frozen_dtype: torch.dtype | None) -> None:
    """For a fused layer whose weights no backend manages. Frozen matrices go to `frozen_dtype`, to which autocast
    would round them on every use. Matrices that run as one matmul go into one buffer."""
    for name, parameter in layer.named_parameters() if frozen_dtype else ():
        if parameter.ndim == 2 and not parameter.requires_grad and "lora_" not in name:
            parameter.data = parameter.data.to(frozen_dtype)
    query, key, value, _, gate, up, _ = (projection.weight for projection in _Parts(layer).projections())
    make_adjacent([query, key, value])
    make_adjacent([gate, up])


@dataclass(frozen=True)
class ActivationBudget:
    """Selective checkpointing: the last fused layers keep their activations, as far as `gib` goes."""

    gib: float | None
    device: torch.device
    layers: int
    # For each token and layer: the layer's input, and what else it keeps if it does not recompute.
    input_bytes: int
    kept_bytes: int

    @classmethod
    def of(
        cls,
        gib: float | None,
        device: torch.device,
        layers: Sequence[nn.Module],
        states: torch.dtype,
        dtype: torch.dtype,
    ) -> "ActivationBudget":
        """`states` is the dtype of the residual stream, and `dtype` that of the matmuls."""
        parts = _Parts(layers[0])
        projections = parts.projections()
        input_bytes = projections[0].weight.shape[1] * states.itemsize
        values = kept_values_per_token(projections, has_head_norms=len(parts.norms) > 2)
        return cls(gib, device, len(layers), input_bytes, input_bytes + values * dtype.itemsize)

    def kept_layers(self, tokens: int) -> int:
        budget = self._default_bytes(tokens) if self.gib is None else self.gib * 2**30
        return int(min(max(budget, 0) / (tokens * self.kept_bytes), self.layers))

    def _default_bytes(self, tokens: int) -> float:
        if self.device.type != "cuda":
            return 0
        total = torch.cuda.get_device_properties(self.device).total_memory
        free = total - torch.cuda.memory_allocated(self.device) - self.layers * tokens * self.input_bytes
        return min(_GPU_FRACTION * total, free - _LEFT_FREE)
