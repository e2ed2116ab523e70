"""The execution plan: which layout, attention kernel, layer code and head a model runs, and why.

It is made once, before the backend wraps the model, and is the same on every rank. Three steps fill it in:
`probe.model.probe`, then `plan_layers`, then `plan_kernels`.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from dist_pref.backends.base import Backend
from dist_pref.data.batch.layout import ImagePositions
from dist_pref.data.batch.plan import Layout
from dist_pref.data.lengths import Lengths
from dist_pref.kernels.attention.dispatch import AttentionKind, AttentionPlan, plan_attention
from dist_pref.kernels.head.autograd import why_plain_head
from dist_pref.kernels.layer.elementwise import why_plain_elementwise
from dist_pref.kernels.recurrent.conv import why_plain_convolution
from dist_pref.kernels.recurrent.forks import MixerKind
from dist_pref.kernels.recurrent.scan import why_plain_scan
from dist_pref.models.fuse.decoder import FusedLayer
from dist_pref.models.fuse.families import is_plain_causal_lm
from dist_pref.models.fuse.linear import can_fuse_lora
from dist_pref.models.fuse.norm_gate_rope import FusedParts, find_parts
from dist_pref.models.fuse.twin import why_layers_unfused
from dist_pref.models.layers import decoder_layers
from dist_pref.models.options import ModelOptions
from dist_pref.models.score.head import HeadShape
from dist_pref.models.score.moe import router_names
from dist_pref.parallel.sequence import SequenceGroup

logger = logging.getLogger(__name__)

ASKED_FOR_PADDING = "the config asks for it"


@dataclass(frozen=True, kw_only=True)
class LayerPlan:
    """Modules are named as in the model before it is wrapped."""

    count: int
    fused: tuple[str, ...]  # layers that run packed rows as one autograd node
    why_not_fused: tuple[str, ...]  # the distinct reasons of the others
    last_skips_prompt: bool
    routers: tuple[str, ...]  # of all the layers, if any is fused
    # For layers that run module by module:
    parts: FusedParts
    lora: tuple[str, ...]
    tiled_mlps: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ExecutionPlan:
    name: str
    head: HeadShape | str  # or why it cannot be fused
    is_encoder_decoder: bool
    why_no_sharing: str | None
    longest_with_fixed_rope: int | None
    top_k: int | None  # if the model has the usual balancing loss
    attention_kinds: tuple[AttentionKind, ...] = ()
    mixer_kinds: tuple[MixerKind, ...] = ()
    # Whether an image's tokens have positions of their own, and the model's method that gives them.
    has_image_positions: bool = False
    image_positions: ImagePositions | None = None
    # None in the drop-ins, which leave a model's layers alone.
    layers: LayerPlan | None = None
    attention: Mapping[AttentionKind, AttentionPlan] = field(default_factory=dict)
    # For each Triton kernel that the model would use: why it does not, or None.
    why_no_kernel: Mapping[str, str | None] = field(default_factory=dict)

    def why_padded(self, lengths: Lengths) -> str | None:
        """Why examples of these lengths cannot share their prompts, or None if they can."""
        limit = self.longest_with_fixed_rope
        if not self.why_no_sharing and limit and lengths.longest_sequences.max(initial=0) > limit:
            return (
                f"its RoPE changes past {limit} tokens, so a longer pair's two sequences rotate the prompt differently"
            )
        return self.why_no_sharing

    def layout_for(self, lengths: Lengths) -> Layout:
        if self.is_encoder_decoder:
            return "encoder_decoder"
        return "padded" if self.why_padded(lengths) else "shared_prompt"

    @property
    def fused_layers(self) -> int:
        return len(self.layers.fused) if self.layers and not self.why_no_sharing else 0

    def on(self, device: torch.device) -> "ExecutionPlan":
        """With its one tensor, the head's constant offset, on `device`."""
        if isinstance(self.head, str) or self.head.offset is None:
            return self
        return replace(self, head=replace(self.head, offset=self.head.offset.to(device)))

    def log(self, role: str) -> None:
        """A warning if the layout, the head or a scan is slower than the user would expect."""
        lacks_fla = any("pip install" in (reason or "") for reason in self.why_no_kernel.values())
        could_share = self.why_no_sharing != ASKED_FOR_PADDING and not self.is_encoder_decoder
        is_slow = isinstance(self.head, str) or (could_share and (self.why_no_sharing or self.longest_with_fixed_rope))
        lines = [f"Layout: {self._layout()}.", *self._attention(), *self._layers(), f"Head: {self._head()}."]
        level = logging.WARNING if is_slow or lacks_fla else logging.INFO
        logger.log(level, "Execution plan of the %s, %s:\n  %s", role, self.name, "\n  ".join(lines))

    def _layout(self) -> str:
        if self.is_encoder_decoder:
            return "padded; the encoder reads each prompt once"
        if self.why_no_sharing == ASKED_FOR_PADDING:
            return "padded, as the config asks"
        if self.why_no_sharing:
            return f"padded. {self.name} cannot share prompts: {self.why_no_sharing}"
        limit = self.longest_with_fixed_rope
        exception = f", but padded for a batch with a sequence over {limit} tokens, where RoPE changes" if limit else ""
        return f"shared_prompt (no padding, each prompt once){exception}"

    def _attention(self) -> list[str]:
        lines = {
            f"Attention{f' past the window of {kind.window} tokens' if kind.window else ''}: {plan.describe()}.": None
            for kind, plan in self.attention.items()
        }
        return list(lines) or ["Attention: the model's own."]

    def _layers(self) -> list[str]:
        if (layers := self.layers) is None:
            return ["Layers: the model's own."]
        lines = [f"Layers: {self.fused_layers} of {layers.count} fused whole."]
        if self.fused_layers < layers.count:
            reasons = layers.why_not_fused + ("fused layers need the shared prompt",) * bool(
                layers.fused and not self.fused_layers
            )
            parts = {"norms": layers.parts.norms, "gates": layers.parts.gates, "RoPE": layers.parts.ropes}
            faster = ", ".join(name for name, modules in (parts | {"LoRA": layers.lora}).items() if modules)
            lines[0] += f" The others run module by module ({'; '.join(reasons)})"
            lines[0] += f", with fused {faster}." if faster else "."
        kernels = [f"{name} {self._kernel(name)}" for name in self.why_no_kernel if name != "head"]
        return lines + [f"Layer kernels: {'; '.join(kernels)}."] * bool(kernels)

    def _head(self) -> str:
        if isinstance(self.head, str):
            return f"unfused, with full logits. {self.name} cannot be fused: {self.head}"
        return f"fused, {self._kernel('head')}; {self.head.describe()}"

    def _kernel(self, name: str) -> str:
        reason = self.why_no_kernel[name]
        return f"in plain torch ({reason})" if reason else "in Triton"


def plan_layers(
    plan: ExecutionPlan, model: nn.Module, backend: Backend, options: ModelOptions, tiled_mlps: Sequence[str]
) -> LayerPlan:
    layers, names = decoder_layers(model), {module: name for name, module in model.named_modules()}
    dtypes = {parameter.dtype for layer in layers for parameter in layer.parameters() if parameter.is_floating_point()}
    of_all = (
        "the weights have several dtypes, and bf16 is off" if len(dtypes) > 1 and not backend.compute_dtype else None
    )
    reasons = [
        own or backend.why_weights_unreadable(layer) or of_all
        for layer, own in zip(layers, why_layers_unfused(model, layers), strict=True)
    ]
    lora = (module for layer in layers for module in layer.modules() if can_fuse_lora(module))
    return LayerPlan(
        count=len(layers),
        fused=tuple(names[layer] for layer, reason in zip(layers, reasons, strict=True) if not reason),
        why_not_fused=tuple(dict.fromkeys(filter(None, reasons))),
        # The balancing loss reads every token's routing.
        last_skips_prompt=is_plain_causal_lm(model) and not reasons[-1] and not plan.top_k,
        routers=() if all(reasons) else router_names(model),
        parts=find_parts(model, backend.world.device),
        lora=tuple(names[module] for module in lora if not backend.why_weights_unreadable(module)),
        tiled_mlps=tuple(tiled_mlps),
    )


def plan_kernels(
    plan: ExecutionPlan, model: nn.Module, device: torch.device, dtype: torch.dtype, sequence: SequenceGroup
) -> ExecutionPlan:
    """Runs the trial of every kernel that the model may use with matmuls in `dtype`, so that no forward has to."""
    why_no_kernel, layers = {}, plan.layers
    if isinstance(plan.head, HeadShape):
        why_no_kernel["head"] = why_plain_head(device, dtype)
    if layers and (plan.fused_layers or plan.mixer_kinds or layers.parts.gates or layers.parts.ropes):
        why_no_kernel["elementwise"] = why_plain_elementwise(device, dtype)
    for name in layers.fused if layers and plan.fused_layers else ():
        why_no_kernel |= FusedLayer(model.get_submodule(name)).why_no_kernels(device, dtype)
    for mixer in plan.mixer_kinds:
        why_no_kernel["convolution"] = why_plain_convolution(device, dtype)
        if scan := mixer.scan:
            heads, key_heads = map(sequence.heads_per_rank, (scan.heads, scan.key_heads))
            why_no_kernel[scan.rule] = why_plain_scan(scan._replace(heads=heads, key_heads=key_heads), device, dtype)
    # The probe may have upcast the model. A 16-bit dtype that it saw is one that a wrapper may compute in.
    kinds = {
        probed._replace(dtype=each, window=window): None
        for probed in plan.attention_kinds
        for each in (dtype, dtype if probed.dtype == torch.float32 else probed.dtype)
        for window in (None, probed.window)
    }
    attention = {kind: plan_attention(kind, device) for kind in kinds}
    positions = image_positions_of(model) if plan.has_image_positions else None
    return replace(plan.on(device), attention=attention, why_no_kernel=why_no_kernel, image_positions=positions)


def image_positions_of(model: nn.Module) -> ImagePositions | None:
    return next(filter(None, (getattr(module, "get_rope_index", None) for module in model.modules())), None)
