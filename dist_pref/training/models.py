"""Loads a run's policy and reference, checks them, and chooses their layout."""

import logging
from dataclasses import dataclass

from transformers import PreTrainedModel

from dist_pref.backends.single import Single
from dist_pref.data.layout import Layout
from dist_pref.errors import UsageError
from dist_pref.kernels.autograd import kernels_for
from dist_pref.models.attention import IMPLEMENTATION
from dist_pref.models.head import find_head_shape
from dist_pref.models.loading import ModelSource
from dist_pref.models.scoring import Scorer
from dist_pref.models.sharing import why_no_sharing
from dist_pref.training.config import Config
from dist_pref.training.inputs import Inputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    policy: Scorer
    reference: Scorer | None
    layout: Layout


def load_models(config: Config, inputs: Inputs, backend: Single) -> Models:
    def load(source: ModelSource) -> Scorer:
        model = source.load(backend.device)
        return Scorer(model, find_head_shape(model, inputs.vocab_size), config.head_memory_gib)

    policy, reference = load(inputs.policy), None
    if config.needs_reference:
        reference = load(inputs.reference)
        reference.model.requires_grad_(False)
    logger.info("Reference: %s.", f"a frozen copy of {inputs.reference.name}" if reference else "none")
    shape = policy.head_shape
    logger.info(
        "Head: fused, in %s; scale %.6g, soft cap %s.", kernels_for(backend.device).NAME, shape.scale, shape.softcap
    )
    if getattr(inputs.policy.config.get_text_config(), "router_aux_loss_coef", 0):
        logger.warning("The experts' balancing loss (router_aux_loss_coef) is not part of the objective.")
    models = [scorer.model for scorer in (policy, reference) if scorer]
    return Models(policy, reference, _choose_layout(models, config, inputs.vocab_size))


def _choose_layout(models: list[PreTrainedModel], config: Config, vocab_size: int) -> Layout:
    if config.layout == "padded":
        logger.info("Layout: padded, as the config asks.")
        return "padded"
    for model in models:
        if reason := why_no_sharing(model, vocab_size):
            reason = f"{type(model).__name__} cannot share prompts: {reason}"
            if config.layout == "shared_prompt":
                raise UsageError(f"{reason}. Set layout: padded.")
            logger.warning("Layout: padded. %s.", reason)
            return "padded"
    for model in models:
        model.set_attn_implementation(IMPLEMENTATION)
    logger.info("Layout: shared_prompt (no padding, each prompt once); it matches the model's own forward.")
    return "shared_prompt"
