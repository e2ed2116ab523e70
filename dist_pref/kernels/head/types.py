"""What goes into and comes out of the head, on every device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from dist_pref.kernels.choices import UNPLANNED, KernelChoices

# float16 is subnormal below 6e-5, where most probabilities lie, so float16 logit gradients are scaled up by this.
FLOAT16_SCALE = 2.0**14
# A frozen head uses each chunk of its logit gradients at once, so a chunk need only suffice for an efficient matmul.
_FROZEN_GIB = 0.75


def logit_grads_gib(memory_gib: float, *, is_trained: bool) -> float:
    """Returns the most that a head's logit gradients take at once, if it is allowed `memory_gib`."""
    return memory_gib if is_trained else min(memory_gib, _FROZEN_GIB)


@dataclass(frozen=True, kw_only=True)
class HeadOptions:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap), and what to report beside log-probs."""

    scale: float = 1.0
    softcap: float | None = None
    memory_gib: float = 2.5
    statistics: bool = False
    collision: bool = False
    choices: KernelChoices = UNPLANNED


class TokenScores(NamedTuple):
    """One float32 value per token. Only `logps` has a gradient."""

    logps: Tensor
    # With `statistics`:
    entropy: Tensor | None = None
    mean_logit: Tensor | None = None
    is_top1: Tensor | None = None
    # With `collision`: log sum(p^2), which WPO needs.
    log_collision: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "TokenScores":
        return TokenScores(function(self.logps), *(None if field is None else function(field) for field in self[1:]))


class LogitGrads(NamedTuple):
    """d logp / d (hidden @ weight.T + bias) = factor[:, None] * values.

    The factor saves a second pass over `values` to normalise them: the matmuls scale their small operand instead.
    """

    values: Tensor  # [tokens, vocab], rows 16-byte aligned
    factor: Tensor  # [tokens], float32

    def rows(self, start: int, stop: int) -> "LogitGrads":
        return LogitGrads(self.values[start:stop], self.factor[start:stop])
