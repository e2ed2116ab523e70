"""What the start-up probes have found a model to allow."""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from dist_pref.data.layout import Layout
from dist_pref.errors import UsageError
from dist_pref.kernels.autograd import kernels_for
from dist_pref.models.head import HeadShape

logger = logging.getLogger(__name__)

ASKED_FOR_PADDING = "the config asks for it"


@dataclass(frozen=True, kw_only=True)
class Traits:
    name: str
    head: HeadShape | str  # or why it cannot be fused
    is_encoder_decoder: bool
    why_no_sharing: str | None
    longest_with_fixed_rope: int | None
    top_k: int | None  # if the model has the usual balancing loss

    def why_padded(self, lengths: np.ndarray) -> str | None:
        """For pairs of these [pairs, 3] lengths."""
        limit = self.longest_with_fixed_rope
        if not self.why_no_sharing and limit and (lengths[:, 0] + lengths[:, 1:].max(1)).max(initial=0) > limit:
            return (
                f"its RoPE changes past {limit} tokens, so a longer pair's two sequences rotate the prompt differently"
            )
        return self.why_no_sharing

    def layout_for(self, lengths: np.ndarray) -> Layout:
        if self.is_encoder_decoder:
            return "encoder_decoder"
        return "padded" if self.why_padded(lengths) else "shared_prompt"

    def announce(self, device: torch.device, dtype: torch.dtype) -> None:
        if isinstance(self.head, HeadShape):
            logger.info("Head: fused, in %s; %s.", kernels_for(device, dtype).NAME, self.head.describe())
        if self.is_encoder_decoder:
            logger.info("Layout: padded; the encoder reads each prompt once.")
        elif self.why_no_sharing == ASKED_FOR_PADDING:
            logger.info("Layout: padded, as the config asks.")
        elif not self.why_no_sharing:
            logger.info("Layout: shared_prompt (no padding, each prompt once); it matches the model's own forward.")
        self.warn_of_slow_paths()

    def warn_of_slow_paths(self) -> None:
        if isinstance(self.head, str):
            logger.warning("Head: unfused, with full logits. %s cannot be fused: %s.", self.name, self.head)
        if self.why_no_sharing not in (None, ASKED_FOR_PADDING) and not self.is_encoder_decoder:
            logger.warning("Layout: padded. %s cannot share prompts: %s.", self.name, self.why_no_sharing)
        elif (limit := self.longest_with_fixed_rope) and not self.why_no_sharing:
            logger.warning(
                "%s changes its RoPE past %d tokens; batches with a longer sequence run padded.", self.name, limit
            )


def balancing_weight(model: PreTrainedModel, traits: Traits, asked: float | None) -> float:
    """The weight of the experts' balancing loss: `asked`, or else the model's own."""
    weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0) if asked is None else asked
    if weight and traits.top_k:
        logger.info("The experts' balancing loss counts %g times.", weight)
        return weight
    if asked:
        raise UsageError(f"{traits.name} reports no balancing loss of the usual form; remove router_aux_loss_coef.")
    if weight:
        logger.warning("%s reports no balancing loss of the usual form, so none is added.", traits.name)
    return 0.0
