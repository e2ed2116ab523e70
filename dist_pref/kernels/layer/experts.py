"""A mixture of experts as grouped matmuls. The tokens are sorted by expert on the device, so the CPU never waits."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dist_pref.kernels.layer.elementwise import expert_kernels
from dist_pref.kernels.layer.linear import ALIGNMENT, RANK_STEP, PackedWeight, Projection
from dist_pref.kernels.layer.ops import Differentiated, Op, Tape
from dist_pref.kernels.layer.torch_impl import ExpertGate
from dist_pref.kernels.trials import Draw, Trial

# A name in `Tape.outputs`.
ROUTER_LOGITS = "router_logits"


class TopK(NamedTuple):
    """Each token goes to the experts with its `k` best scores, and weighs them by those scores.

    The scores are the softmax of the router's logits. With a `bias` they are the logits' sigmoids, as in DeepSeek-V3.
    """

    k: int
    normalises: bool  # whether a token's k weights are divided by their sum
    scales: Tensor | None = None  # [experts]: a factor for each expert's weight
    factor: float = 1.0  # of all weights
    bias: Tensor | None = None  # [experts]: added to the scores that choose the experts, but not to the weights
    # The experts form this many equal groups, and a token chooses only within its best few groups.
    groups: int = 1
    best_groups: int = 1

    def choose(self, logits: Tensor) -> Tensor:
        """Returns each token's experts, as [tokens, k]."""
        scores = logits if self.bias is None else logits.float().sigmoid() + self.bias  # a softmax keeps the order
        if self.best_groups < self.groups:
            grouped = scores.unflatten(1, (self.groups, -1))
            of_groups = grouped.amax(2) if self.bias is None else grouped.topk(2).values.sum(2)
            barred = torch.full_like(of_groups, -torch.inf).scatter_(1, of_groups.topk(self.best_groups).indices, 0)
            scores = (grouped + barred[..., None]).flatten(1)
        return scores.topk(self.k).indices

    def weigh(self, chosen: Tensor, logits: Tensor, scales: Tensor | None) -> Tensor:
        """Returns the weights of the `chosen` experts. `scales` is an argument so that it can have a gradient."""
        logits = logits.float()
        if self.bias is None:
            weights = logits.gather(1, chosen).softmax(1) if self.normalises else logits.softmax(1).gather(1, chosen)
        else:
            weights = logits.gather(1, chosen).sigmoid()
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if self.normalises else weights
        weights = weights if self.factor == 1 else weights * self.factor
        return weights if scales is None else weights * scales.float().expand_as(logits).gather(1, chosen)


class _Routes(NamedTuple):
    """A route is one token paired with one of its experts. Routes are sorted by expert."""

    chosen: Tensor  # [tokens, k]: each token's experts
    places: Tensor  # [tokens, k]: the indices of each token's routes
    order: Tensor  # [routes]: each route's index in the flattened `chosen`
    experts: Tensor
    ends: Tensor  # [experts]: where each expert's routes end

    @classmethod
    def of(cls, logits: Tensor, top_k: TopK) -> "_Routes":
        chosen = top_k.choose(logits)
        experts, order = chosen.flatten().int().sort(stable=True)
        index = torch.arange(max(len(order), logits.shape[1]), device=logits.device)
        ends = torch.searchsorted(experts, index[: logits.shape[1]].int(), right=True, out_int32=True)
        places = torch.empty_like(order).scatter_(0, order, index).view(chosen.shape)
        return cls(chosen, places, order, experts, ends)


class Experts(Op):
    """Maps [rows, the router's logits] to the weighted sum of down(gate(up(rows))) over each token's experts.

    The projections' tensors have a first axis of experts. If `is_transposed`, a weight is [experts, inputs, outputs].
    """

    def __init__(
        self, tape: Tape, top_k: TopK, up: Projection, gate: ExpertGate, down: Projection, *, is_transposed: bool
    ) -> None:
        self._linear = partial(_GroupedLinear, tape, is_transposed)
        self._tape, self._top_k, self._up, self._gate, self._down = tape, top_k, up, gate, down
        self._kernels = expert_kernels(up.weight.device, tape.dtype, tape.choices)
        tape.watch([top_k.scales, *up[:4], *down[:4]])

    def forward(self, rows: Sequence[Tensor]) -> Tensor:
        routes, weights, activated = self.recompute(rows)
        output = self._kernels.sum_by_token(self._linear(self._down, routes)(activated), routes.places)
        if (bias := self._down.bias) is not None:
            output.addmm_(self._by_expert(routes, weights), bias.to(output.dtype))
        return output

    def recompute(self, rows: Sequence[Tensor]) -> Any:
        tape, (states, logits) = self._tape, rows
        tape.outputs[ROUTER_LOGITS], routes = logits, _Routes.of(logits, self._top_k)
        weights = self._weighing(routes).forward(logits)
        both = self._linear(self._up, routes)(self._by_route(states, routes))
        # The routing weights are applied before the second matmul, so that backward does not need its output.
        gate_inputs = both, weights.flatten()[routes.order], self._up.bias, routes.experts, self._gate
        activated = self._kernels.expert_gate(*gate_inputs)
        tape.keep((routes, states, weights, gate_inputs, activated))
        return routes, weights, activated

    def backward(self, upstream: Tensor) -> list[Tensor]:
        tape, up, down = self._tape, self._up, self._down
        routes, states, weights, gate_inputs, activated = tape.kept.pop()
        activated = self._linear(down, routes).backward(activated, self._by_route(upstream, routes))
        both, weights_grad = self._kernels.expert_gate_backward(*gate_inputs, activated)
        del gate_inputs, activated
        weights_grad = weights_grad[routes.places]
        if down.bias is not None:
            weights_grad += (upstream @ down.bias.to(upstream.dtype).T).gather(1, routes.chosen)
        if tape.wants(down.bias):
            tape.add_gradients([down.bias], [self._by_expert(routes, weights).T @ upstream])
        if tape.wants(up.bias):
            is_own = routes.experts == torch.arange(len(routes.ends), device=both.device)[:, None]
            tape.add_gradients([up.bias], [is_own.to(both.dtype) @ both])
        # Only the gradients of the weights read the states, so frozen experts need not gather them again.
        is_trained = tape.wants(up.weight) or up.lora_a is not None
        gathered = self._by_route(states, routes) if is_trained else states[:0]
        by_route = self._linear(up, routes).backward(gathered, both)
        del gathered
        logits_grad = self._weighing(routes).backward(weights_grad) + tape.output_grads[ROUTER_LOGITS]
        return [self._kernels.sum_by_token(by_route, routes.places), logits_grad]

    def _by_route(self, by_token: Tensor, routes: _Routes) -> Tensor:
        return self._kernels.copy_to_routes(by_token.contiguous(), routes.places)

    def _weighing(self, routes: _Routes) -> Op:
        return Differentiated(self._tape, partial(self._top_k.weigh, routes.chosen), [self._top_k.scales])

    def _by_expert(self, routes: _Routes, weights: Tensor) -> Tensor:
        dense = weights.new_zeros(len(weights), len(routes.ends))
        return dense.scatter_(1, routes.chosen, weights).to(self._tape.dtype)


class _GroupedLinear:
    """A projection without its bias, on rows that are sorted by expert."""

    def __init__(self, tape: Tape, is_transposed: bool, projection: Projection, routes: _Routes) -> None:
        weight, _, lora_a, lora_b, scale, *_ = self._given = projection
        self._tape, self._is_transposed = tape, is_transposed
        if type(weight) is PackedWeight:  # an instance serves one matmul, so the unpacked stack is freed after it
            weight = weight.unpack(tape.dtype)
        self._weight = (weight.mT if is_transposed else weight).to(tape.dtype)
        is_grouped = tape.choices.allows(why_no_grouped_matmul, weight.device, tape.dtype)
        self._matmul = partial(_matmul, is_grouped, routes.ends)
        if self._weight.data_ptr() % ALIGNMENT:  # as in ZeRO's flat buffer
            self._weight = self._weight.clone()
        self._factors = []
        if lora_a is not None and lora_b is not None:
            missing = -lora_a.shape[1] % RANK_STEP
            padded = functional.pad(lora_a * scale, (0, 0, 0, missing)), functional.pad(lora_b, (0, missing))
            self._factors = [factor.to(tape.dtype).contiguous() for factor in padded]

    def __call__(self, rows: Tensor) -> Tensor:
        output = self._matmul(rows, self._weight.mT)
        if self._factors:
            output += self._matmul(self._matmul(rows, self._factors[0].mT), self._factors[1].mT)
        return output

    def backward(self, rows: Tensor, upstream: Tensor) -> Tensor:
        tape, matmul, given = self._tape, self._matmul, self._given
        gradient = matmul(upstream, self._weight)
        if tape.wants(given.weight):
            tape.add_gradients(
                given[:1], [matmul(rows.T, upstream) if self._is_transposed else matmul(upstream.T, rows)]
            )
        if given.lora_a is not None:
            (lora_a, lora_b), rank = self._factors, given.lora_a.shape[1]
            hidden, hidden_grad = matmul(rows, lora_a.mT), matmul(upstream, lora_b)
            gradient += matmul(hidden_grad, lora_a)
            factor_grads = matmul(hidden_grad.T, rows)[:, :rank] * given.scale, matmul(upstream.T, hidden)[..., :rank]
            tape.add_gradients(given[2:4], factor_grads)
        return gradient


def _matmul(is_grouped: bool, ends: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """[routes, k] @ [experts, k, n] gives [routes, n], and [m, routes] @ [routes, n] gives [experts, m, n]."""
    if is_grouped:
        return functional.grouped_mm(left, right, offs=ends)
    cuts = ends[:-1].tolist()
    if right.ndim == 3:
        return torch.cat(list(map(torch.mm, left.tensor_split(cuts), right)))
    return torch.stack(list(map(torch.mm, left.tensor_split(cuts, 1), right.tensor_split(cuts))))


def why_no_grouped_matmul(device: torch.device, dtype: torch.dtype) -> str | None:
    return _TRIAL.fault(device, dtype)


def _trial_results(is_fast: bool, draw: Draw) -> list[Tensor]:
    """The groups have odd sizes, and one is empty. The narrow matrices stand for LoRA's factors."""
    matmul = partial(_matmul, is_fast, torch.tensor([3, 3, 150, 151], dtype=torch.int32, device=draw.device))
    results = []
    for inputs, outputs in ((64, 64), (64, RANK_STEP), (RANK_STEP, 64)):
        rows, upstream, weight = draw(151, inputs), draw(151, outputs), draw(4, outputs, inputs)
        torch.full_like(weight, torch.nan)  # the next result reuses this memory, so anything unwritten is NaN
        results += [matmul(upstream.T, rows), matmul(rows, weight.mT), matmul(upstream, weight)]
    return results


_TRIAL = Trial("torch's grouped matmul", _trial_results)
