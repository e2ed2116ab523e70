"""Scores a batch with a model: the one path of policy and reference, in training and evaluation."""

from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel

from dist_pref.data.layout import Batch
from dist_pref.kernels.autograd import score_tokens
from dist_pref.kernels.records import HeadOptions, TokenScores
from dist_pref.models.head import HeadShape, backbone_of
from dist_pref.models.sharing import scored_hidden_states
from dist_pref.parallel.redirect import replaced_forward


@dataclass(frozen=True)
class Scorer:
    model: PreTrainedModel
    head_shape: HeadShape
    head_memory_gib: float

    def __call__(self, batch: Batch, *, statistics: bool = False, collision: bool = False) -> TokenScores:
        """Scores shaped [2, pairs, longest answer]."""
        options = HeadOptions(
            scale=self.head_shape.scale,
            softcap=self.head_shape.softcap,
            memory_gib=self.head_memory_gib,
            statistics=statistics,
            collision=collision,
        )
        head = self.model.get_output_embeddings()

        def fused_head(hidden: Tensor) -> TokenScores:
            return score_tokens(hidden, head.weight, head.bias, batch.targets, options)

        # The head is called, not read, so that any hooks on it run.
        with replaced_forward(head, fused_head):
            scores = head(scored_hidden_states(backbone_of(self.model), batch))
        return scores.map(batch.by_answer)
