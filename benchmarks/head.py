"""The head alone, beside TRL's: the policy's forward and backward plus the reference's forward, in bf16.

python -m benchmarks.head
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from trl.kernels import ChunkedLogProbFunction

from benchmarks.common import describe_machine, milliseconds
from dist_pref.kernels.head.autograd import score_tokens
from dist_pref.kernels.head.types import HeadOptions

# (hidden states of the scored tokens, weight, targets, soft cap) to log-probs
Head = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]


class Case(NamedTuple):
    width: int
    vocab: int
    padded_length: int
    pairs: list[tuple[int, int, int]]  # tokens in the prompt, the chosen and the rejected answer
    softcap: float | None = None


CASES = {
    "llama": Case(4096, 128256, 2048, [(402, 1646, 1279), (608, 777, 1439), (602, 509, 1001), (424, 436, 1465)]),
    "qwen": Case(896, 151936, 1024, [
        (201, 823, 639), (304, 388, 719), (301, 254, 500), (212, 218, 732),
        (287, 240, 596), (184, 771, 492), (237, 267, 343), (366, 534, 302),
    ]),
    "gemma": Case(3584, 256000, 16384, [(1638, 14746, 14746)], softcap=30.0),
}  # fmt: skip
LENGTHS = (16 * 1024, 160 * 1024)


class Inputs(NamedTuple):
    hidden: Tensor  # [2 * pairs, padded length, width]
    weight: Tensor
    ref_hidden: Tensor
    ref_weight: Tensor
    targets: Tensor
    softcap: float | None


def make_inputs(case: Case, frozen: bool) -> Inputs:
    torch.manual_seed(0)
    with torch.device("cuda"):
        prompts, chosen, rejected = torch.tensor(case.pairs).T
        position = torch.arange(case.padded_length) - prompts.repeat(2)[:, None]
        is_answer = (position >= 0) & (position < torch.cat([chosen, rejected])[:, None])
        targets = torch.randint(case.vocab, is_answer.shape).masked_fill(~is_answer, -100)
        hidden = torch.randn(*targets.shape, case.width).bfloat16()
        weight = torch.randn(case.vocab, case.width).mul(2 / case.width**0.5).bfloat16()
    reference = hidden + 0.02 * torch.randn_like(hidden), weight.clone()
    return Inputs(hidden.requires_grad_(), weight.requires_grad_(not frozen), *reference, targets, case.softcap)


def ours(memory_gib: float = 2.5) -> Head:
    """As training calls it: the policy's pass also takes entropy, mean logit and top-1 hits."""

    def head(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None) -> Tensor:
        options = HeadOptions(softcap=softcap, memory_gib=memory_gib, statistics=hidden.requires_grad)
        return score_tokens(hidden, weight, None, targets, options).logps

    return head


def trl(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None) -> Tensor:
    outputs = ("log_probs", "entropy", "mean_logits", "is_top1") if hidden.requires_grad else ("log_probs",)
    return ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32768, softcap, 1.0, outputs)[0]


def full_logits(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None) -> Tensor:
    """The oracle when given float32, a thousand tokens at a time."""

    def piece(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = (hidden @ weight.T).float()
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        return -functional.cross_entropy(logits, targets, reduction="none")

    pieces = zip(hidden.split(1024), targets.split(1024), strict=True)
    return torch.cat([checkpoint(piece, *arguments, use_reentrant=False) for arguments in pieces])


def dpo_gradients(head: Head, inputs: Inputs) -> tuple[Tensor, ...]:
    scored = (inputs.targets != -100).nonzero(as_tuple=True)

    def sequence_logps(hidden: Tensor, weight: Tensor) -> Tensor:
        logps = head(hidden[scored], weight, inputs.targets[scored], inputs.softcap)
        return logps.new_zeros(inputs.targets.shape).index_put(scored, logps).sum(1)

    with torch.no_grad():
        reference = sequence_logps(inputs.ref_hidden, inputs.ref_weight)
    chosen, rejected = (sequence_logps(inputs.hidden, inputs.weight) - reference).chunk(2)
    loss = -functional.logsigmoid(0.1 * (chosen - rejected)).mean()
    return torch.autograd.grad(loss, [leaf for leaf in inputs[:2] if leaf.requires_grad])


@torch.no_grad()
def bare_products(inputs: Inputs) -> tuple[Tensor, ...]:
    """The floor: the matmuls that no exact method avoids."""
    scored = inputs.targets != -100
    for hidden, ref_hidden in zip(
        *(states[scored].chunk(-(-int(scored.sum()) // 8192)) for states in (inputs.hidden, inputs.ref_hidden)),
        strict=True,
    ):
        torch.mm(ref_hidden, inputs.ref_weight.T)
        logits = hidden @ inputs.weight.T
        torch.mm(logits, inputs.weight)
        if inputs.weight.requires_grad:
            torch.mm(logits.T, hidden)
    return ()


def relative_errors(got: tuple[Tensor, ...], want: tuple[Tensor, ...]) -> str:
    pairs = zip(got, want, strict=False)
    return " / ".join(f"{(one.float() - other).norm() / other.norm():.1e}" for one, other in pairs)


def with_peak_gib(run: Callable[[], tuple[Tensor, ...]]) -> tuple[tuple[Tensor, ...], float]:
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    return run(), (torch.cuda.max_memory_allocated() - held) / 2**30


def measure(name: str, frozen: bool, rounds: int) -> None:
    inputs = make_inputs(CASES[name], frozen)
    in_float32 = (tensor.detach().float().requires_grad_(tensor.requires_grad) for tensor in inputs[:4])
    want = dpo_gradients(full_logits, Inputs(*in_float32, *inputs[4:]))
    ways = {
        "TRL": lambda: dpo_gradients(trl, inputs),
        "dist_pref": lambda: dpo_gradients(ours(), inputs),
        "floor": lambda: bare_products(inputs),
    }
    if name == "gemma" and not frozen:
        ways["dist_pref, 16 GiB"] = lambda: dpo_gradients(ours(16), inputs)

    notes = {}
    for way, run in ways.items():
        gradients, peak = with_peak_gib(run)
        notes[way] = f"{peak:.2f} | {relative_errors(gradients, want)}"
        del gradients
    # In turns, so that all meet the same clock speeds.
    times = zip(*([milliseconds(run) for run in ways.values()] for _ in range(rounds)), strict=True)
    medians = dict(zip(ways, map(statistics.median, times), strict=True))
    for way, median in medians.items():
        ratios = f"{median / medians['floor']:.2f} | {medians['TRL'] / median:.2f}"
        print(f"| {name}{', frozen' * frozen} | {way} | {median:.1f} | {ratios} | {notes[way]} |", flush=True)


def logp_gradients(inputs: Inputs) -> tuple[Tensor, ...]:
    """Every token is scored, so the hidden states need no copy."""
    logps = ours()(inputs.hidden.flatten(0, 1), inputs.weight, inputs.targets.flatten(), inputs.softcap)
    return torch.autograd.grad(logps.sum(), [leaf for leaf in inputs[:2] if leaf.requires_grad])


def measure_memory(name: str, frozen: bool) -> None:
    cells = []
    for tokens in LENGTHS:
        half = tokens // 2
        inputs = make_inputs(CASES[name]._replace(padded_length=half, pairs=[(0, half, half)]), frozen)
        gradients, peak = with_peak_gib(partial(logp_gradients, inputs))
        cells.append(f"{peak - sum(gradient.nbytes for gradient in gradients) / 2**30:.2f}")
        del inputs, gradients
    print(f"| {name}{', frozen' * frozen} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(describe_machine())
    cases = [(name, frozen) for name in arguments.cases for frozen in (False, True)]
    print("| Case | Head | ms | Over the floor | Speed over TRL | GiB above inputs | Error of dH / dW |")
    print("|---|---|--:|--:|--:|--:|---|")
    for case in cases:
        measure(*case, arguments.rounds)
    print("\nGiB above the inputs and their gradients")
    print(f"| Case | {' | '.join(f'{tokens} tokens' for tokens in LENGTHS)} |\n|---|{'--:|' * len(LENGTHS)}")
    for case in cases:
        measure_memory(*case)


if __name__ == "__main__":
    main()
