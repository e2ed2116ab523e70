"""TRL's `DPOTrainer` with our head and layout. It keeps TRL's data, losses, logging and wrappers."""

import functools
import types
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dist_pref import private
from dist_pref.data.batch.layout import IGNORED
from dist_pref.errors import UsageError
from dist_pref.integrations.padded import PaddedScorer, model_within
from dist_pref.kernels.head.types import HeadOptions
from dist_pref.losses.pairing import as_sides
from dist_pref.parallel.experts import blocks_of_separate_experts
from dist_pref.parallel.wrappers import replaced_forward

try:
    import trl
    from trl.trainer.utils import FusedCausalLMOutput
except ImportError as error:
    raise ImportError("dist_pref.integrations.trl needs TRL; run: pip install 'trl>=1.20,<1.22'") from error

__all__ = ["DPOTrainer"]

_REFUSED = {
    "torch_compile": "the layout differs for every batch, and cannot be traced",
    "neftune_noise_alpha": "its noise is scaled by the padded length, and both answers would share the prompt's",
    "padding_free": "TRL would ignore it, and this trainer runs no padding anyway",
}


class DPOTrainer(trl.DPOTrainer):
    """Takes the arguments of `trl.DPOTrainer`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for config in (*args, *kwargs.values()):
            if isinstance(config, trl.DPOConfig):
                _check_config(config)
        # TRL calls `add_fused_lm_head` on policy and reference before it wraps them or precomputes. Ours replaces it.
        private.with_globals(trl.DPOTrainer.__init__, add_fused_lm_head=self._add_head)(self, *args, **kwargs)

    def _add_head(self, model: PreTrainedModel, outputs: Collection[str] = ()) -> None:
        model_within(self.model)
        if model.config.is_encoder_decoder:
            raise UsageError("TRL would give an encoder-decoder's encoder the answer too; use `dist-pref train`.")
        parallelism = self.accelerator.parallelism_config
        if parallelism and parallelism.non_data_parallel_size > 1:
            raise UsageError(
                "Tensor, context and sequence parallelism are not supported under TRL; "
                "use `dist-pref train` with sequence_parallel_size."
            )
        if self.is_deepspeed_enabled and blocks_of_separate_experts(model):
            raise UsageError(
                f"{type(model).__name__}'s experts would put DeepSpeed's ranks out of step; use `dist-pref train`."
            )
        options = HeadOptions(statistics="entropy" in outputs, collision="log_sum_sq_probs" in outputs)
        _replace_forward(model, options)


def _check_config(config: Any) -> None:
    for key, reason in _REFUSED.items():
        if getattr(config, key):
            raise UsageError(f"{key} is not supported: {reason}. Remove it from DPOConfig.")


def _replace_forward(model: PreTrainedModel, options: HeadOptions) -> None:
    # Kept on the model, not in the closure, so that a deep copy scores itself.
    model._dist_pref_forward = vars(model).get("_dist_pref_forward", model.forward)
    model._dist_pref_scorer = PaddedScorer(model)

    @functools.wraps(type(model).forward)  # `generate` checks its arguments against the signature
    def forward(self: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return self._dist_pref_forward(*args, **inputs)
        # accelerate wraps `forward` in an autocast that must not be entered twice.
        with replaced_forward(self, types.MethodType(type(self).forward, self)):
            return _fused_output(self._dist_pref_scorer, options, *args, **inputs)

    model.forward = types.MethodType(forward, model)


def _fused_output(
    scorer: PaddedScorer,
    options: HeadOptions,
    input_ids: Tensor,
    *,
    labels: Tensor,
    output_router_logits: bool = False,
    **inputs: Any,
) -> FusedCausalLMOutput:
    config = scorer.model.config.get_text_config()
    top_k = getattr(config, "num_experts_per_tok", None) if output_router_logits else None
    scores, _, routing = scorer(inputs | {"input_ids": input_ids}, labels, options, top_k)
    is_scored = labels[:, 1:] != IGNORED
    scores = scores.map(functools.partial(_by_position, is_scored))
    nll = -scores.logps.sum() / is_scored.sum().clamp(min=1)
    balancing = routing.balancing_losses()[0] if routing else nll.new_zeros(())
    return FusedCausalLMOutput(
        loss=nll + getattr(config, "router_aux_loss_coef", 0) * balancing,
        log_probs=scores.logps,
        entropy=scores.entropy,
        log_sum_sq_probs=scores.log_collision,
        mean_logits=scores.mean_logit,
        is_top1=None if scores.is_top1 is None else scores.is_top1.bool(),
        label_mask=is_scored,
        aux_loss=balancing,
    )


def _by_position(is_scored: Tensor, by_answer: Tensor) -> Tensor:
    """From [answers, longest answer] to the shape of `is_scored`, with zeros where nothing is scored."""
    chosen_first = as_sides(by_answer).flatten(0, 1)
    return torch.nn.functional.pad(chosen_first, (1, 0)).gather(1, is_scored.cumsum(1) * is_scored)
