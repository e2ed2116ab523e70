"""Runs the decoder layers of the families of Llama's form as `kernels.block`, in the shared-prompt layout.

It reads a layer's weights within that layer's forward, where FSDP has gathered them. A layer with anything else in it,
such as ZeRO-3's hooks, a quantised weight, DoRA or dropout, keeps the model's own code.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from dist_pref.data.layout import lay_out
from dist_pref.data.records import Pair
from dist_pref.kernels.block import Block, run_block
from dist_pref.kernels.devices import product_dtype
from dist_pref.kernels.joined import place_side_by_side
from dist_pref.models.attention import Row, SharedMask, attend_row
from dist_pref.models.changes import FallbackGuard, has_hooks
from dist_pref.models.gates import activation_of
from dist_pref.models.keeping import Keeping
from dist_pref.models.lora_layers import as_projection, is_projection
from dist_pref.models.segment_attention import AttentionRule, bare_attention
from dist_pref.parallel.sequence import SequenceGroup

# Named, since no short probe would see what a family does only at far positions or large values.
_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_KINDS = {f"transformers.models.{key}.modeling_{key}.{name}DecoderLayer" for key, name in _FAMILIES.items()}
# In these, the last layer's states go to a norm and the head, which take each token by itself.
_MODELS = {f"transformers.models.{key}.modeling_{key}.{name}ForCausalLM" for key, name in _FAMILIES.items()}
_SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}


class _Parts:
    def __init__(self, layer: Any, *, feeds_head: bool = False) -> None:
        self.attention, mlp, self._feeds_head = layer.self_attn, layer.mlp, feeds_head
        self.holders = [self.attention, mlp, mlp.act_fn]
        self.linears = [getattr(self.attention, f"{name}_proj") for name in "qkvo"]
        self.linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        self.norms = [layer.input_layernorm, layer.post_attention_layernorm]
        self.norms += [getattr(self.attention, name) for name in ("q_norm", "k_norm") if hasattr(self.attention, name)]
        self.activation: Any = activation_of(mlp.act_fn)

    def kinds(self) -> list[type]:
        return [type(module) for module in (*self.holders, *self.norms)]

    def block(self, states: Tensor, mask: SharedMask, cos: Tensor, sin: Tensor) -> Block:
        row, dtype = mask.row, product_dtype(states)
        rule = AttentionRule(self.attention.scaling, mask.window, None, 0.0)
        is_whole_row = row.sequence.size == 1
        return Block(
            projections=[as_projection(linear) for linear in self.linears],
            gains=[norm.weight for norm in self.norms],
            epsilon=self.norms[0].variance_epsilon,
            activation=self.activation,
            cos=cos[0].contiguous(),
            sin=sin[0].contiguous(),
            attend=functools.partial(attend_row, row=row, rule=rule),
            dtype=dtype,
            only=row.needed_positions if self._feeds_head else None,
            bare_attention=bare_attention(states.device, dtype, cos.shape[2], row.segments, rule)
            if is_whole_row
            else None,
        )


def fuse_blocks(model: Any, layers: list[Any], kept_gib: float | None, guard: FallbackGuard) -> list[nn.Module]:
    """To be called once a backend has wrapped the model. Returns the layers that it has fused."""
    twins: dict[type, nn.Module | None] = {}
    fused = []
    for layer in layers:
        kind = _own_kind(layer)
        if _full_name(kind) not in _KINDS:
            continue
        if kind not in twins:
            twins[kind] = _matching_twin(kind, layer.self_attn.config)
        if (twin := twins[kind]) and _is_like(layer, twin):
            fused.append(layer)
    keeping = Keeping(kept_gib, len(fused))
    for following, layer in enumerate(reversed(fused)):
        feeds_head = layer is layers[-1] and _full_name(_own_kind(model)) in _MODELS
        watched = [module for module in layer.modules() if module is not layer]
        if feeds_head:  # a hook on these would see the skipped tokens
            watched += [layer, model.model.norm, model.model, model.lm_head]
        guard.watch(watched)
        parts = _Parts(layer, feeds_head=feeds_head)
        layer.forward = functools.partial(_fused, parts, guard, keeping, following, layer.forward)
    return fused


def join_weights(layer: nn.Module) -> None:
    """For a fused layer whose weights no backend has taken over."""
    query, key, value, _, gate, up, _ = (as_projection(linear).weight for linear in _Parts(layer).linears)
    place_side_by_side([query, key, value])
    place_side_by_side([gate, up])


def _own_kind(module: nn.Module) -> type:
    return type(module).__bases__[-1] if isinstance(module, FSDPModule) else type(module)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _is_like(layer: Any, twin: Any) -> bool:
    if list(map(type, layer.children())) != list(map(type, twin.children())):
        return False
    parts = _Parts(layer)
    return (
        parts.kinds() == _Parts(twin).kinds()
        and not any(map(has_hooks, (*parts.holders, *parts.norms)))
        and all(map(is_projection, parts.linears))
        and not (parts.attention.training and parts.attention.attention_dropout)
    )


@torch.no_grad()
def _matching_twin(kind: type, config: Any) -> nn.Module | None:
    """A small layer with the model's settings, if ours computes what it does. transformers may yet change them."""
    small, cpu = copy.deepcopy(config), torch.device("cpu")
    vars(small).update(_SMALL, _attn_implementation_internal="eager")
    segments: Any = lay_out([Pair([0, 0], [0, 0, 0], [0])], "shared_prompt", cpu).segments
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
        ours = SharedMask(Row(segments, SequenceGroup()), None, is_plain=True)
        got = run_block(_Parts(twin).block(states, ours, cos, sin), states, recomputes=False)
    except Exception:  # another activation, or code that a library has patched for the GPU
        return None
    return twin if torch.allclose(got, want, rtol=1e-4, atol=1e-4) else None


def _fused(
    parts: _Parts,
    guard: FallbackGuard,
    keeping: Keeping,
    following: int,
    forward: Callable[..., Tensor],
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    mask = kwargs.get("attention_mask")
    if len(args) != 1 or not isinstance(mask, SharedMask) or not mask.is_plain or guard.falls_back:
        return forward(*args, **kwargs)
    (states,), of_row = args, mask.row.segments.cache
    block = parts.block(states, mask, *kwargs["position_embeddings"])
    if torch.is_grad_enabled() and keeping not in of_row:
        of_row[keeping] = keeping.count(block, states)
    return run_block(block, states, recomputes=following >= of_row.get(keeping, 0))
