"""Measures how well a run uses its GPUs: their arithmetic, as MFU, and their memory.

MFU is the model FLOPs utilisation of Chowdhery et al. 2022, arXiv:2204.02311.
"""

import logging

import torch

from dist_pref.common.gpus import peak_flops
from dist_pref.data.batch.shapes import attended_keys
from dist_pref.data.lengths import Lengths
from dist_pref.models.sizes import Sizes
from dist_pref.parallel.experts import blocks_of_separate_experts
from dist_pref.training.loader import StepData
from dist_pref.training.setup.models import Models

logger = logging.getLogger(__name__)


class Meter:
    """No checkpoint stores these measurements, since a resumed run may have other GPUs."""

    def __init__(self, models: Models) -> None:
        world = models.policy.backend.world
        self._reference, self._device = models.reference, world.device
        self._peak_flops = world.size * _peak_flops_of(world.device)
        self._sizes = _countable_sizes(models) if self._peak_flops else None
        # These two cover the steps since the last summary.
        self._flops = self._seconds = 0.0
        self.peak_bytes = 0  # of the fullest GPU, when the ranks last met

    def flops_of(self, step: StepData) -> float:
        """Returns the FLOPs that the models need for a step that is about to begin, or 0 if they are not counted."""
        if not self._sizes:
            return 0
        (policy, reference), flops = self._sizes, 0.0
        for part in step.batched.parts:
            lengths = part.data.lengths[step.indices]
            flops += _flops(policy, lengths, trains=part.data is step.batched.data)
            if self._reference and self._reference.runs_on(part.data):
                flops += _flops(reference, lengths, trains=False)
        return flops

    def add_step(self, flops: float, seconds: float) -> None:
        self._flops += flops
        self._seconds += seconds

    def own_peak_bytes(self) -> int:
        """Returns the most memory that tensors have taken on this rank's GPU, or 0 on the CPU."""
        if self._device.type != "cuda":
            return 0
        # `max_memory_allocated` gives the same, but first flattens and sorts all the statistics.
        return torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]["peak"]

    def take_summary(self) -> dict[str, float]:
        """Returns the metrics that are known. It then forgets the steps since the last call."""
        summary = {"mfu": self._flops / (self._seconds * self._peak_flops)} if self._flops else {}
        if peak_bytes := max(self.peak_bytes, self.own_peak_bytes()):
            summary["peak_memory_gib"] = peak_bytes / 2**30
        self._flops = self._seconds = 0.0
        return summary


def _peak_flops_of(device: torch.device) -> float:
    return peak_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" else 0


def _countable_sizes(models: Models) -> tuple[Sizes, Sizes] | None:
    """Returns the sizes of policy and reference, or None unless each token passes through all of their layers."""
    inputs, planning = models.inputs, models.planning
    for source in (inputs.policy, inputs.reference):
        if source.config.is_encoder_decoder or (source.with_vision and source.keeps_towers):
            return None
    try:
        policy = planning.policy_sizes
        both = policy, policy if inputs.reference is inputs.policy else planning.reference_sizes
    except Exception as error:  # a model's own code may raise anything, and no run should end for lack of a metric
        logger.info("The log has no MFU, since the model's FLOPs cannot be counted: %r", error)
        return None
    has_separate_experts = any(blocks_of_separate_experts(layer) for sizes in both for layer in sizes.layers)
    return both if all(sizes.active for sizes in both) and not has_separate_experts else None


def _flops(sizes: Sizes, lengths: Lengths, *, trains: bool) -> float:
    """Counts each prompt once, and neither padding nor recomputation."""
    matmuls = sizes.active * float(lengths.tokens.sum()) + sizes.head * float(lengths.answer_tokens.sum())
    attention = 2 * sizes.attention_width * float(attended_keys(lengths, sizes.windows, "shared_prompt").sum())
    if trains:  # backward has a matmul for the gradient of each factor, and frozen weights get no gradient
        matmuls, attention = (2 if sizes.is_lora else 3) * matmuls, 3 * attention
    return 2 * (matmuls + attention)
