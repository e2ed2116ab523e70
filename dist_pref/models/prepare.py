"""Loads a model, makes and applies its execution plan, and has the backend wrap it."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from dist_pref import private
from dist_pref.backends.base import Backend
from dist_pref.backends.read_back import LoadedWeights
from dist_pref.common.host import use_expandable_segments
from dist_pref.data.read.images import ImagePrompt
from dist_pref.errors import UsageError
from dist_pref.kernels.attention.dispatch import Triton
from dist_pref.kernels.layer.graph import Pool
from dist_pref.kernels.recurrent.forks import MixerKind
from dist_pref.models import packed, towers
from dist_pref.models.fuse.budget import ActivationBudget, Reserve, allows_graphs, budget_gib, largest_layer
from dist_pref.models.fuse.decoder import FusedLayer, fuse_layers, modules_after_skip
from dist_pref.models.fuse.graphs import LayerGraphs
from dist_pref.models.fuse.guard import FallbackGuard
from dist_pref.models.fuse.linear import fuse_lora
from dist_pref.models.fuse.norm_gate_rope import fuse_parts
from dist_pref.models.fuse.tiled_mlp import find_mlps, tile_mlps
from dist_pref.models.in_memory import InMemorySource
from dist_pref.models.layers import checkpoint_layers, decoder_layers, evaluating, turn_dropout_off
from dist_pref.models.load import LoadedModel, LoadSpec, Shell, adapt, load_base_model
from dist_pref.models.options import ModelOptions
from dist_pref.models.plan import ExecutionPlan, plan_kernels, plan_layers
from dist_pref.models.probe.model import probe, sample_batch
from dist_pref.models.probe.placement import run_on_borrowed_gpu
from dist_pref.models.score.attention import switch_in_recomputation
from dist_pref.models.score.mixers import teach_packed_rows
from dist_pref.models.score.qwen_vision import qwen_tower, teach_images
from dist_pref.models.score.scorer import Scorer
from dist_pref.models.source import ModelSource
from dist_pref.models.stored import Dtypes, StoredWeights
from dist_pref.models.unfused_budget import UnfusedBudget, can_measure
from dist_pref.parallel.broadcast import ParameterEntry, broadcast_buffers, list_parameters, mirror
from dist_pref.parallel.experts import blocks_of_separate_experts, give_every_expert_a_gradient
from dist_pref.parallel.world import World

# Real prompts with images, as token ids and as the processor takes them.
ImagePrompts = Sequence[tuple[list[int], ImagePrompt]]


class Probed(NamedTuple):
    """What running a model has shown. It holds whether or not the model is trained, since it ran in `eval` mode."""

    plan: ExecutionPlan  # its first part, on the CPU
    mlps: list[str]  # those that can be tiled, if `mlp_tiles` asks for that
    unused: list[str]  # parameters that only images need, in a run without them


class PreparedModel(NamedTuple):
    scorer: Scorer
    fingerprint: str
    parameters: list[ParameterEntry]
    shell: Shell | None  # on rank 0, for a trained model
    probed: Probed


def load_on_all(spec: LoadSpec, backend: Backend) -> LoadedModel:
    world, source = backend.world, spec.source
    with_dora = source.is_quantised and getattr(source.adapter or spec.new_adapter, "use_dora", False)
    backend.traits.check_weights(in_4_bits=source.is_quantised, with_dora=with_dora)
    # A large model may take longer than `ddp_timeout`.
    loaded = world.on_all(lambda: load_base_model(spec, world, backend.traits), no_timeout=True)
    packings = world.on_main(lambda: packed.list_packings(loaded.model))
    if not loaded.has_weights:
        packed.mirror_packings(loaded.model, packings)
    if world.device.type == "cuda" and any(len(shape) == 3 for shape in packed.packed_shapes(loaded.model)):
        # An unpacked stack of experts takes up to a GiB. Small tensors would settle in the block that it leaves, so
        # the next stack would need a second one.
        use_expandable_segments()
    return loaded


def prepare_model(
    base: LoadedModel,
    spec: LoadSpec,
    backend: Backend,
    options: ModelOptions,
    image_prompts: ImagePrompts,
    check_plan: Callable[[ExecutionPlan], None],
    longest: float = math.inf,
    probed: Probed | None = None,
) -> PreparedModel:
    """Every rank calls this, for a run in which no sequence has more than `longest` tokens.

    `check_plan` may refuse the plan before any weight is broadcast. `probed` spares the probes: it must come from a
    model with the same modules and weights.
    """
    world, guard = backend.world, FallbackGuard()
    loaded = world.on_all(lambda: adapt(base, spec, world), no_timeout=True)
    model = loaded.model
    if spec.is_trained and options.disable_dropout:
        turn_dropout_off(loaded.root)
    mixers = teach_packed_rows(model)
    teach_images(model)

    # Plan.
    run_probes = partial(_run_probes, model, spec.source, options, image_prompts, mixers)
    found = world.on_main(lambda: _examine(loaded, spec, backend, options, probed, run_probes), no_timeout=True)
    check_plan(found.plan)
    _match_rank_0(loaded, found, spec, backend)
    dtype = backend.compute_dtype or model.dtype
    plan = plan_kernels(found.plan, model, world.device, dtype, world.sequence, longest, partial(_on_any_rank, world))
    assert plan.layers

    # Apply the plan.
    layers, fusable = decoder_layers(model), [model.get_submodule(name) for name in plan.layers.fused]
    unfused_budget = _unfused_budget(model, plan, backend, options) if spec.is_trained else None
    _patch_modules(model, plan, guard, options, unfused_budget, is_trained=spec.is_trained)
    # Fused layers bypass those patches, and do their own tiling, recomputation and offloading.
    fused = fuse_layers(fusable, guard, options, last_skips_prompt=plan.layers.last_skips_prompt)
    budget = _activation_budget(fused, loaded, plan, backend, options) if fused and spec.is_trained else None

    # Wrap.
    backend.gather_whole(fusable)
    backend.leave_in_float32(found.served_in_float32)
    wrapper = _wrap(loaded.root, layers, spec, backend, options)
    if plan.layers.last_skips_prompt:
        # FSDP2 has put its own hooks on some of these modules.
        guard.watch(modules_after_skip(model, fusable[-1], plan.head.layer(model)), allow_present_hooks=True)
    if not backend.casts_weights:
        for layer in fused:
            layer.repack_weights(backend.compute_dtype, runs_fused=plan.fused_layers > 0)

    guard.agree(world)
    scorer = Scorer(
        wrapper=wrapper, model=model, plan=plan, backend=backend, guard=guard, budget=budget,
        graphs=_layer_graphs(fused, model, plan, budget, backend), head_memory_gib=options.head_memory_gib,
        is_rounded=found.is_rounded, unfused_budget=unfused_budget,
    )  # fmt: skip
    return PreparedModel(scorer, found.fingerprint, found.parameters, loaded.shell, found.probed)


def _patch_modules(
    model: nn.Module,
    plan: ExecutionPlan,
    guard: FallbackGuard,
    options: ModelOptions,
    budget: UnfusedBudget | None,
    *,
    is_trained: bool,
) -> None:
    """For layers that run module by module. The order matters, and `common/forwards.py` lists it."""
    assert plan.layers
    fuse_parts(model, plan.layers.parts, plan.kernels)
    fuse_lora(map(model.get_submodule, plan.layers.lora), guard)
    tile_mlps(model, plan.layers.tiled_mlps, options.mlp_tiles)
    if is_trained:
        switch_in_recomputation(model)
        for block in blocks_of_separate_experts(model):
            give_every_expert_a_gradient(block)
        if options.gradient_checkpointing:
            checkpoint_layers(model, budget.wrappers if budget else {}, offload=options.activation_offloading)


class _Findings(NamedTuple):
    """What rank 0 learns from the loaded model, and tells the others."""

    plan: ExecutionPlan
    fingerprint: str
    parameters: list[ParameterEntry]
    probed: Probed
    is_rounded: bool
    served_in_float32: set[str]


def _examine(
    loaded: LoadedModel,
    spec: LoadSpec,
    backend: Backend,
    options: ModelOptions,
    probed: Probed | None,
    run_probes: Callable[[torch.device], Probed],
) -> _Findings:
    root, model, device = loaded.root, loaded.model, backend.world.device
    stays_on_host = backend.shards_weights
    if not stays_on_host:
        root.to(device)
    # Only rank 0 probes. Afterwards its model must have the same hooks and order of parameters as the other ranks'.
    with _more_threads(), private.removing_new_forward_hooks(root), private.keeping_parameter_order(root):
        probed = probed or (run_on_borrowed_gpu(root, device, run_probes) if stays_on_host else run_probes(device))
    plan = replace(probed.plan, layers=plan_layers(probed.plan, model, backend, options, probed.mlps))
    stored, compute_dtype = _stored_dtypes(loaded, spec.source), backend.compute_dtype or model.dtype
    return _Findings(
        plan, loaded.fingerprint, list_parameters(root), probed, _is_rounded(stored, compute_dtype),
        _served_in_float32(loaded, stored, compute_dtype),
    )  # fmt: skip


def _run_probes(
    model: PreTrainedModel,
    source: ModelSource,
    options: ModelOptions,
    image_prompts: ImagePrompts,
    mixers: tuple[MixerKind, ...],
    device: torch.device,
) -> Probed:
    with torch.no_grad(), evaluating(model), private.without_rescaling_weights(model):
        shares = options.layout != "padded"
        plan = probe(model, device, try_sharing=shares, prompts=image_prompts, mixers=mixers, may_upcast=True)
        batch = sample_batch(model, device)
        mlps = find_mlps(model, batch) if options.mlp_tiles > 1 else []
        unused = towers.unused_by_text(model, batch) if source.sets_towers_aside else []
    # The plan is sent to the other ranks, which would all unpickle a CUDA tensor onto rank 0's GPU.
    return Probed(plan.on(torch.device("cpu")), mlps, unused)


def _stored_dtypes(loaded: LoadedModel, source: ModelSource) -> Dtypes:
    if isinstance(source, InMemorySource):
        return Dtypes.of(source.model.state_dict())
    return StoredWeights(source, loaded.model).dtypes() or Dtypes(loaded.model.dtype)


def _is_rounded(stored: Dtypes, compute_dtype: torch.dtype) -> bool:
    return compute_dtype != torch.float32 and stored.main not in (compute_dtype, torch.bfloat16)


def _served_in_float32(loaded: LoadedModel, stored: Dtypes, compute_dtype: torch.dtype) -> set[str]:
    """Names the weights that are stored in float32, and that transformers keeps in float32 in a 16-bit model."""
    patterns = private.float32_patterns(loaded.model, compute_dtype)
    kept = {
        weight
        for name, weight in loaded.model.named_parameters()
        if weight.dtype == stored[name] == torch.float32 and any(re.search(pattern, name) for pattern in patterns)
    }
    return {name for name, weight in loaded.root.named_parameters() if weight in kept}


@contextmanager
def _more_threads() -> Iterator[None]:
    """Launchers give each process one thread, but the other ranks are idle while this one probes."""
    threads = torch.get_num_threads()
    if "LOCAL_WORLD_SIZE" in os.environ:
        torch.set_num_threads(max(threads, min(int(os.environ["LOCAL_WORLD_SIZE"]) * 4, (os.cpu_count() or 2) // 2)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _match_rank_0(loaded: LoadedModel, found: _Findings, spec: LoadSpec, backend: Backend) -> None:
    """Gives every rank the same dtypes, ties, frozen parameters and buffers."""
    if not loaded.has_weights:
        mirror(loaded.root, found.parameters)
    for model in (loaded.model, loaded.shell.model) if loaded.shell else (loaded.model,):
        for name in found.probed.unused:
            model.get_parameter(name).requires_grad_(False)
    if spec.is_trained and not any(parameter.requires_grad for parameter in loaded.root.parameters()):
        raise UsageError("The adapter is only on layers that images pass through, and the data is text; name others.")
    broadcast_buffers(loaded.root, backend.world)


def _on_any_rank(world: World, check: Callable[[], str | None]) -> str | None:
    """Each rank checks a kernel on its own GPU. A kernel that fails on any rank is used on none."""
    return next(filter(None, world.gather_objects(world.on_all(check, no_timeout=True))), None)


def _activation_budget(
    fused: list[FusedLayer], loaded: LoadedModel, plan: ExecutionPlan, backend: Backend, options: ModelOptions
) -> ActivationBudget:
    model = loaded.model
    gib = budget_gib(options, is_predictable=plan.is_all_fused)
    dtype = backend.compute_dtype or model.dtype
    layers = [each.token_bytes(dtype if backend.casts_weights else model.dtype, dtype) for each in fused]
    return ActivationBudget.of(gib, backend.world.device, layers, _reserve(model, plan, backend, options))


def _unfused_budget(
    model: PreTrainedModel, plan: ExecutionPlan, backend: Backend, options: ModelOptions
) -> UnfusedBudget | None:
    """Returns None if layers that run the model's own code must always be recomputed, or never are."""
    traits, device = backend.traits, backend.world.device
    is_automatic = budget_gib(options, is_predictable=not plan.head.why_unfused) is None
    if not (is_automatic and traits.allows_recomputing_alone and can_measure(device) and decoder_layers(model)):
        return None
    tower = qwen_tower(model) if plan.is_all_fused else None
    return UnfusedBudget(model, traits, device, _reserve(model, plan, backend, options), tower)


def _reserve(model: PreTrainedModel, plan: ExecutionPlan, backend: Backend, options: ModelOptions) -> Reserve:
    head, layers = plan.head.layer(model).weight, decoder_layers(model)
    hidden_size = getattr(model.config.get_text_config(), "hidden_size", head.shape[-1])
    buffers = backend.traits.buffer_bytes(hidden_size, layers, sum(each.numel() for each in model.parameters()))
    unpacked = max(packed.most_unpacked(packed.packed_shapes(layer)) for layer in layers)
    return Reserve.of(
        options.head_memory_gib,
        vocab=len(head),
        head=head.numel(),
        largest_layer=largest_layer(layers),
        trains_head=any(weight.requires_grad for weight in plan.head.layer(model).parameters()),
        buffer_bytes=buffers + unpacked * (backend.compute_dtype or model.dtype).itemsize,
    )


def _layer_graphs(
    fused: list[FusedLayer], model: nn.Module, plan: ExecutionPlan, budget: ActivationBudget | None, backend: Backend
) -> LayerGraphs | None:
    """Graphs need weights that stay in place, our attention kernel, and the memory to keep all activations."""
    if not budget or not allows_graphs(backend.traits, budget.gib):
        return None
    layers, dtype = decoder_layers(model), backend.compute_dtype or next(model.parameters()).dtype
    if plan.fused_layers < len(layers) or not all(layer.can_be_graphed for layer in fused):
        return None
    if not all(Triton in each.kernels for each in plan.attention.values()) or not Pool.is_possible():
        return None
    matrices = [weight for layer in fused for part in layer.parts for weight in part.matrices()]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return LayerGraphs(
        budget,
        largest_layer=largest_layer(layers),
        cast_bytes=sum(weight.numel() * dtype.itemsize for weight in matrices if weight.dtype != dtype),
        gradient_bytes=sum(weight.nbytes for weight in trained) + backend.traits.update_bytes(trained),
    )


def _wrap(
    root: nn.Module, layers: list[nn.Module], spec: LoadSpec, backend: Backend, options: ModelOptions
) -> nn.Module:
    if spec.is_trained:
        backend.unify_dtypes(root)
    checksums = LoadedWeights(root, backend)
    if spec.is_synced:
        backend.keep_masters_of(root, options.spiller().hold)
    wrapper = (backend.wrap_policy if spec.is_trained else backend.wrap_frozen)(root, layers)
    checksums.check_held_by(wrapper)
    return wrapper
