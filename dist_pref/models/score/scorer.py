"""Scores a batch with a model. Policy and reference take this one path, in training and evaluation, on any backend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from dist_pref.backends.base import Backend
from dist_pref.data.batch.device_batch import DeviceBatch, RankBatch
from dist_pref.kernels.attention.sdpa import WORTH_PLANNING, sdpa_without_cudnn
from dist_pref.kernels.head.types import HeadOptions, TokenScores
from dist_pref.models.fuse.budget import ActivationBudget
from dist_pref.models.fuse.graphs import LayerGraphs, Replay
from dist_pref.models.fuse.guard import FallbackGuard
from dist_pref.models.plan import ExecutionPlan
from dist_pref.models.score.attention import running_packed
from dist_pref.models.score.dynamic_rope import rope_by_row
from dist_pref.models.score.moe import Routing, recording_routers, sum_routing
from dist_pref.models.score.row import Keeps, PackedRow
from dist_pref.models.unfused_budget import UnfusedBudget
from dist_pref.parallel.wrappers import redirect_forward
from dist_pref.private import tree_map_only


class Scored(NamedTuple):
    tokens: TokenScores  # [answers, longest answer], with zeros past each answer's end
    lengths: torch.Tensor  # [answers], in scored tokens; one example's answers, then the next's
    routing: Routing | None


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """A prepared model. Calling it scores a batch."""

    wrapper: nn.Module  # what the backend made of the model
    model: PreTrainedModel
    plan: ExecutionPlan
    backend: Backend
    head_memory_gib: float
    guard: FallbackGuard
    budget: ActivationBudget | None
    # Whether the model computes with fewer bits than its weights are stored in, so that its scores depend on rounding.
    is_rounded: bool
    unfused_budget: UnfusedBudget | None = None
    graphs: LayerGraphs | None = None  # policy and reference share them
    # A context that turns a policy with LoRA into the reference that shares its base weights.
    switch: Callable[[], Any] = nullcontext

    def __call__(
        self,
        batch: RankBatch,
        *,
        trains: bool,
        statistics: bool = False,
        collision: bool = False,
        routing: bool = False,
    ) -> Scored:
        """Scores this rank's examples, without dummies. Every rank calls this. With `trains`, scores have gradients."""
        inputs, real = batch.for_model(self.plan), batch.answers
        options = HeadOptions(
            memory_gib=self.head_memory_gib, statistics=statistics, collision=collision, choices=self.plan.kernels
        )
        top_k = self.plan.top_k if routing else None
        mode = id(self), self.model.training  # dropout makes the graphs of the two modes differ
        replay = self.graphs.replay_for(inputs, mode, trains=trains) if self.graphs else None
        keeps = self.budget.for_micro_batch(inputs.positions) if trains and self.budget else None
        keeping: AbstractContextManager[None] = nullcontext()
        # In a fallback, the backend has already spent the room that fused layers would leave.
        if trains and self.unfused_budget and not self.guard.falls_back:
            held = self.graphs.held_bytes if self.graphs else 0
            if self.budget and self.unfused_budget.is_for_tower:  # it gets only what the fused layers have no use for
                held += self.budget.layer_bytes(inputs.positions)
            keeping = self.unfused_budget.micro_batch(inputs.positions, held)
        with torch.set_grad_enabled(trains), self.backend.autocast(), self.switch(), keeping, self.choosing_sdpa(batch):
            tokens, lengths, sums = redirect_forward(
                self.wrapper, lambda: score(self.model, self.plan, inputs, options, top_k, keeps, replay)
            )
            return Scored(tokens.map(lambda scores: scores[:real]), lengths[:real], sums)

    def choosing_sdpa(self, batch: RankBatch) -> AbstractContextManager[None]:
        """Chooses the kernels of a padded batch's attention. Backward needs this context too, since it recomputes."""
        inputs = batch.for_model(self.plan)
        rows, width = inputs.inputs["input_ids"].shape
        return nullcontext() if inputs.attention or rows * width**2 > WORTH_PLANNING else sdpa_without_cudnn()


def score(
    model: PreTrainedModel,
    plan: ExecutionPlan,
    batch: DeviceBatch,
    options: HeadOptions,
    top_k: int | None = None,
    keeps: Callable[[PackedRow, int], Keeps] | None = None,
    replay: Replay | None = None,
) -> Scored:
    """Call this within the forward of the model's wrapper. With `top_k`, it also sums the experts' routing."""
    routers = plan.layers.routers if plan.layers and plan.top_k else ()
    asked: dict[str, Any] = {"output_router_logits": not routers} if top_k or routers else {}
    recording: AbstractContextManager[Any] = recording_routers(model, routers) if top_k else nullcontext()
    row_fields = {"needed_positions": batch.needed_positions, "keeps": keeps, "replay": replay}
    with recording as router_logits, arranged_for(batch, model, plan, router_logits=router_logits, **row_fields):
        scores = plan.head.score(model, batch, options, **asked)
    routing = sum_routing(router_logits, batch, top_k) if top_k and router_logits else None
    scored = Scored(scores.map(batch.by_answer), batch.lengths, routing)
    # FSDP2 hooks the outputs that have a gradient, and warns if one of them is a view.
    return tree_map_only(torch.Tensor, lambda each: each.clone() if each.requires_grad else each, scored)


@contextmanager
def arranged_for(batch: DeviceBatch, model: PreTrainedModel, plan: ExecutionPlan, **row_fields: Any) -> Iterator[None]:
    """Sets the model's attention and RoPE up for the batch's layout. `row_fields` go to its `PackedRow`."""
    with ExitStack() as stack:
        lengths = None
        if batch.attention:
            row = PackedRow(batch.attention, batch.sequence, batch.forks, plan.kernels, batch=batch, **row_fields)
            stack.enter_context(running_packed(model, row))
        else:
            lengths = (batch.host.copies.shape[1] - batch.host.copies[:, ::-1].argmax(1)).tolist()
        if limit := plan.longest_with_fixed_rope:
            stack.enter_context(rope_by_row(model, lengths, limit))
        yield
