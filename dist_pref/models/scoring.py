"""Scores a batch with a model: the one path of policy and reference, in training and evaluation, on every backend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from dist_pref.kernels.records import HeadOptions, TokenScores
from dist_pref.kernels.unfused import score_logits
from dist_pref.models.attention import sharing_attention
from dist_pref.models.changes import FallbackGuard
from dist_pref.models.experts import Routing, recording_routers, sum_routing
from dist_pref.models.forward import head_input, run_model
from dist_pref.models.head import HeadShape, fused_scores
from dist_pref.models.rotary import rope_by_row
from dist_pref.models.slicing import Slice
from dist_pref.models.traits import Traits
from dist_pref.parallel.redirect import redirect_forward


class Scored(NamedTuple):
    tokens: TokenScores  # [2, pairs, longest answer]
    routing: Routing | None


def score(
    model: PreTrainedModel, traits: Traits, batch: Slice, options: HeadOptions, top_k: int | None = None
) -> Scored:
    """To be called within the forward of the model's wrapper. With `top_k`, also sum up the experts' routing."""
    asked: dict[str, Any] = {"output_router_logits": True} if top_k else {}
    with ExitStack() as stack:
        stack.enter_context(arranged_for(batch, model, traits))
        router_logits = stack.enter_context(recording_routers(model)) if top_k else []
        if isinstance(traits.head, HeadShape):
            hidden = batch.predictors(head_input(model, batch, only_predictors=True, **asked))
            scores = fused_scores(model.get_output_embeddings(), hidden, batch.targets, traits.head, options)
        else:
            logits = batch.predictors(run_model(model, batch, only_predictors=True, **asked).logits)
            scores = score_logits(logits, batch.targets, options)
    routing = sum_routing(router_logits, batch, top_k) if top_k and router_logits else None
    return Scored(scores.map(batch.by_answer), routing)


@contextmanager
def arranged_for(batch: Slice, model: PreTrainedModel, traits: Traits) -> Iterator[None]:
    with ExitStack() as stack:
        lengths = None
        if batch.whole.segments:
            stack.enter_context(sharing_attention(model))
        else:
            copies = batch.whole.copies
            lengths = (copies.shape[1] - copies[:, ::-1].argmax(1)).tolist()
        if limit := traits.longest_with_fixed_rope:
            stack.enter_context(rope_by_row(model, lengths, limit))
        yield


@dataclass(frozen=True, kw_only=True)
class Scorer:
    wrapper: nn.Module  # what the backend made of the model
    model: PreTrainedModel
    traits: Traits
    head_memory_gib: float
    guard: FallbackGuard
    # Turns a policy into the reference that shares its weights.
    switch: Callable[[], AbstractContextManager[Any]] = nullcontext

    def __call__(
        self, batch: Slice, *, statistics: bool = False, collision: bool = False, routing: bool = False
    ) -> Scored:
        options = HeadOptions(memory_gib=self.head_memory_gib, statistics=statistics, collision=collision)
        top_k = self.traits.top_k if routing else None
        with self.switch():
            return redirect_forward(self.wrapper, lambda: score(self.model, self.traits, batch, options, top_k))
