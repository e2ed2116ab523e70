"""Scores a batch with a model: the one path of policy and reference, in training and evaluation, on every backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref.data.layout import Layout
from dist_pref.kernels.autograd import score_tokens
from dist_pref.kernels.records import HeadOptions, TokenScores
from dist_pref.models.head import HeadShape, backbone_of
from dist_pref.models.sharing import scored_hidden_states
from dist_pref.models.slicing import Slice
from dist_pref.parallel.redirect import redirect_forward, replaced_forward


@dataclass(frozen=True, kw_only=True)
class Scorer:
    wrapper: nn.Module  # what the backend made of the model
    model: PreTrainedModel
    layout: Layout
    head_shape: HeadShape
    head_memory_gib: float
    # Turns a policy into the reference that shares its weights.
    switch: Callable[[], AbstractContextManager[Any]] = nullcontext

    def __call__(self, batch: Slice, *, statistics: bool = False, collision: bool = False) -> TokenScores:
        """Scores shaped [2, pairs, longest answer]."""
        options = HeadOptions(
            scale=self.head_shape.scale,
            softcap=self.head_shape.softcap,
            memory_gib=self.head_memory_gib,
            statistics=statistics,
            collision=collision,
        )
        head, backbone = self.model.get_output_embeddings(), backbone_of(self.model)

        # The wrapper and the head are called, not read, so their hooks gather the weights and reduce the gradients.
        def fused_head(hidden: Tensor) -> TokenScores:
            return score_tokens(hidden, head.weight, head.bias, batch.targets, options)

        def forward() -> TokenScores:
            return head(scored_hidden_states(backbone, batch))

        with self.switch(), replaced_forward(head, fused_head):
            scores = redirect_forward(self.wrapper, forward)
        return scores.map(batch.by_answer)
