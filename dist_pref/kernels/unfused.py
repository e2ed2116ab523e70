"""Token scores from logits that a model has made itself, for a head that cannot be fused."""

import torch
from torch import Tensor

from dist_pref.kernels.records import HeadOptions, TokenScores


def score_logits(logits: Tensor, targets: Tensor, options: HeadOptions) -> TokenScores:
    """`logits` is [tokens, vocab], with any scale and cap applied."""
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
