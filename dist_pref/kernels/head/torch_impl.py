"""The head in plain torch, for devices without Triton and for models whose head cannot be fused."""

import torch
from torch import Tensor

from dist_pref.kernels.head.types import HeadOptions, LogitGrads, TokenScores

_LOGITS_AT_ONCE = 2**24


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """Always float32, since a 16-bit matmul in torch would round the logits."""
    return torch.float32


def score(
    hidden: Tensor,  # [tokens, width]
    weight: Tensor,  # [vocab, width]
    bias: Tensor | None,  # [vocab], float32
    targets: Tensor,  # [tokens]
    options: HeadOptions,
    out: TokenScores,
    logit_grads: LogitGrads | None,
) -> None:
    """Fill `out`, and `logit_grads` if given."""
    step = max(1, _LOGITS_AT_ONCE // len(weight))
    for start in range(0, len(hidden), step):
        rows = slice(start, start + step)
        target = targets[rows, None]
        logits = torch.nn.functional.linear(hidden[rows], weight, bias).mul_(options.scale)
        if options.softcap:
            logits.div_(options.softcap).tanh_().mul_(options.softcap)
        logps = logits.log_softmax(1)
        out.logps[rows] = logps.gather(1, target)[:, 0]
        if logit_grads is None and not (options.statistics or options.collision):
            continue

        probs = logps.exp()
        if out.entropy is not None and out.mean_logit is not None and out.is_top1 is not None:
            out.entropy[rows] = -logps.clamp_(min=torch.finfo().min).mul_(probs).sum(1)
            out.mean_logit[rows] = logits.mean(1)
            out.is_top1[rows] = logits.argmax(1) == targets[rows]
        if out.log_collision is not None:
            out.log_collision[rows] = probs.square().sum(1).log()
        if logit_grads is not None:
            probs.scatter_(1, target, out.logps[rows, None].expm1())
            if options.softcap:
                probs.mul_(1 - logits.div_(options.softcap).square_())
            logit_grads.values[rows] = probs
            logit_grads.factor[rows] = -options.scale


def score_logits(logits: Tensor, targets: Tensor, options: HeadOptions) -> TokenScores:
    """For the unfused head. `logits` is [tokens, vocab], with any scale and soft cap already applied."""
    logps = logits.log_softmax(1, dtype=torch.float32)
    scores = TokenScores(logps.gather(1, targets[:, None])[:, 0])
    with torch.no_grad():
        if options.statistics:
            scores = scores._replace(
                entropy=torch.special.entr(logps.exp()).sum(1),
                mean_logit=logits.mean(1, dtype=torch.float32),
                is_top1=(logits.argmax(1) == targets).float(),
            )
        if options.collision:
            scores = scores._replace(log_collision=(2 * logps).logsumexp(1))
    return scores
